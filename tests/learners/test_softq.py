"""Soft Q-learning and composition."""

import math
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from by_hand import KEY, from_ends, having, two_windows
from helpers import WALK, rows, tiny, weights
from pytest import approx
from tasks import Counter

import canter
from canter.core.settings import merge
from canter.learners.softq import SoftQSettings, sampler_loss
from canter.maths.optimiser import Adam
from canter.maths.svgd import stein_directions
from canter.networks.sampler import QTerm, SamplerHead
from canter.networks.settings import NetworkSettings

LINES = Path(__file__).parents[2] / "examples" / "lines.yaml"


@pytest.mark.parametrize(
    ("kernel", "value", "slope"),
    [
        ("gaussian", 1 / 2, -1 / 2),
        ("imq", (1 + math.log(2)) ** -0.5, -((1 + math.log(2)) ** -1.5) / 2),
    ],
)
def test_a_stein_direction_by_hand(kernel, value, slope):
    # Both fixed particles lie 2 ahead, so the bandwidth is 4 / log 2.
    fixed, scores = jnp.full((1, 2, 1), 3.0), jnp.array([[[1.0], [5.0]]])
    direction = stein_directions(jnp.ones((1, 1, 1)), fixed, scores, kernel)
    assert direction.item() == approx(3 * value + slope * 2 * 2 * math.log(2) / 4, rel=1e-5)


@pytest.mark.slow
def test_the_soft_value_of_a_flat_q_adds_the_entropy_of_a_uniform_action():
    softq, transitions = two_windows(Counter, "softq")
    softq = having(softq, lambda softq: [softq.target.q.head.bias], [4])
    assert np.ravel(softq.targets(transitions, KEY)) == from_ends(4 + math.log(2))


KNOWN = {
    "flat": lambda action: 0 * action,
    "peaked": lambda action: -jnp.square(action - 0.4) / (2 * 0.2**2),
    "two peaks": lambda action: 0.75 * jnp.cos(2 * jnp.pi * (action - 0.5)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernel"), [("flat", "gaussian"), ("peaked", "imq"), ("two peaks", "gaussian")]
)
def test_with_a_known_q_the_samplers_moments_match_exp_q(name, kernel):
    network = NetworkSettings(hidden=(32, 32), activation="relu")
    head = SamplerHead(1, 0, 1, network, np.random.default_rng(0))
    known = [QTerm(jax.tree_util.Partial(lambda _, actions: KNOWN[name](actions)), None)]
    implicit = head(jnp.ones((16, 1)), None)._replace(terms=known)
    settings = SoftQSettings(kernel=kernel, particles=32)

    def step(state, given):
        loss = lambda x: sampler_loss(implicit._replace(sampler=x), settings, given[0])[0].mean()  # noqa: E731
        return state[1].step(state[0], jax.grad(loss)(state[0]), given[1]), None

    plan = jax.random.split(KEY, 2000), jnp.linspace(3e-3, 0, 2000)
    (sampler, _), _ = jax.lax.scan(step, (head.sampler, Adam(head.sampler)), plan)
    drawn = np.tanh(implicit._replace(sampler=sampler).particles(KEY, 1000))
    grid = np.linspace(-1, 1, 2001)
    moments = lambda x, w=None: [np.average(x**n, weights=w) for n in (1, 2, 4)]  # noqa: E731
    # A kernel on squashed actions would give the flat case a second moment of 1/5, not 1/3.
    assert moments(drawn) == approx(moments(grid, np.exp(KNOWN[name](grid))), abs=0.04)


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    """One run that comes to x = 2, and one, with a normaliser of its own, that comes to y = -2."""
    folder = tmp_path_factory.mktemp("parents")
    for name, free in (("x", "y"), ("y", "x")):
        settings = {f"env.kwargs.{free}": None, "network.normalize": name == "y"}
        settings |= {"evaluation.every": 0, "replay.size": 6000, "network.hidden": [32, 32]}
        canter.train(LINES, steps=6000, out=folder / name, settings=settings)
    return folder / "x", folder / "y"


def success(agent, **lines):
    settings = {"env": {"kwargs": lines}}
    return canter.evaluate(agent, LINES, episodes=100, settings=settings).success_rate


@pytest.mark.slow
def test_two_lines_compose_into_their_point(parents, cli):
    for parent, free in zip(parents, "yx", strict=True):
        assert success(canter.load(parent), **{free: None}) > 0.9
        assert success(canter.load(parent)) < 0.5
    assert cli("compose", *parents, "--out=both", "--updates=1500").code == 0
    assert success(canter.load("both")) > 0.9
    assert "success rate" in cli("eval", "both", "--sample", "--set=env.kwargs.y=-2").out
    assert rows(Path("both"))[-1]["updates"] == 1500
    assert "was composed, and has no training" in cli("resume", "both").err
    assert "already holds a run" in cli("compose", *parents, "--out=both").err

    only_x = canter.compose(parents, weights=[1, 0], updates=1500)
    assert success(only_x, y=None) > 0.9 > 0.5 > success(only_x)

    shutil.copytree(parents[0], "bare", ignore=shutil.ignore_patterns("checkpoints"))
    canter.train(WALK, steps=32, out="walk", settings=tiny("softq"))
    canter.train(WALK, steps=32, out="ppo", settings=tiny())
    for arguments, message in [
        ([], "two or more runs"),
        (["bare"], "bare kept no replay"),
        ([parents[0] / "agent.safetensors"], "kept no replay"),
        (["both"], "both was composed, and kept no replay"),
        (["ppo"], "ppo was trained by ppo, so it has no soft Q-function"),
        (["walk"], "the runs' observation spaces differ"),
        ([parents[0], "--weights=1"], "should be 2 numbers"),
    ]:
        result = cli("compose", parents[1], *arguments, "--out=refused")
        assert (result.code, message in result.err) == (2, True), result.err
    assert not Path("refused").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("part", "other"), [("q", "sampler"), ("sampler", "q")])
def test_either_network_can_be_inherited_and_frozen(part, other, tmp_path):
    common = tiny("softq", network={"normalize": True})
    parent = weights(canter.train(WALK, steps=128, out=tmp_path, settings=common))

    def kept(**learner):
        settings = merge(common, {"learner": {"inherit": part} | learner})
        child = weights(
            canter.train(WALK, steps=128, seed=1, warm_start=tmp_path, settings=settings)
        )
        # The outlier limit moves only with a new record, so it may stay as it was either way.
        same = [name for name in parent if parent[name] == child[name] and ".limit." not in name]
        return {x for x in (part, other, "moments") if any(f".{x}." in name for name in same)}

    assert kept(freeze=part) == {part, "moments"}
    assert kept() == set()
    with pytest.raises(canter.UsageError, match=f"learner.freeze: no {other} network is inherited"):
        kept(freeze=other)
    with pytest.raises(canter.UsageError, match=f"learner.inherit: no {part} network"):
        canter.train(WALK, settings=merge(common, {"learner": {"inherit": part}}))
