"""FlashSAC's hidden layers: residual blocks with batch normalisation and unit-length weights."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import mean_over_devices
from canter.core.tensors import static, stored
from canter.core.trees import filled, updated
from canter.networks.layers import EPSILON, Initialiser, orthogonal, product

EXPANSION = 4
"""How many times wider a block is inside."""
_STATISTICS_RATE = 0.01
"""How far one batch moves the running statistics."""


class BatchNorm(eqx.Module):
    """Batch normalisation (Ioffe and Szegedy 2015). A call uses the running statistics."""

    scale: jax.Array = stored("scale")
    offset: jax.Array = stored("offset")
    mean: jax.Array = stored("mean")
    variance: jax.Array = stored("variance")

    def __init__(self, size: int) -> None:
        self.scale, self.offset = filled(1, size), filled(0, size)
        self.mean, self.variance = filled(0, size), filled(1, size)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return self._standardised(inputs, *jax.lax.stop_gradient((self.mean, self.variance)))

    def in_training(self, inputs: jax.Array) -> tuple[jax.Array, Self]:
        """Normalise `inputs[batch, size]` by their own statistics, and move the running ones."""
        mean, variance = inputs.mean(0), inputs.var(0)
        old = self.mean, self.variance
        new = jax.lax.stop_gradient(jnp.stack([mean, variance]))
        moved = jnp.stack(old) + _STATISTICS_RATE * (mean_over_devices(new) - jnp.stack(old))
        norm = updated(self, mean=moved[0], variance=moved[1])
        return self._standardised(inputs, mean, variance), norm

    def constrained(self) -> Self:
        """Return the layer with its scale and offset rescaled, together, to their first length."""
        factor = jax.lax.rsqrt(jnp.mean(self.scale**2 + self.offset**2))
        return updated(self, scale=self.scale * factor, offset=self.offset * factor)

    def _standardised(self, inputs: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
        return (inputs - mean) * (jax.lax.rsqrt(variance + EPSILON) * self.scale) + self.offset


class ResidualMLP(eqx.Module):
    """A batch norm and a linear layer, then residual blocks, then an RMS norm.

    A block adds to its input the result of two linear layers, each with a batch norm and a ReLU.
    """

    weights: Sequence[jax.Array] = stored("weight")
    """Each linear layer's `[inputs, outputs]`: the first layer's, then two for each block."""
    norms: Sequence[BatchNorm] = stored("norm")
    """The norm of the input, then the norm after each linear layer of the blocks."""
    scale: jax.Array = stored("scale")
    """The scale of the RMS norm."""
    size: int = static()
    """The width of the output, and of the features between the blocks."""

    def __init__(self, inputs: int, width: int, blocks: int, rng: Initialiser) -> None:
        inner = EXPANSION * width
        shapes = [(inputs, width), *[(width, inner), (inner, width)] * blocks]
        # With these gains, a column has about the length of 1 that `constrained` gives it.
        self.weights = [orthogonal(rng, a, b, math.sqrt(max(b / a, 1))) for a, b in shapes]
        self.norms = [BatchNorm(size) for size in (inputs, *[inner, width] * blocks)]
        self.scale, self.size = filled(1, width), width

    def __call__(
        self, features: jax.Array, dropout: Callable[[int, jax.Array], jax.Array] | None = None
    ) -> jax.Array:
        """The output `[batch, size]` for `features[batch, inputs]`, by the running statistics."""
        outputs = self._forward(features, lambda index, inputs: self.norms[index](inputs))
        return dropout(0, outputs) if dropout else outputs

    def in_training(self, features: jax.Array) -> tuple[jax.Array, Self]:
        """The output by the batch's own statistics, and the layers with new running statistics."""
        norms = list(self.norms)

        def normalise(index: int, inputs: jax.Array) -> jax.Array:
            outputs, norms[index] = norms[index].in_training(inputs)
            return outputs

        return self._forward(features, normalise), updated(self, norms=norms)

    def constrained(self) -> Self:
        """Return the layers with each unit's incoming weights rescaled to length 1.

        Under a norm, weights that grow change nothing but the size of a step, which then shrinks
        until learning stops.
        """
        return updated(
            self,
            weights=[x * jax.lax.rsqrt(jnp.square(x).sum(0) + 1e-16) for x in self.weights],
            norms=[norm.constrained() for norm in self.norms],
            scale=self.scale * jax.lax.rsqrt(jnp.mean(self.scale**2)),
        )

    def _forward(
        self, features: jax.Array, normalise: Callable[[int, jax.Array], jax.Array]
    ) -> jax.Array:
        features = product(normalise(0, features), self.weights[0])
        for first in range(1, len(self.weights), 2):
            inner = features
            for index in (first, first + 1):
                inner = jax.nn.relu(normalise(index, product(inner, self.weights[index])))
            features += inner
        mean_square = jnp.square(features).mean(-1, keepdims=True)
        return features * jax.lax.rsqrt(mean_square + EPSILON) * self.scale
