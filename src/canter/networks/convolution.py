"""Convolution and pooling over `[batch, height, width, channel]`, with fast gradients on a CPU."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import static, stored
from canter.core.trees import filled
from canter.native import convolution as native
from canter.native.convolution import ByteImages
from canter.networks.layers import Initialiser, orthogonal


class Convolution(eqx.Module):
    """A 2D convolution with a square kernel and no activation, on channels-last images."""

    weight: jax.Array = stored("weight")
    """The filters, `[kernel, kernel, inputs, outputs]`."""
    bias: jax.Array = stored("bias")
    stride: int = static()
    padding: int = static()

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        rng: Initialiser,
        stride: int = 1,
        padding: int = 0,
        gain: float = math.sqrt(2),
    ) -> None:
        weight = orthogonal(rng, kernel * kernel * inputs, outputs, gain)
        self.weight = weight.reshape(kernel, kernel, inputs, outputs)
        self.bias = filled(0, outputs)
        self.stride = stride
        self.padding = padding

    def __call__(self, images: jax.Array | ByteImages) -> jax.Array:
        """Convolve `float32[batch, height, width, inputs]`. Only the native kernel takes bytes."""
        return self.with_leaky_relu(images, negative_slope=1)

    def with_leaky_relu(self, images: jax.Array | ByteImages, negative_slope: float) -> jax.Array:
        """Convolve, and multiply negative outputs by `negative_slope`."""
        if not negative_slope:  # The kernel's gradient needs the outputs to keep their signs.
            return jax.nn.relu(self(images))
        weight, bias, stride, padding = self.weight, self.bias, self.stride, self.padding
        if native.is_available():
            return native.convolve(images, weight, bias, stride, padding, negative_slope)
        assert not isinstance(images, ByteImages)
        images = jnp.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        convolve = convolve_by_product if jax.default_backend() == "cpu" else convolve_with_xla
        outputs = convolve(images, weight, stride) + bias
        return outputs if negative_slope == 1 else jax.nn.leaky_relu(outputs, negative_slope)


def convolve_with_xla(images: jax.Array, weight: jax.Array, stride: int) -> jax.Array:
    """Convolve without padding, with XLA's own operator, which is the fast way on accelerators."""
    return jax.lax.conv_general_dilated(
        images, weight, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve_by_product(images: jax.Array, weight: jax.Array, stride: int) -> jax.Array:
    """Convolve without padding as one matrix product, whose gradient is far faster on a CPU.

    It stands in where the native kernel is missing. The stride is first folded into the channels
    (space-to-depth), so the patches come from a few contiguous slices, and not many strided ones.
    """
    kernel, outputs = len(weight), weight.shape[-1]
    rows, columns = ((side - kernel) // stride + 1 for side in images.shape[1:3])
    span = -(-kernel // stride)
    cells = _folded(images, rows + span - 1, columns + span - 1, stride)
    shifts = [cells[:, i : i + rows, j : j + columns] for i in range(span) for j in range(span)]
    patches = jnp.concatenate(shifts, axis=-1)
    matrix = _folded(weight.reshape(1, kernel, kernel, -1), span, span, stride).reshape(-1, outputs)
    return (patches.reshape(-1, len(matrix)) @ matrix).reshape(-1, rows, columns, outputs)


def _folded(images: jax.Array, rows: int, columns: int, stride: int) -> jax.Array:
    """Fold each `stride` by `stride` square of pixels into the channels of one pixel.

    The images are first cropped or zero-padded, so that the result is `rows` by `columns`.
    """
    batch, height, width, channels = images.shape
    edges = [(0, 0, 0), (0, rows * stride - height, 0), (0, columns * stride - width, 0), (0, 0, 0)]
    images = jax.lax.pad(images, jnp.zeros((), images.dtype), edges)
    squares = images.reshape(batch, rows, stride, columns, stride * channels).swapaxes(2, 3)
    return squares.reshape(batch, rows, columns, stride * stride * channels)


def max_pool(images: jax.Array, window: int, stride: int) -> jax.Array:
    """Max pooling without padding, from slices: XLA's own has a slow gradient on a CPU."""
    for axis in (1, 2):
        last = images.shape[axis] - window
        slices = (
            jax.lax.slice_in_dim(images, shift, shift + last + 1, stride, axis)
            for shift in range(window)
        )
        images = functools.reduce(jnp.maximum, slices)
    return images
