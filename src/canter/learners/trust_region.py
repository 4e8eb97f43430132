"""One natural-gradient step that keeps within a bound on the KL divergence."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.core.devices import mean_over_devices, weighted_mean
from canter.core.trees import PyTree
from canter.maths.conjugate_gradient import conjugate_gradient
from canter.maths.distributions import ActionDistribution

_LEAST_GAIN = 0.1
"""A step is accepted only if it gains more than this share of what the gradient predicts."""


class StepSearch(NamedTuple):
    """The settings of the conjugate-gradient solver and of the backtracking line search."""

    damping: float
    solver_steps: int
    backtracks: int
    shrink: float


class TrustRegionStep(NamedTuple):
    """The step that the line search accepted, and its measurements."""

    change: jax.Array
    """The flat vector to add to the weights. It is zero if no step length was accepted."""
    fraction: jax.Array
    """The accepted share of the full natural-gradient step, or zero."""
    gain: jax.Array
    """The increase of the objective, or zero if no step was accepted."""
    kl: jax.Array
    entropy: jax.Array
    """The policy's mean entropy before the step."""


def trusted_step(
    policy: Callable[[jax.Array], ActionDistribution],
    size: int,
    objective: Callable[[ActionDistribution], jax.Array],
    weights: jax.Array,
    bound: jax.Array | float,
    search: StepSearch,
) -> TrustRegionStep:
    """Find the step that raises `objective` most within a mean KL divergence of `bound`.

    `policy(change)` returns the samples' action distributions after the flat vector `change[size]`
    is added to the network's parameters. `weights[sample]` is each sample's weight in the means.
    """
    zeros = jnp.zeros(size)
    old, push = jax.linearize(policy, zeros)
    transposed = jax.linear_transpose(push, zeros)

    def pull(cotangent: ActionDistribution) -> jax.Array:
        return mean_over_devices(transposed(cotangent)[0])

    def divergence(new: ActionDistribution) -> jax.Array:
        return weighted_mean(old.kl(new), weights)

    def fisher_product(vector: jax.Array) -> jax.Array:
        # J' M J v, with M the metric of the distributions' own parameters. Unlike the Hessian of
        # the divergence, this needs no second derivative of the network.
        return pull(_metric(old, push(vector), weights)) + search.damping * vector

    before, slope = jax.value_and_grad(objective)(old)
    gradient = pull(slope)
    direction, curvature = conjugate_gradient(fisher_product, gradient, search.solver_steps)
    full = jnp.where(curvature > 0, direction * jnp.sqrt(2 * bound / curvature), 0)
    predicted = gradient @ full

    def attempt(carry: PyTree) -> PyTree:
        fraction = jnp.float32(search.shrink) ** carry[0]
        new = policy(fraction * full)
        gain, kl = objective(new) - before, divergence(new)
        passes = (gain > jnp.maximum(_LEAST_GAIN * fraction * predicted, 0)) & (kl <= bound)
        return carry[0] + 1, passes, jnp.stack([fraction, gain, kl])

    _, passed, found = jax.lax.while_loop(
        lambda carry: (carry[0] < search.backtracks) & ~carry[1], attempt, (0, False, jnp.zeros(3))
    )
    fraction, gain, kl = jnp.where(passed, found, 0)
    change = jnp.where(passed, fraction * full, 0)
    return TrustRegionStep(change, fraction, gain, kl, weighted_mean(old.entropy(), weights))


def _metric(
    old: ActionDistribution, tangent: ActionDistribution, weights: jax.Array
) -> ActionDistribution:
    """Multiply `tangent` by the Fisher information of `old`'s parameters, averaged over samples."""

    def squared_length(tangent: ActionDistribution) -> jax.Array:
        moved, gaussian = tangent.continuous, old.continuous
        shift = jnp.square(moved.mean * jnp.exp(-gaussian.log_std)) + 2 * jnp.square(moved.log_std)
        choices = jnp.exp(old.discrete.log_probs) * jnp.square(tangent.discrete.log_probs)
        return weighted_mean(shift.sum(-1) + choices.sum((-2, -1)), weights) / 2

    return jax.grad(squared_length)(tangent)
