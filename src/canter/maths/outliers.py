"""A growing limit that clips one-off glitches but lets recurring large values through."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import max_over_devices, weighted_mean
from canter.core.tensors import static, stored
from canter.core.trees import filled, updated

NEGLIGIBLE = 1e-13
"""A magnitude below this is treated as zero: the rounding error of a float64 simulator."""
_ABSURD, _ABSURD_GROWTH = 1e6, 2.0
"""A value over `_ABSURD` times the limit multiplies the limit by only `_ABSURD_GROWTH`."""


class OutlierLimit(eqx.Module):
    """The largest magnitude accepted so far for each element. Calling it clips to this limit.

    A real large value, such as the reward for success, occurs again and again, and so soon raises
    the limit to its full size. A glitch occurs once, and is clipped to little more than earlier
    values.
    """

    largest: jax.Array = stored("largest")
    """The limit of each element. It is zero until that element's first nonzero value."""
    growth: float = static()
    """One batch raises the limit by at most this factor."""

    def __init__(self, *shape: int, growth: float) -> None:
        self.largest, self.growth = filled(0, *shape), growth

    def __call__(self, values: jax.Array, centre: jax.Array | float = 0) -> jax.Array:
        return jnp.clip(values, centre - self.largest, centre + self.largest)

    def including(self, values: jax.Array, present: jax.Array) -> Self:
        """Return the limit raised towards the largest of the `values` where `present` is set.

        `values` is `[*present.shape, *shape]`.
        """
        is_counted = present.reshape(present.shape + (1,) * self.largest.ndim)
        sizes = jnp.where(is_counted & (jnp.abs(values) > NEGLIGIBLE), jnp.abs(values), 0)
        known = jnp.where(self.largest > 0, self.largest, _typical(sizes, present))
        growth = jnp.where(sizes > _ABSURD * known, _ABSURD_GROWTH, self.growth)
        accepted = jnp.minimum(sizes, growth * known).max(range(present.ndim))
        return updated(self, largest=jnp.maximum(self.largest, max_over_devices(accepted)))


def _typical(sizes: jax.Array, present: jax.Array) -> jax.Array:
    """The geometric mean of the nonzero `sizes`, which one huge value hardly moves."""
    logarithms = jnp.log(jnp.where(sizes > 0, sizes, 1))
    means = weighted_mean(jnp.stack([logarithms, sizes > 0], -1, dtype=jnp.float32), present)
    return jnp.exp(means[..., 0] / jnp.maximum(means[..., 1], 1e-30))
