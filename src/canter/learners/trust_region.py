"""One natural-gradient step that keeps within a bound on the KL divergence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.core.devices import mean_over_devices, weighted_mean
from canter.maths.conjugate_gradient import conjugate_gradient
from canter.maths.distributions import ActionDistribution

_LEAST_GAIN = 0.1
"""The share of the gain that the gradient predicts which a step must really make."""


class Search(NamedTuple):
    """Settings of the search for a step."""

    damping: float
    solver_steps: int
    backtracks: int
    shrink: float


class Step(NamedTuple):
    change: jax.Array
    """To be added to the weights. It is zero if no candidate passed."""
    fraction: jax.Array
    """Of the full step; zero if none passed."""
    gain: jax.Array
    kl: jax.Array
    entropy: jax.Array
    """Before the step."""


def trusted_step(
    policy: Callable[[jax.Array], ActionDistribution],
    size: int,
    objective: Callable[[ActionDistribution], jax.Array],
    weights: jax.Array,
    bound: jax.Array | float,
    search: Search,
) -> Step:
    """Raise `objective` as far as a mean KL divergence of `bound` allows.

    `policy` gives the samples' distributions after a `change[size]` of its weights, and
    `weights[sample]` says which samples count.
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

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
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
    return Step(change, fraction, gain, kl, weighted_mean(old.entropy(), weights))


def _metric(
    old: ActionDistribution, tangent: ActionDistribution, weights: jax.Array
) -> ActionDistribution:
    """The Fisher information of `old`'s parameters, times `tangent`, as a mean over samples."""

    def squared_length(tangent: ActionDistribution) -> jax.Array:
        moved, gaussian = tangent.continuous, old.continuous
        shift = jnp.square(moved.mean * jnp.exp(-gaussian.log_std)) + 2 * jnp.square(moved.log_std)
        choices = jnp.exp(old.discrete.log_probs) * jnp.square(tangent.discrete.log_probs)
        return weighted_mean(shift.sum(-1) + choices.sum((-2, -1)), weights) / 2

    return jax.grad(squared_length)(tangent)
