"""Calls convolution.cc from JAX, with rules for derivatives of any order and for `vmap`.

A convolution relates three arrays: the images, the filters and the outputs. The forward pass
computes the outputs from the other two. The gradient of the images, or of the filters, is computed
from the remaining one and the outputs' gradient. Each of the three passes is linear in both of its
inputs, and its derivatives are again such passes. So one primitive serves for all, and a parameter
says which array is the result.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from canter.native.library import kernels

TARGET = "canter_convolve"
"""The name under which XLA knows the kernel."""

_IMAGES, _FILTERS, _OUTPUTS = range(3)
_ABSENT: Any = np.zeros(0, np.float32)


class ByteImages(NamedTuple):
    """Images as they are stored, which the kernel turns into floats one image at a time."""

    values: jax.Array
    """`uint8[batch, plane, height, width, inner]`. The channel is `plane * inner + i`."""
    centres: ArrayLike
    """Broadcasts to `[height, width, channel]`. A byte stands for `(byte - centre) * scale`."""
    scales: ArrayLike
    """Broadcasts to `[channel]`."""
    limit: float
    """The value that a byte stands for is clipped to this magnitude."""

    def scaling(self) -> jax.Array:
        """The centres, scales and limit as one vector, laid out as convolution.h describes."""
        _, planes, height, width, inner = self.values.shape

        def as_planes(values: ArrayLike, rows: int) -> jax.Array:
            whole = jnp.broadcast_to(jnp.float32(values), (rows, width, planes * inner))
            return jnp.moveaxis(whole.reshape(rows, width, planes, inner), 2, 0).ravel()

        parts = as_planes(self.centres, height), as_planes(self.scales, 1), jnp.full(1, self.limit)
        return jnp.concatenate(parts)


class _Pass(NamedTuple):
    """The constants of one call. Its operands are the two arrays that are not `result`, in order.

    The filters are a matrix `[kernel * kernel * channels + 1, outputs]`, with the bias last. Two
    more operands may be `_ABSENT`: the forward pass's outputs, whose signs give the activation's
    slopes, and the `scaling` of byte images.
    """

    result: int
    biased: bool
    """Whether the bias takes part. It does not when the images are a tangent or a gradient."""
    planes: int
    height: int
    width: int
    channels: int
    outputs: int
    kernel: int
    stride: int
    padding: int
    negative_slope: float

    @property
    def inputs(self) -> list[int]:
        return [role for role in (_IMAGES, _FILTERS, _OUTPUTS) if role != self.result]


@functools.cache
def is_available() -> bool:
    """Whether programs run on a CPU, and XLA has accepted the kernel. The first call offers it."""
    if jax.default_backend() != "cpu" or not (library := kernels()):
        return False
    try:
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.canter_convolve))
    except jax.errors.JaxRuntimeError:  # XLA supports each version of its interface for a year.
        return False
    return True


def convolve(
    images: jax.Array | ByteImages,
    weight: jax.Array,
    bias: jax.Array,
    stride: int,
    padding: int,
    negative_slope: float,
) -> jax.Array:
    """Convolve `images[batch, height, width, channel]`, add the bias, and apply a leaky ReLU.

    `weight` is `[kernel, kernel, channel, outputs]`. A `negative_slope` of 1 means no activation,
    and it must be above 0.
    """
    is_bytes = isinstance(images, ByteImages)
    values = images.values if isinstance(images, ByteImages) else jnp.asarray(images, jnp.float32)
    kernel, _, channels, outputs = weight.shape
    planes, (height, width, inner) = values.shape[1] if is_bytes else 1, values.shape[-3:]
    # The kernel trusts these sizes, and would read outside its arrays.
    if values.ndim != 4 + is_bytes or planes * inner != channels:
        raise ValueError(f"images {values.shape} should be [batch, height, width, {channels}]")
    if min(height, width) + 2 * padding < kernel:
        raise ValueError(f"images of {height}x{width} are smaller than the kernel of {kernel}")
    filters = jnp.concatenate([weight.reshape(-1, outputs), bias[None]], dtype=jnp.float32)
    sizes = height, width, channels, outputs, kernel, stride, padding
    call = _Pass(_OUTPUTS, True, planes, *sizes, negative_slope)
    scaling = images.scaling() if isinstance(images, ByteImages) else _ABSENT
    return _convolve.bind(values, filters, _ABSENT, jax.lax.stop_gradient(scaling), call=call)


def _result_type(first: Any, second: Any, *_: object, call: _Pass) -> jax.core.ShapedArray:
    batch = (second if call.result == _IMAGES else first).shape[0]
    margin = call.kernel - 2 * call.padding
    sides = [(side - margin) // call.stride + 1 for side in (call.height, call.width)]
    shape = {
        _IMAGES: (batch, call.height, call.width, call.channels),
        _FILTERS: (call.kernel**2 * call.channels + 1, call.outputs),
        _OUTPUTS: (batch, *sides, call.outputs),
    }[call.result]
    return first.update(shape=shape, dtype=np.dtype(np.float32), weak_type=False)


def _call_kernel(*operands: jax.Array, call: _Pass) -> jax.Array:
    result = _result_type(*map(jax.typeof, operands), call=call)
    batch = len(operands[call.result == _IMAGES])
    sizes = np.array([call.result, batch, *call[1:-1]], np.int32)
    kernel = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct(result.shape, result.dtype))
    return kernel(*operands, sizes=sizes, negative_slope=np.float32(call.negative_slope))


def _tangent(primals: Any, tangents: Any, *, call: _Pass) -> tuple[jax.Array, Any]:
    """The product rule, with the activation's slopes held as they were in the forward pass."""
    first, second, signs, scaling = primals
    result = _convolve.bind(*primals, call=call)
    if not signs.size and call.negative_slope != 1:
        signs = result
    terms = []
    if not isinstance(tangents[0], ad.Zero):
        of_first = call._replace(biased=False) if call.inputs[0] == _IMAGES else call
        terms += [_convolve.bind(tangents[0], second, signs, scaling, call=of_first)]
    if not isinstance(tangents[1], ad.Zero):
        terms += [_convolve.bind(first, tangents[1], signs, scaling, call=call)]
    return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)


def _transposed(gradient: Any, *operands: Any, call: _Pass) -> list[jax.Array | None]:
    """The gradient of whichever input is linear: the pass that has that input as its result."""
    *inputs, signs, scaling = operands
    linear = 0 if ad.is_undefined_primal(inputs[0]) else 1
    gradients: list[jax.Array | None] = [None] * 4
    if not isinstance(gradient, ad.Zero):
        arrays = dict(zip(call.inputs, inputs, strict=True)) | {call.result: gradient}
        backward = call._replace(result=call.inputs[linear])
        known = (arrays[role] for role in backward.inputs)
        gradients[linear] = _convolve.bind(*known, signs, scaling, call=backward)
    return gradients


def _vmapped(operands: Any, axes: Any, *, call: _Pass) -> tuple[jax.Array, int]:
    """Merge the new axis into the batch if all entries share the filters, and otherwise loop."""
    pairs = list(zip(operands, axes, strict=True))
    count = next(x.shape[axis] for x, axis in pairs if axis is not None)
    shared = [call.inputs.index(_FILTERS), 3] if call.result != _FILTERS else []
    if shared and all(axes[index] is None for index in shared):

        def merged(operand: jax.Array, axis: int | None) -> jax.Array:
            leading = batching.bdim_at_front(operand, axis, count)
            return leading.reshape(math.prod(leading.shape[:2]), *leading.shape[2:])

        flat = (x if n in shared else merged(x, axis) for n, (x, axis) in enumerate(pairs))
        result = _convolve.bind(*flat, call=call)
        return result.reshape(count, len(result) // count, *result.shape[1:]), 0

    def one(index: jax.Array) -> jax.Array:
        entries = (x if axis is None else jnp.take(x, index, axis) for x, axis in pairs)
        return _convolve.bind(*entries, call=call)

    return jax.lax.map(one, jnp.arange(count)), 0


_convolve = Primitive(TARGET)
_convolve.def_impl(jax.jit(_call_kernel, static_argnames="call"))
_convolve.def_abstract_eval(_result_type)
mlir.register_lowering(_convolve, mlir.lower_fun(_call_kernel, multiple_results=False))
ad.primitive_jvps[_convolve] = _tangent
ad.primitive_transposes[_convolve] = _transposed
batching.primitive_batchers[_convolve] = _vmapped
