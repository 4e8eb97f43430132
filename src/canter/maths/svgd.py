"""Stein variational gradient descent (Liu and Wang 2016), for a batch of distributions."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

Kernel = Literal["gaussian", "imq"]

_KERNELS: dict[Kernel, Callable[[jax.Array], jax.Array]] = {
    "gaussian": lambda squared: jnp.exp(-squared),
    "imq": lambda squared: jax.lax.rsqrt(1 + squared),
}
_LEAST_BANDWIDTH = 1e-3


def stein_directions(
    moved: jax.Array, fixed: jax.Array, scores: jax.Array, kernel: Kernel
) -> jax.Array:
    """The SVGD update direction for each particle of `moved[batch, i, dimension]`, in that shape.

    `fixed[batch, j, dimension]` holds at least two more particles from the distribution that
    `moved` came from, and `scores` are the gradients of the target's log-density at those samples.
    """
    offsets = fixed[:, :, None] - moved[:, None]
    squared = jnp.square(offsets).sum(-1)
    median = _median(squared.reshape(len(squared), -1))
    bandwidth = jnp.maximum(median / math.log(fixed.shape[1]), _LEAST_BANDWIDTH)[:, None, None]
    values, slopes = jax.jvp(_KERNELS[kernel], (squared / bandwidth,), (jnp.ones_like(squared),))
    attraction = values[..., None] * scores[:, :, None]
    repulsion = (2 * slopes / bandwidth)[..., None] * offsets
    return (attraction + repulsion).mean(1)


def _median(values: jax.Array) -> jax.Array:
    """The upper median along the last axis. On a CPU, `top_k` is many times faster than a sort."""
    return jax.lax.top_k(values, -(-values.shape[-1] // 2))[0][..., -1]
