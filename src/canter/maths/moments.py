"""Weighted means and variances, of one batch and of everything seen so far."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import sum_over_devices, weighted_mean
from canter.core.tensors import stored
from canter.core.trees import filled

_EPSILON = 1e-8


def mean_and_variance(values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Over the axes that `weights` has. Two passes, so a large mean costs no precision."""
    mean = weighted_mean(values, weights)
    return mean, weighted_mean(jnp.square(values - mean), weights)


def standardise(values: jax.Array, weights: jax.Array) -> jax.Array:
    mean, variance = mean_and_variance(values, weights)
    return (values - mean) / (jnp.sqrt(variance) + _EPSILON)


def explained_variance(predicted: jax.Array, actual: jax.Array, weights: jax.Array) -> jax.Array:
    """1 for a perfect prediction, 0 for one no better than the mean; NaN if nothing varies."""
    _, residual = mean_and_variance(actual - predicted, weights)
    _, total = mean_and_variance(actual, weights)
    return jnp.where(total > 0, 1 - residual / total, jnp.nan)


class RunningMoments(eqx.Module):
    count: jax.Array = stored("count")
    mean: jax.Array = stored("mean")
    variance: jax.Array = stored("variance")

    @classmethod
    def empty(cls, *shape: int) -> Self:
        """Mean 0 and variance 1, with no weight: the first batch replaces them."""
        return cls(filled(0), filled(0, *shape), filled(1, *shape))

    @property
    def deviation(self) -> jax.Array:
        return jnp.sqrt(self.variance + _EPSILON)

    def including(self, values: jax.Array, present: jax.Array) -> Self:
        """Merge in the `values` that are `present` (Chan et al. 1979).

        Every term of the new variance is non-negative, so rounding cannot take it below zero.
        """
        mean, variance = mean_and_variance(values, present)
        added = sum_over_devices(present.sum(dtype=jnp.float32))
        share = added / jnp.maximum(self.count + added, 1)
        shift = mean - self.mean
        spread = (1 - share) * self.variance + share * variance
        return type(self)(
            count=self.count + added,
            mean=self.mean + share * shift,
            variance=spread + share * (1 - share) * jnp.square(shift),
        )
