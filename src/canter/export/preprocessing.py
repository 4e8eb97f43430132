"""`networks.preprocessing` as ONNX nodes: from raw frames to the inputs of a trunk."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from canter.core.images import guessed_side_axes
from canter.core.spaces import Leaf
from canter.export.graph import Value, concat
from canter.maths.moments import RunningMoments
from canter.networks.inputs import InputSpec
from canter.networks.preprocessing import has_moments_per_frame

Frames = Mapping[str, Sequence[Value]]
"""The stacked frames of each leaf, oldest first. Each is raw, `float32[batch, *leaf.shape]`."""


def prepared(spec: InputSpec, moments: RunningMoments | None, frames: Frames) -> Value:
    """Scale, standardise and lay out the frames of one leaf, giving `[batch, *spec.shape]`."""
    raw = frames[spec.name]
    if spec.origin:
        raw = [goal - origin for goal, origin in zip(raw, frames[spec.origin], strict=True)]
    if spec.form == "image":
        planes = [_scaled(spec, moments, _planes(spec, frame)) for frame in raw]
        return concat(planes, axis=1).transpose(0, 2, 3, 1)
    if spec.form == "entities":
        ages = np.linspace(1, 0, len(raw))
        tagged = (_entities(spec, moments, *pair) for pair in zip(raw, ages, strict=True))
        return concat(list(tagged), axis=1)
    flat = [frame.reshape(-1, spec.leaf.size) for frame in raw]
    if spec.form == "vector" and spec.leaf.kind == "discrete":
        return concat([one_hot(frame - spec.leaf.bounds[0], spec.leaf.choices) for frame in flat])
    if has_moments_per_frame(spec):
        return _scaled(spec, moments, concat(flat)).reshape(-1, *spec.shape)
    return concat([_scaled(spec, moments, frame) for frame in flat]).reshape(-1, *spec.shape)


def without_offset(leaf: Leaf, raw: Value, dtype: type = np.float32) -> Value:
    """Subtract the leaf's offset from `raw[batch, *leaf.shape]`, whose type is `dtype`."""
    if not leaf.offset:
        return raw
    return raw - raw.graph.constant(np.reshape(leaf.offset, leaf.shape), dtype)


def shrunk(leaf: Leaf, given: Value) -> Value:
    """Shrink `float32[batch, *leaf.given_shape]` as `Leaf.shrunk` does."""
    if not leaf.full_shape:
        return given
    axes, window = guessed_side_axes(leaf.full_shape), [leaf.shrinking] * 2
    others = [axis for axis in range(-len(leaf.shape), 0) if axis not in axes]
    order = [0, *(axis % given.rank for axis in (*others, *axes))]
    planes = given.transpose(*order).reshape(0, -1, *(leaf.full_shape[axis] for axis in axes))
    means = planes.op("AveragePool", kernel_shape=window, strides=window)
    if not leaf.is_real:  # A little over a half, so that no rounding error sends a half down.
        means = (means + (0.5 + 0.25 / leaf.shrinking**2)).op("Floor")
    means = means.reshape(-1, *(leaf.shape[axis] for axis in (*others, *axes)))
    return means.transpose(*np.argsort(order).tolist())


def one_hot(choices: Value, sizes: Sequence[int]) -> Value:
    """One-hot encode whole-numbered `float32[batch, len(sizes)]` as `[batch, sum(sizes)]`."""
    if len(sizes) > 1:
        owners = choices.graph.constant(np.repeat(range(len(sizes)), sizes), np.int64)
        choices = choices.op("Gather", owners, axis=1)
    offsets = choices - np.concatenate([np.arange(size) for size in sizes])
    return (1 - offsets * offsets).op("Relu")


def is_real(entities: Value) -> Value:
    """A flag `[batch, row, 1]` that is 1 for an entity and 0 for a padding row of zeros."""
    return entities.op("Abs").sum().op("Sign")


def _scaled(spec: InputSpec, moments: RunningMoments | None, values: Value) -> Value:
    """Scale and standardise `values`: an image's planes, or else flat along their last axis."""

    def laid_out(statistic: ArrayLike) -> np.ndarray:
        if spec.form != "image":
            return np.ravel(statistic)
        return np.array(statistic, ndmin=3).transpose(2, 0, 1)

    values = values / spec.scale if spec.scale != 1 else values
    if moments is None:
        return values
    standardised = (values - laid_out(moments.mean)) / laid_out(moments.divisor)
    return standardised.clip(-spec.clip, spec.clip)


def _planes(spec: InputSpec, frame: Value) -> Value:
    """Return an image as `[batch, channel, height, width]`.

    If the environment stacks frames itself, those frames become channels.
    """
    if len(spec.leaf.shape) > 2 and not spec.channels_first:
        *leading, height, width, channel = range(frame.rank)
        frame = frame.transpose(*leading, channel, height, width)
    height, width, channels = spec.shape
    return frame if frame.rank == 4 else frame.reshape(-1, channels // spec.frames, height, width)


def _entities(spec: InputSpec, moments: RunningMoments | None, frame: Value, age: float) -> Value:
    real = is_real(frame)
    tags = [real * 0 + age] * (spec.frames > 1) + [real]
    return _scaled(spec, moments, frame).concat(*tags)
