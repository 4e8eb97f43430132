"""A plugin's policy head is trained, saved, loaded and exported like one of Canter's own."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import WALK, restless_agent, tiny, weights
from manual import ROOT, examples

import canter
from canter import extend as x
from canter.learners.ppo import PPO
from canter.networks.kinds import HEADS

VECTOR = spaces.Box(-3, 3, (3,))


@x.register("softsign")
class Softsign(x.Head):
    """A Gaussian of constant width, whose mean lies within the action's bounds."""

    mean: x.Dense = x.stored("centre")

    def __init__(self, features, codec, settings, rng):
        self.mean = x.Dense(features, codec.continuous, rng, gain=0.01)

    def __call__(self, features, mask):
        gaussian = x.Gaussian(jax.nn.soft_sign(self.mean(features)), np.float32(-0.5), False)
        return x.ActionDistribution(gaussian, x.Branches.from_logits(features[:, :0], (), mask))


@x.export_rule(Softsign)
def export_softsign(head, features, mask):
    assert mask is None
    mean = x.emit(head.mean, features).op("Softsign")
    sample = mean + mean.op("RandomNormalLike") * np.exp(-0.5)
    return x.GraphAction(mean, None), x.GraphAction(sample, None)


@pytest.mark.slow
def test_a_plugins_head_is_trained_loaded_and_exported(monkeypatch, tmp_path):
    monkeypatch.setattr(PPO, "head", "softsign")
    trained = canter.train(WALK, steps=2048, out=tmp_path / "run", settings=tiny())
    agent = canter.load(tmp_path / "run")
    assert weights(agent) == weights(trained)
    assert "actor.head.centre.weight" in weights(agent)
    assert canter.evaluate(agent, WALK).success_rate > 0.7
    for target in ("any", "unity"):
        assert agent.export(tmp_path / "model.onnx", target).action < 5e-5

    monkeypatch.delitem(HEADS._parts, "softsign")
    with pytest.raises(canter.UsageError, match=r"no head 'softsign'.*import its file first"):
        canter.load(tmp_path / "run")


def test_the_manuals_head_is_exported_with_masks_and_both_halves_of_an_action(tmp_path):
    exec(dict(examples(ROOT / "docs/extending.md"))["residual.py"], {"__name__": __name__})
    agent = restless_agent(VECTOR, spaces.Tuple([VECTOR, spaces.Discrete(4)]), head="residual")
    assert agent.export(tmp_path / "model.onnx").action < 5e-5


def test_a_head_without_an_export_rule_is_told_the_rules_parameters(tmp_path):
    @x.register("halving")
    class Halving(Softsign):
        def __call__(self, features, mask):
            return super().__call__(features / 2, mask)

    with pytest.raises(canter.UsageError, match=r"Halving has no .*\(head, features, mask\)"):
        restless_agent(VECTOR, VECTOR, head="halving").export(tmp_path / "model.onnx")


def test_a_head_with_a_field_that_cannot_be_trained_is_refused():
    @x.register("counting")
    class Counting(Softsign):
        size: int = x.stored("size")

        def __init__(self, features, codec, settings, rng):
            self.mean, self.size = x.Dense(features, codec.continuous, rng), features

    with pytest.raises(canter.UsageError, match="counting head's field size is not a float32"):
        restless_agent(VECTOR, VECTOR, head="counting")
