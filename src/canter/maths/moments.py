"""Weighted means and variances, of one batch and of everything seen so far."""

from types import ModuleType
from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import max_over_devices, sum_over_devices, weighted_mean
from canter.core.tensors import stored
from canter.core.trees import filled, updated
from canter.maths.outliers import NEGLIGIBLE, OutlierLimit

Normalizer = Literal["robust", "plain"]

_EPSILON = 1e-8
_ROUNDING = 2.0**-24
"""Half the gap between neighbouring float32 values, as a share of their size."""
_OUTLIER_GROWTH = 10.0
_IGNORING = 1e30
"""The divisor for a constant element. Any finite value divided by it is negligible."""


def mean_and_variance(values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weighted mean and variance of `values` over the leading axes that `weights` has.

    The variance is computed in a second pass, so a large mean costs no precision.
    """
    mean = weighted_mean(values, weights)
    return mean, weighted_mean(jnp.square(values - mean), weights)


def standardise(values: jax.Array, weights: jax.Array) -> jax.Array:
    """`values`, shifted and scaled to a weighted mean of 0 and a weighted variance of 1."""
    mean, variance = mean_and_variance(values, weights)
    return (values - mean) / (jnp.sqrt(variance) + _EPSILON)


def explained_variance(predicted: jax.Array, actual: jax.Array, weights: jax.Array) -> jax.Array:
    """The share of the variance of `actual` that `predicted` explains.

    It is 1 for a perfect prediction, 0 for one no better than the mean, and NaN if `actual` is
    constant.
    """
    _, residual = mean_and_variance(actual - predicted, weights)
    _, total = mean_and_variance(actual, weights)
    return jnp.where(total > 0, 1 - residual / total, jnp.nan)


class RunningMoments(eqx.Module):
    """The running mean and variance of each element, over all values seen so far.

    Plain moments add 1e-8 to the variance, as Gymnasium's do, and so assume values of size near 1.
    Robust moments work alike in any units, and clip outliers before counting them.
    """

    count: jax.Array = stored("count")
    mean: jax.Array = stored("mean")
    variance: jax.Array = stored("variance")
    limit: OutlierLimit | None = stored("limit", default=None)
    """For robust moments: the limit on a value's distance from the mean."""
    is_robust: bool = eqx.field(static=True, default=False)
    ignores_constants: bool = eqx.field(static=True, default=False)
    """Whether an element that has never varied is standardised to zero, whatever its value."""
    is_pooled: bool = eqx.field(static=True, default=False)
    """Whether all elements share one deviation, from their mean variance. Each keeps its mean."""

    @classmethod
    def empty(
        cls, *shape: int, normalizer: Normalizer = "plain", ignores_constants: bool = True
    ) -> Self:
        """Moments with mean 0, variance 1 and count 0, which the first batch replaces."""
        is_robust, moments = normalizer == "robust", (filled(0, *shape), filled(1, *shape))
        limit = OutlierLimit(*shape, growth=_OUTLIER_GROWTH) if is_robust else None
        return cls(filled(0), *moments, limit, is_robust, is_robust and ignores_constants)

    def pooled(self) -> Self:
        """A copy whose elements share one deviation, as the pixels of an image should.

        It clips no outliers, because a pixel's rare values are the objects that pass over it.
        """
        return updated(self, limit=None, is_pooled=True)

    @property
    def deviation(self) -> jax.Array:
        """The standard deviation, with a floor that keeps it above zero."""
        variance = self.variance.mean() if self.is_pooled else self.variance
        if not self.is_robust:
            return self._xp.sqrt(variance + _EPSILON)
        return self._xp.maximum(self._xp.sqrt(variance), self._resolution)

    @property
    def divisor(self) -> jax.Array:
        """What to divide `value - mean` by: the deviation, or a huge number for a constant."""
        if not self.ignores_constants:
            return self.deviation
        deviation = self.deviation
        return self._xp.where(deviation > self._resolution, deviation, _IGNORING)

    @property
    def _resolution(self) -> jax.Array:
        """The smallest deviation that float32 rounding cannot explain."""
        size = abs(self.mean).max() if self.is_pooled else abs(self.mean)
        return self._xp.maximum(_ROUNDING * size, NEGLIGIBLE)

    @property
    def _xp(self) -> ModuleType:
        """NumPy for moments that are on the host, so that reading them compiles nothing."""
        return self.mean.__array_namespace__()

    def including(self, values: jax.Array, present: jax.Array) -> Self:
        """A copy whose moments also cover the `values` where `present` is set (Chan et al. 1979).

        `values` is `[*present.shape, *shape]`. Every term of the new variance is non-negative, so
        rounding cannot take the variance below zero.
        """
        if self.is_pooled and self.mean.ndim > 1:  # XLA is slow with a grey image's axis of size 1.
            flat = updated(self, mean=self.mean.ravel(), variance=self.variance.ravel())
            flat = flat.including(values.reshape(*present.shape, -1), present)
            mean, variance = (x.reshape(self.mean.shape) for x in (flat.mean, flat.variance))
            return updated(flat, mean=mean, variance=variance)
        limit = self.limit
        if limit:
            limit, values = self._without_outliers(limit, values, present)
        mean = weighted_mean(values, present)
        if self.is_robust:
            # For values far from zero, the first sum's rounding error can exceed their spread.
            mean += weighted_mean(values - mean, present)
        variance = weighted_mean(jnp.square(values - mean), present)
        added = sum_over_devices(present.sum(dtype=jnp.float32))
        share = added / jnp.maximum(self.count + added, 1)
        shift = mean - self.mean
        spread = (1 - share) * self.variance + share * variance
        return updated(
            self,
            limit=limit,
            count=self.count + added,
            mean=self.mean + share * shift,
            variance=spread + share * (1 - share) * jnp.square(shift),
        )

    def _without_outliers(
        self, limit: OutlierLimit, values: jax.Array, present: jax.Array
    ) -> tuple[OutlierLimit, jax.Array]:
        centre = jnp.where(self.count > 0, self.mean, _nearer_extreme(values, present))
        limit = limit.including(values - centre, present)
        return limit, limit(values, centre)


def _nearer_extreme(values: jax.Array, present: jax.Array) -> jax.Array:
    """Return the minimum or the maximum of the `present` values, whichever is nearer the mean.

    This stands in for the first batch's mean, which an outlier would drag far from all other
    values.
    """
    is_counted = present.reshape(present.shape + (1,) * (values.ndim - present.ndim))
    signed = [
        jnp.where(is_counted, x, -_IGNORING).max(range(present.ndim)) for x in (-values, values)
    ]
    negated_low, high = max_over_devices(jnp.stack(signed))
    mean = weighted_mean(values, present)
    nearer = jnp.where(high - mean < mean + negated_low, high, -negated_low)
    return jnp.where(high > -_IGNORING, nearer, 0)
