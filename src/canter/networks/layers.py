"""Dense and normalisation layers, which take any leading axes, and weight initialisation."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import UsageError
from canter.core.tensors import named_leaves, stored
from canter.core.trees import filled

Initialiser = np.random.Generator | None
"""The source of initial weights. NumPy draws them, so building a network compiles nothing.

With None, a layer gets zeros that take no memory, as a template to load saved weights into.
"""

EPSILON = 1e-5
"""Layer normalisation adds this to the variance."""
NEGATIVE_SLOPE = 0.01
"""The slope of a leaky ReLU below zero."""


def orthogonal(rng: Initialiser, rows: int, columns: int, gain: float) -> Any:
    """Return a random matrix with orthogonal rows or columns of norm `gain` (Saxe et al. 2014).

    If `rng` is None, the matrix is zero.
    """
    if rng is None or not rows * columns:
        return filled(0, rows, columns)
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= gain * np.sign(np.diagonal(r))
    return np.ascontiguousarray(q if rows >= columns else q.T, np.float32)


def product(inputs: jax.Array, weight: jax.Array) -> jax.Array:
    """Return `inputs @ weight`, with leading axes merged so the gradient is one matrix product."""
    *leading, width = inputs.shape
    if not inputs.size:  # XLA's GPU compiler fails on some empty products.
        return jnp.zeros((*leading, weight.shape[1]))
    return (inputs.reshape(math.prod(leading), width) @ weight).reshape(*leading, weight.shape[1])


def standardised(inputs: jax.Array) -> jax.Array:
    """`inputs`, shifted and scaled to mean 0 and variance 1 along the last axis."""
    centred = inputs - inputs.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + EPSILON)


def check_float32(module: eqx.Module, description: str) -> None:
    """Raise a `UsageError` if a plugin's module has a field that cannot be trained and saved."""
    for name, leaf in named_leaves(module).items():
        if getattr(leaf, "dtype", None) != jnp.float32:
            raise UsageError(
                f"{description}'s field {name} is not a float32 array. "
                "Make it one, or declare it with `static()`."
            )


class Dense(eqx.Module):
    """A fully connected layer with orthogonal initial weights, and no activation."""

    weight: jax.Array = stored("weight")
    """The weight matrix, `[inputs, outputs]`."""
    bias: jax.Array = stored("bias")

    def __init__(
        self, inputs: int, outputs: int, rng: Initialiser, gain: float = 1.0, bias: ArrayLike = 0.0
    ) -> None:
        self.weight = orthogonal(rng, inputs, outputs, gain)
        self.bias = filled(bias, outputs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return product(inputs, self.weight) + self.bias


class LayerNorm(eqx.Module):
    """Layer normalisation over the last axis, with a learned scale and offset (Ba et al. 2016)."""

    scale: jax.Array = stored("scale")
    offset: jax.Array = stored("offset")

    def __init__(self, size: int) -> None:
        self.scale = filled(1, size)
        self.offset = filled(0, size)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return standardised(inputs) * self.scale + self.offset
