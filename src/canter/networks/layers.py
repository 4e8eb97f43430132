"""Dense layers. They take any leading axes, so one matrix product serves a whole batch."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.tensors import static, stored
from canter.core.trees import filled
from canter.networks.settings import Activation, NetworkSettings

Initialiser = np.random.Generator | None
"""Weights are drawn on the host, which compiles nothing. None builds shapes only, to load into."""

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "elu": jax.nn.elu,
    "swish": jax.nn.swish,
}


def orthogonal(rng: Initialiser, rows: int, columns: int, gain: float) -> Any:
    """A random matrix whose shorter side is orthogonal, with length `gain` (Saxe et al. 2014)."""
    if rng is None or not rows * columns:
        return filled(0, rows, columns)
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= gain * np.sign(np.diagonal(r))
    return np.ascontiguousarray(q if rows >= columns else q.T, np.float32)


class Dense(eqx.Module):
    weight: jax.Array = stored("weight")
    """`[inputs, outputs]`."""
    bias: jax.Array = stored("bias")

    def __init__(
        self, inputs: int, outputs: int, rng: Initialiser, gain: float = 1.0, bias: float = 0.0
    ) -> None:
        self.weight = orthogonal(rng, inputs, outputs, gain)
        self.bias = filled(bias, outputs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return inputs @ self.weight + self.bias


class LayerNorm(eqx.Module):
    scale: jax.Array = stored("scale")
    offset: jax.Array = stored("offset")

    def __init__(self, size: int) -> None:
        self.scale = filled(1, size)
        self.offset = filled(0, size)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        centred = inputs - inputs.mean(-1, keepdims=True)
        variance = jnp.square(centred).mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(variance + 1e-5) * self.scale + self.offset


class MLP(eqx.Module):
    """The hidden layers that `NetworkSettings` describes, each followed by its activation."""

    layers: Sequence[Dense] = stored("dense")
    norms: Sequence[LayerNorm | None] = stored("norm")
    activation: Activation = static()
    size: int = static()

    def __init__(self, inputs: int, settings: NetworkSettings, rng: Initialiser) -> None:
        widths = (inputs, *settings.hidden)
        self.layers = [Dense(a, b, rng, math.sqrt(2)) for a, b in itertools.pairwise(widths)]
        self.norms = [LayerNorm(width) if settings.layer_norm else None for width in widths[1:]]
        self.activation = settings.activation
        self.size = widths[-1]

    def __call__(self, features: jax.Array) -> jax.Array:
        for layer, norm in zip(self.layers, self.norms, strict=True):
            features = layer(features)
            features = ACTIVATIONS[self.activation](norm(features) if norm else features)
        return features
