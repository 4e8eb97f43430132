"""TRPO's step against values worked by hand, and what it does when no step is good."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TASKS, WALK, assert_resumes_exactly, rows, tiny
from pytest import approx
from safetensors.numpy import load_file

import canter
from canter.core.records import Batch, Rows
from canter.learners.kl_schedule import PERIOD, KLSchedule
from canter.learners.trust_region import StepSearch, trusted_step
from canter.maths.conjugate_gradient import conjugate_gradient
from canter.maths.distributions import ActionDistribution, Branches, Gaussian

SEARCH = StepSearch(damping=0.0, solver_steps=10, backtracks=5, shrink=0.5)
ONE = jnp.ones(1)


def test_conjugate_gradient_solves_in_as_many_steps_as_there_are_unknowns():
    matrix, target = jnp.array([[4.0, 1], [1, 3]]), jnp.array([1.0, 2])
    solution, curvature = conjugate_gradient(lambda x: matrix @ x, target, steps=2)
    assert np.array(solution) == approx([1 / 11, 7 / 11], rel=1e-5)
    assert curvature == approx(15 / 11, rel=1e-5)


@pytest.mark.parametrize(("scale", "target"), [(0, [1.0, 2]), (1, [0.0, 0])])
def test_conjugate_gradient_stays_finite_with_nothing_to_go_on(scale, target):
    solution, curvature = conjugate_gradient(lambda x: scale * x, jnp.array(target), steps=5)
    assert (solution.tolist(), curvature) == ([0, 0], 0)


def hybrid(change):
    """Weights: two means with deviations 1 and 2, a log-deviation, and one logit of two."""
    log_std = jnp.array([[0, np.log(2), 0]]) + jnp.array([[0, 0, 1]]) * change[2]
    gaussian = Gaussian(jnp.append(change[:2], 0)[None], log_std, squashed=False)
    logits = jnp.array([[0, 1]]) * change[3]
    return ActionDistribution(gaussian, Branches.from_logits(logits, [2], jnp.zeros((1, 0))))


def total(distribution):
    """Its gradient is 1 for each weight."""
    gaussian, log_probs = distribution.continuous, distribution.discrete.log_probs
    return gaussian.mean.sum() + gaussian.log_std.sum() + jnp.diff(log_probs).sum()


@pytest.mark.slow
@pytest.mark.parametrize("damping", [0.0, 1.0])
def test_the_step_follows_the_natural_gradient_to_the_bound(damping):
    bound, fisher = 1e-3, np.array([1, 1 / 4, 2, 1 / 4]) + damping
    step = trusted_step(hybrid, 4, total, ONE, bound, SEARCH._replace(damping=damping))
    full = np.sqrt(2 * bound / (1 / fisher).sum()) / fisher
    assert np.array(step.change) == approx(float(step.fraction) * full, rel=1e-3)
    assert step.fraction >= 0.5
    assert 0 < step.kl <= bound


def test_the_line_search_backs_off_until_the_bound_holds():
    # Past its quadratic model, the divergence of a falling deviation grows exponentially.
    narrow = lambda distribution: -distribution.continuous.log_std.sum()  # noqa: E731
    step = trusted_step(hybrid, 4, narrow, ONE, 1.0, SEARCH)
    assert (step.fraction, step.change[2]) == approx((0.5, -0.5))
    assert step.kl == approx((np.e - 1) / 2 - 0.5, rel=1e-4)


@pytest.mark.parametrize(
    "objective",
    [lambda d: 0 * total(d), lambda d: total(d) - 1e9 * jnp.square(d.continuous.mean).sum()],
    ids=["no advantage", "no candidate passes"],
)
def test_a_failed_step_changes_nothing(objective):
    step = trusted_step(hybrid, 4, objective, ONE, 0.01, SEARCH)
    assert (step.change.tolist(), step.fraction, step.kl) == ([0] * 4, 0, 0)


@pytest.mark.slow
def test_a_rejected_step_is_logged_and_leaves_the_weights_exactly(tmp_path):
    unpaid = {"extrinsic": {"weight": 0}}
    settings = tiny("trpo", rewards=unpaid, learner={"critic": "linear"})
    canter.train(WALK, steps=256, out=tmp_path, settings=settings)
    assert [row["policy/rejected_share"] for row in rows(tmp_path)] == [1, 1]
    start, end = (load_file(tmp_path / f"checkpoints/{n}/state.safetensors") for n in (0, 256))
    actor = [name for name in start if ".policy.actor." in name]
    assert actor
    assert all(np.array_equal(start[name], end[name]) for name in actor)


@pytest.mark.slow
@pytest.mark.parametrize("critic", ["neural", "linear"])
def test_either_critic_learns_within_a_bound_that_adapts(critic, tmp_path):
    learner = {"critic": critic, "target_kl": 0.02, "kl_step": 0.005, "max_kl": 0.03}
    # The values are even in the position, which one layer of tanh is slow to fit.
    settings = tiny(
        "trpo", learner=learner, network={"activation": "relu"}, checkpoint={"every": 6000}
    )
    agent = canter.train(WALK, steps=8000, out=tmp_path, settings=settings)
    assert_resumes_exactly(tmp_path)
    assert canter.evaluate(agent, WALK, episodes=40).success_rate > 0.9
    assert all(row["policy/kl"] <= row["policy/kl_bound"] for row in rows(tmp_path))
    assert max(row["policy/kl_bound"] for row in rows(tmp_path)) == approx(0.03)
    # A critic that is never fitted explains nothing.
    assert np.median([row["critic/explained_variance"] for row in rows(tmp_path)]) > 0.25


@pytest.mark.slow
def test_the_bound_is_fixed_unless_asked(tmp_path):
    canter.train(WALK, steps=128 * (PERIOD + 2), out=tmp_path, settings=tiny("trpo"))
    assert [row["policy/kl_bound"] for row in rows(tmp_path)] == approx([0.01] * (PERIOD + 2))


def test_the_schedule_widens_while_returns_rise_and_narrows_when_they_fall():
    @jax.jit
    def after_an_episode(schedule, reward):
        first = jnp.array([[True], [False]])
        episode = Rows(None, None, jnp.full((2, 1), reward), first, ~first, ~first, None)
        return schedule.after(Batch(episode, first[:1], None, None, None), 1.0, -1, 2)

    schedule, offsets = KLSchedule(lanes=1), []
    for reward in (5.0, 6.0, 7.0, 3.0, 2.0, 1.0, 0.0):
        for _ in range(PERIOD):
            schedule = after_an_episode(schedule, reward)
        offsets.append(float(schedule.offset))
    assert offsets == [1, 2, 2, 1, 0, -1, -1]


@pytest.mark.slow
def test_the_linear_baseline_knows_the_time(tmp_path):
    """The observation is blank, so only the episode's age tells how much is left to earn."""
    settings = tiny(
        "trpo",
        env={"kwargs": {"length": 100, "terminated": True, "blind": True}},
        learner={"critic": "linear", "gae_lambda": 1, "rollout": 1000},
        rewards={"extrinsic": {"gamma": 1, "normalize": False}},
    )
    canter.train(f"{TASKS}:Counter", steps=4000, out=tmp_path, settings=settings)
    values = canter.load_critic(tmp_path).values(np.zeros((100, 1)))
    assert values[[10, 50, 90]] == approx([90, 50, 10], abs=3)
