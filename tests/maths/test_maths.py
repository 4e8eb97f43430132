"""Formulas against values worked by hand."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from scipy import stats

from canter.core.devices import weighted_mean
from canter.core.records import Action
from canter.maths.distributions import ActionDistribution, Branches, Gaussian
from canter.maths.moments import RunningMoments, explained_variance, standardise
from canter.maths.permutations import permutations
from canter.maths.returns import generalised_advantages, n_step_sums
from canter.maths.schedules import anneal

NO_MASK = jnp.zeros(0, bool)


def column(*values):
    """`[time, batch=1, stream=1]`."""
    return jnp.array(values, jnp.float32).reshape(-1, 1, 1)


def flags(*values):
    return jnp.array(values, bool).reshape(-1, 1)


@pytest.mark.parametrize(
    ("discounts", "valid", "trace", "expected"),
    [
        # The errors are 1 + 0.5 * 4 - 2 = 1, then 2 + 0.5 * 6 - 4 = 1, then 3 + 0.5 * 10 - 6 = 2.
        ((0.5, 0.5, 0.5), (1, 1, 1), 0.0, (1, 1, 2)),
        ((0.5, 0.5, 0.5), (1, 1, 1), 0.5, (1.375, 1.5, 2)),
        ((0.5, 0.5, 0.5), (1, 1, 1), 1.0, (2, 2, 2)),
        # A time limit after the first step: it bootstraps from 4, and the trace stops.
        ((0.5, 0.5, 0.5), (1, 0, 1), 1.0, (1, 0, 2)),
        # A termination there: its reward counts, and nothing after it.
        ((0.0, 0.5, 0.5), (1, 0, 1), 1.0, (-1, 0, 2)),
    ],
)
def test_generalised_advantages(discounts, valid, trace, expected):
    advantages = generalised_advantages(
        column(1, 2, 3), column(*discounts), column(2, 4, 6, 10), flags(*valid), trace
    )
    assert np.ravel(advantages) == approx(expected)


def test_each_stream_has_its_own_discount():
    rewards, discounts = jnp.ones((2, 1, 2)), jnp.full((2, 1, 2), jnp.array([0.5, 0.9]))
    advantages = generalised_advantages(rewards, discounts, jnp.zeros((3, 1, 2)), flags(1, 1), 1.0)
    assert np.ravel(advantages[0]) == approx([1.5, 1.9])


@pytest.mark.parametrize(
    ("discounts", "valid", "expected"),
    [
        ((0.5, 0.5, 0.5), (1, 1, 1), (1 + 1 + 1, 0.125, 3)),
        ((0.5, 0.5, 0.5), (1, 1, 0), (1 + 1, 0.25, 2)),
        ((0.5, 0.0, 0.5), (1, 1, 0), (1 + 1, 0, 2)),
        ((0.5, 0.5, 0.5), (1, 0, 1), (1, 0.5, 1)),  # Never into the next episode.
    ],
)
def test_n_step_sums(discounts, valid, expected):
    parts = n_step_sums(column(1, 2, 4), column(*discounts), flags(*valid), length=1)
    assert [part.item() for part in parts] == approx(expected)


def test_weighted_statistics_ignore_what_has_no_weight():
    values, weights = jnp.array([1.0, 3.0, 1000.0]), jnp.array([True, True, False])
    assert weighted_mean(values, weights) == 2
    assert weighted_mean(values, jnp.zeros(3)) == 0
    assert np.array(standardise(values, weights)[:2]) == approx([-1, 1])
    assert explained_variance(jnp.array([1.5, 2.5, 0.0]), values, weights) == approx(0.75)


def test_a_mean_refuses_to_broadcast():
    with pytest.raises(ValueError, match="do not lead"):
        weighted_mean(jnp.ones((4, 1)), jnp.ones((4, 4)))


def test_running_moments_stay_accurate_far_from_zero():
    values = np.random.default_rng(0).normal(1800, 0.01, (50, 20, 1)).astype(np.float32)
    moments, include = RunningMoments.empty(1), jax.jit(RunningMoments.including)
    for batch in values:
        moments = include(moments, batch, np.ones(20, bool))
        assert moments.variance > 0
    moments = include(moments, values[0] * 0, np.zeros(20, bool))
    assert moments.count == 1000
    assert moments.mean.item() == approx(values.mean(dtype=float), abs=1e-3)
    assert moments.variance.item() == approx(values.var(dtype=float), rel=0.05)


@pytest.mark.slow
def test_statistics_and_gradients_span_devices(python):
    script = """
import jax, numpy as np
from jax.sharding import PartitionSpec as P
from canter.core.devices import LANE_AXIS, mean_over_devices, weighted_mean
from canter.maths.moments import RunningMoments

def statistics(values, present):
    moments = RunningMoments.empty().including(values, present).including(values, present)
    slope = jax.grad(lambda w: weighted_mean(w * values, present))(1.0)
    return moments.count, moments.mean, moments.variance, mean_over_devices(slope)

mesh = jax.sharding.Mesh(jax.devices(), (LANE_AXIS,))
spread = jax.shard_map(statistics, mesh=mesh, in_specs=P(LANE_AXIS), out_specs=P(), check_vma=False)
print(*jax.jit(spread)(np.array([0.0, 0.0, 10.0, 10.0]), np.ones(4, bool)))
"""
    result = python("-c", script, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
    assert result.out.split() == ["8.0", "5.0", "25.0", "5.0"], result.err


def test_gaussian():
    gaussian = Gaussian(jnp.array([1.0, 0.0]), jnp.log(jnp.array([2.0, 1.0])), squashed=False)
    assert gaussian.log_prob(jnp.array([3.0, 0.0])) == approx(-0.5 - math.log(2 * 2 * math.pi))
    assert gaussian.entropy() == approx(math.log(2) + math.log(2 * math.pi * math.e))


def test_squashed_gaussian_is_a_density_that_agrees_with_its_samples():
    gaussian = Gaussian(jnp.full((20_000, 1), 0.5), jnp.array([-0.3]), squashed=True)
    grid = jnp.linspace(-1, 1, 20_000)[:, None]
    assert jnp.exp(gaussian.log_prob(grid)).mean() * 2 == approx(1, abs=1e-3)
    values, log_probs = gaussian.sample(jax.random.key(0))
    np.testing.assert_allclose(gaussian.log_prob(values), log_probs, atol=1e-2)
    assert gaussian.entropy()[0] == approx(-log_probs.mean().item(), abs=0.02)


def test_a_saturated_squash_stays_finite():
    def log_prob(mean):
        return Gaussian(mean, jnp.zeros(1), squashed=True).sample(jax.random.key(0))[1]

    assert np.isfinite(np.hstack(jax.value_and_grad(log_prob)(jnp.array([60.0])))).all()


def test_branches_of_different_sizes():
    branches = Branches.from_logits(jnp.log(jnp.array([1.0, 3, 2, 1, 1])), (2, 3), NO_MASK)
    assert branches.mode().tolist() == [1, 0]
    assert branches.log_prob(jnp.array([1, 2])) == approx(math.log(0.75 * 0.25))
    first = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    assert branches.entropy() == approx(first + 1.5 * math.log(2))


def test_a_forbidden_choice_has_probability_zero():
    logits, mask = jnp.tile(jnp.array([50.0, 0, 0]), (1000, 1)), jnp.array([False, True, True])
    branches = Branches.from_logits(logits, (3,), mask)
    assert jnp.exp(branches.log_probs[0, 0]).tolist() == [0, 0.5, 0.5]
    assert set(branches.sample(jax.random.key(0)).ravel().tolist()) == {1, 2}
    assert np.isfinite(Branches.from_logits(logits, (3,), mask & False).entropy()).all()


def test_the_halves_of_a_hybrid_action_are_independent():
    distribution = ActionDistribution(
        Gaussian(jnp.zeros((4000, 2)), jnp.zeros(2), squashed=False),
        Branches.from_logits(jnp.zeros((4000, 2)), (2,), NO_MASK),
    )
    action = distribution.sample(jax.random.key(0))
    assert abs(np.corrcoef(action.continuous[:, 1], action.discrete[:, 0])[0, 1]) < 0.1
    at_zero = Action(action.continuous * 0, action.discrete)
    assert distribution.log_prob(at_zero)[0] == approx(-math.log(2 * math.pi) - math.log(2))


@pytest.mark.parametrize(
    ("shape", "end", "expected"),
    [("linear", 1, 3), ("cosine", 1, 3.25), ("constant", 1, 4), ("linear", None, 4)],
)
def test_schedules_a_third_of_the_way(shape, end, expected):
    assert anneal(4, end, shape, jnp.float32(1 / 3)) == approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("used", [1, 2, 5, 64, 97])
def test_permutations_hold_each_number_once_and_mix_evenly(used):
    rows = np.array(permutations(jax.random.key(0), 20_000, 100, used))
    assert (np.sort(rows[:, :used]) == np.arange(used)).all()
    assert rows.max() < used
    # Neighbouring decisions are nearly alike, so they above all must be parted.
    places, gaps = rows[:, 0], (rows[:, 1] - rows[:, 0]) % used
    for counts in (np.bincount(places, minlength=used), np.bincount(gaps, minlength=used)[1:]):
        assert len(counts) < 2 or stats.chisquare(counts).pvalue > 1e-4
