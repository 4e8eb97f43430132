"""Dense layers. They take any leading axes, so one matrix product serves a whole batch."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.tensors import stored
from canter.core.trees import filled

Initialiser = np.random.Generator | None
"""Weights are drawn on the host, which compiles nothing. None builds shapes only, to load into."""

EPSILON = 1e-5
"""Added to a variance."""


def orthogonal(rng: Initialiser, rows: int, columns: int, gain: float) -> Any:
    """A random matrix whose shorter side is orthogonal, with length `gain` (Saxe et al. 2014)."""
    if rng is None or not rows * columns:
        return filled(0, rows, columns)
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= gain * np.sign(np.diagonal(r))
    return np.ascontiguousarray(q if rows >= columns else q.T, np.float32)


def product(inputs: jax.Array, weight: jax.Array) -> jax.Array:
    """`inputs @ weight` with the leading axes as one, which keeps its gradient a plain product."""
    *leading, width = inputs.shape
    if not inputs.size:  # XLA's GPU compiler fails on some empty products.
        return jnp.zeros((*leading, weight.shape[1]))
    return (inputs.reshape(math.prod(leading), width) @ weight).reshape(*leading, weight.shape[1])


def standardised(inputs: jax.Array) -> jax.Array:
    """With mean 0 and variance 1 along the last axis."""
    centred = inputs - inputs.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + EPSILON)


class Dense(eqx.Module):
    weight: jax.Array = stored("weight")
    """`[inputs, outputs]`."""
    bias: jax.Array = stored("bias")

    def __init__(
        self, inputs: int, outputs: int, rng: Initialiser, gain: float = 1.0, bias: Any = 0.0
    ) -> None:
        self.weight = orthogonal(rng, inputs, outputs, gain)
        self.bias = filled(bias, outputs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return product(inputs, self.weight) + self.bias


class LayerNorm(eqx.Module):
    scale: jax.Array = stored("scale")
    offset: jax.Array = stored("offset")

    def __init__(self, size: int) -> None:
        self.scale = filled(1, size)
        self.offset = filled(0, size)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return standardised(inputs) * self.scale + self.offset
