"""Critics that learn the distribution of the return, and the large preset that is built on them."""

import itertools

import gymnasium
import jax
import numpy as np
import pytest
from helpers import WALK, assert_resumes_exactly, rows, tiny
from pytest import approx
from tasks import UNIT, Counter, Quiz

import canter
from canter.maths.return_distributions import Returns, projected, unit_atoms
from canter.networks.residual import ResidualMLP


def test_a_return_is_shared_between_its_neighbours():
    assert unit_atoms(5) == approx([-1, -0.25, 0, 0.25, 1])
    returns = Returns(np.float32([[0.5, -7, 0]]), np.float32([[0.3, 0.5, 0.2]]))
    assert projected(returns, 5)[0] == approx([0.5, 0, 0.2, 0.2, 0.1])


def test_projecting_keeps_the_mean_of_each_distribution():
    rng = np.random.default_rng(0)
    returns = Returns(
        rng.uniform(-1, 1, (6, 2, 9)).astype("f"), rng.dirichlet(np.ones(9), (6, 2)).astype("f")
    )
    probs = projected(returns, 51)
    assert probs.min() > -1e-6
    assert Returns(unit_atoms(51), probs).mean == approx(returns.mean, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("weight", [1e-4, 1e4])
def test_the_atoms_reach_values_that_no_episode_returns(weight, tmp_path):
    """Three steps pay 1 each, and past the time limit they would go on, for a value of 10."""
    extrinsic = {"gamma": 0.9, "weight": weight, "normalize": False, "past_time_limits": True}
    settings = tiny("td3", learner={"tau": 0.1}, rewards={"extrinsic": extrinsic})
    timeless = lambda: Blind(Counter())  # noqa: E731
    canter.train(timeless, steps=1500, out=tmp_path, settings=settings)
    assert canter.load_critic(tmp_path).values([[0]]) == approx([10 * weight], rel=0.03)


@pytest.mark.slow
def test_one_rare_reward_does_not_multiply_the_values(tmp_path):
    """Each step costs 1, for a value of -10. The prize raises the atoms' range 50-fold."""
    steps = itertools.count()
    paying = lambda _: 50 if next(steps) == 1400 else -1  # noqa: E731
    task = lambda: gymnasium.wrappers.TransformReward(Blind(Counter()), paying)  # noqa: E731
    extrinsic = {"gamma": 0.9, "normalize": False, "past_time_limits": True}
    learner = {"tau": 0.1, "schedule": "constant"}
    settings = tiny("td3", learner=learner, rewards={"extrinsic": extrinsic}, metrics={"every": 64})
    canter.train(task, steps=1800, out=tmp_path, settings=settings)
    values = [row["critic/value"] for row in rows(tmp_path) if row["step"] > 1200]
    assert values == approx([-10] * len(values), abs=5)


class Blind(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return 0 * observation


@pytest.mark.slow
def test_a_discrete_choice_has_a_distribution_too(tmp_path):
    choices = gymnasium.spaces.Discrete(2)
    task = lambda: Quiz(UNIT, choices, lambda rng: (0.0, rng), lambda _, action: 3 * action - 1)  # noqa: E731
    settings = tiny("sac", learner={"atoms": 11, "random_share": 1, "updates_per_step": 1})
    canter.train(task, steps=2000, out=tmp_path, settings=settings)
    assert canter.load_critic(tmp_path).values([[0], [0]], [0, 1]) == approx([-1, 2], abs=0.1)


def test_running_statistics_come_to_match_the_batch():
    rng = np.random.default_rng(0)
    body, inputs = ResidualMLP(3, 4, 1, rng), rng.normal(5, 3, (64, 3)).astype("f")
    trained = jax.lax.fori_loop(0, 1500, lambda _, body: body.in_training(inputs)[1], body)
    wanted = np.asarray(body.in_training(inputs)[0])
    assert trained(inputs) == approx(wanted, abs=0.01)
    assert body(inputs) != approx(wanted, abs=0.1)


@pytest.mark.slow
def test_the_large_preset_learns_keeps_its_weights_unit_and_resumes_exactly(tmp_path):
    small = {"network": {"hidden": [16], "critic": {"hidden": [16]}}, "checkpoint": {"every": 2048}}
    settings = tiny("sac", **small) | {"preset": "large"}
    agent = canter.train(WALK, steps=3072, out=tmp_path, settings=settings)
    assert canter.evaluate(agent, WALK, episodes=20).mean_return > -6
    body = agent.policy.actor.body
    assert all(np.linalg.norm(x, axis=0) == approx(1, abs=1e-4) for x in body.weights)
    assert np.abs(body.norms[1].mean).max() > 0
    assert_resumes_exactly(tmp_path)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"preset": "large", "learner.kind": "ppo"}, "preset: large is a recipe for sac"),
        ({"preset": "larg"}, "Did you mean 'large'"),
        ({"preset": "large", "network.hidden": [8, 4]}, "its blocks need one width"),
        ({"learner.kind": "softq", "network.residual": True}, "have no residual blocks"),
    ],
)
def test_what_the_preset_cannot_do_is_refused(settings, expected):
    with pytest.raises(canter.UsageError, match=expected):
        canter.train(WALK, steps=8, settings=settings)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "other"), [("ppo", "learner"), ("sac", "network")])
def test_a_warm_start_cannot_undo_the_preset(kind, other, tmp_path):
    canter.train(WALK, steps=1, out=tmp_path, settings=tiny(kind))
    with pytest.raises(canter.UsageError, match=f"preset: .* trained with another {other}"):
        canter.train(WALK, steps=1, warm_start=tmp_path, settings={"preset": "large"})
