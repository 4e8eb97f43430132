"""The base classes of encoders, and the built-in image encoders."""

import abc
import math
from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax

from canter.core.tensors import stored
from canter.core.trees import PyTree
from canter.networks.convolution import Convolution, max_pool
from canter.networks.layers import NEGATIVE_SLOPE, Dense, Initialiser


class Encoder(eqx.Module):
    """Turns one leaf of the observation into a feature vector.

    An encoder is built as `Encoder(shape, rng, **options)`, from the shape of one preprocessed
    value and an `Initialiser`. Its arrays are trained and saved, so they must be float32; every
    other field must be `static`.
    """

    @abc.abstractmethod
    def __call__(self, values: jax.Array) -> jax.Array:
        """The features `[batch, features]` of preprocessed values `float32[batch, *shape]`."""


class ImageEncoder(Encoder):
    """An encoder that is given `[batch, height, width, channel]`, whatever the space's layout."""

    smallest_side: ClassVar[int] = 1
    """The least height and width, in pixels, that the encoder accepts."""


class WithDense(Encoder):
    """Another encoder, followed by the dense layer of `network.image_features` and a ReLU."""

    encoder: Encoder = stored("encoder")
    dense: Dense = stored("dense")

    def __call__(self, values: jax.Array) -> jax.Array:
        return self.finished(self.encoder(values))

    def finished(self, encoded: jax.Array) -> jax.Array:
        """The features `[batch, features]` for the other encoder's output `[batch, size]`."""
        return jax.nn.relu(self.dense(encoded))


class ConvEncoder(ImageEncoder):
    """A stack of unpadded convolutions, each followed by a leaky ReLU, with flattened output."""

    design: ClassVar[Sequence[tuple[int, int, int]]]
    """The number of filters, the kernel size and the stride of each convolution."""
    negative_slope: ClassVar[float] = NEGATIVE_SLOPE

    layers: Sequence[Convolution] = stored("conv")

    def __init__(self, shape: tuple[int, ...], rng: Initialiser) -> None:
        channels = [shape[-1], *(filters for filters, _, _ in self.design)]
        self.layers = [
            Convolution(inputs, filters, kernel, rng, stride)
            for inputs, (filters, kernel, stride) in zip(channels, self.design, strict=False)
        ]

    def __call__(self, images: PyTree) -> jax.Array:
        """`images` may be `ByteImages`, if there is a layer."""
        for layer in self.layers:
            images = layer.with_leaky_relu(images, self.negative_slope)
        return images.reshape(len(images), -1)


class Flat(ConvEncoder):
    """An encoder that only flattens the image, so that the dense layers read the pixels."""

    design = ()


class Simple(ConvEncoder):
    """The two convolutions of the first DQN (Mnih et al. 2013)."""

    design = ((16, 8, 4), (32, 4, 2))
    smallest_side = 20


class Nature(ConvEncoder):
    """The three convolutions of the DQN in Nature (Mnih et al. 2015)."""

    design = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    smallest_side = 36


class NatureReLU(Nature):
    """`Nature` with plain ReLUs, as in the paper and in Stable-Baselines3."""

    negative_slope = 0.0


class Match3(ConvEncoder):
    """Convolutions of stride 1, for boards where each cell matters (Gudmundsson et al. 2018)."""

    design = ((35, 3, 1), (144, 3, 1))
    smallest_side = 5


class ResidualStage(eqx.Module):
    """A convolution, a pooling that halves the image, and two residual blocks."""

    entry: Convolution = stored("entry")
    blocks: Sequence[Sequence[Convolution]] = stored("block")

    def __init__(self, inputs: int, filters: int, rng: Initialiser) -> None:
        self.entry = Convolution(inputs, filters, 3, rng, padding=1, gain=1)
        # A block starts near the identity, so that six of them do not inflate the features.
        self.blocks = [
            [Convolution(filters, filters, 3, rng, padding=1, gain=g) for g in (math.sqrt(2), 0.3)]
            for _ in range(2)
        ]

    def __call__(self, images: PyTree) -> jax.Array:
        images = max_pool(self.entry(images), window=3, stride=2)
        for first, second in self.blocks:
            images += second(jax.nn.swish(first(jax.nn.swish(images))))
        return images


class ResNet(ImageEncoder):
    """IMPALA's residual network of three stages, with flattened output (Espeholt et al. 2018)."""

    smallest_side = 15

    stages: Sequence[ResidualStage] = stored("stage")

    def __init__(self, shape: tuple[int, ...], rng: Initialiser) -> None:
        self.stages = [ResidualStage(*pair, rng) for pair in ((shape[-1], 16), (16, 32), (32, 32))]

    def __call__(self, images: PyTree) -> jax.Array:
        """`images` may be `ByteImages`."""
        for stage in self.stages:
            images = stage(images)
        return jax.nn.swish(images).reshape(len(images), -1)
