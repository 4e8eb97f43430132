"""`networks.preprocessing` in a graph: from raw frames to what a trunk reads."""

from collections.abc import Mapping, Sequence

import numpy as np

from canter.core.spaces import Leaf
from canter.export.graph import Value, concat
from canter.maths.moments import RunningMoments
from canter.networks.inputs import InputSpec
from canter.networks.preprocessing import CLIP

Frames = Mapping[str, Sequence[Value]]
"""By leaf, oldest first. Each is raw, `float32[batch, *leaf.shape]`."""


def prepared(each: InputSpec, moments: RunningMoments | None, frames: Frames) -> Value:
    """`[batch, *each.shape]`."""
    raw = frames[each.name]
    if each.origin:
        raw = [goal - origin for goal, origin in zip(raw, frames[each.origin], strict=True)]
    if each.form == "image":
        planes = [_scaled(each, moments, _planes(each, frame), (-1, 1, 1)) for frame in raw]
        return concat(planes, axis=1).transpose(0, 2, 3, 1)
    if each.form == "entities":
        ages = np.linspace(1, 0, len(raw))
        tagged = (_entities(each, moments, *pair) for pair in zip(raw, ages, strict=True))
        return concat(list(tagged), axis=1)
    flat = [frame.reshape(-1, each.leaf.size) for frame in raw]
    if each.form == "vector" and each.leaf.kind == "discrete":
        return concat([one_hot(frame - each.leaf.bounds[0], each.leaf.choices) for frame in flat])
    return concat([_scaled(each, moments, frame, (-1,)) for frame in flat]).reshape(-1, *each.shape)


def without_offset(leaf: Leaf, raw: Value, dtype: type = np.float32) -> Value:
    """`Leaf.without_offset`, for `raw[batch, *leaf.shape]` of this type."""
    if not leaf.offset:
        return raw
    return raw - raw.graph.constant(np.reshape(leaf.offset, leaf.shape), dtype)


def one_hot(choices: Value, sizes: Sequence[int]) -> Value:
    """From whole `float32[batch, len(sizes)]` to `[batch, sum(sizes)]`."""
    if len(sizes) > 1:
        owners = choices.graph.constant(np.repeat(range(len(sizes)), sizes), np.int64)
        choices = choices.op("Gather", owners, axis=1)
    offsets = choices - np.concatenate([np.arange(size) for size in sizes])
    return (1 - offsets * offsets).op("Relu")


def is_real(entities: Value) -> Value:
    """`[batch, row, 1]`: 1 for a row that is not all zeros."""
    return entities.op("Abs").sum().op("Sign")


def _scaled(
    each: InputSpec, moments: RunningMoments | None, values: Value, layout: tuple[int, ...]
) -> Value:
    """The statistics meet the values in the shape `layout`."""
    values = values / each.scale if each.scale != 1 else values
    if moments is None:
        return values
    mean, divisor = (np.reshape(x, layout) for x in (moments.mean, moments.divisor))
    return ((values - mean) / divisor).clip(-CLIP, CLIP)


def _planes(each: InputSpec, frame: Value) -> Value:
    """`[batch, channel, height, width]`, with any frames of the environment's own as channels."""
    if len(each.leaf.shape) > 2 and not each.channels_first:
        *leading, height, width, channel = range(frame.rank)
        frame = frame.transpose(*leading, channel, height, width)
    height, width, channels = each.shape
    return frame if frame.rank == 4 else frame.reshape(-1, channels // each.frames, height, width)


def _entities(each: InputSpec, moments: RunningMoments | None, frame: Value, age: float) -> Value:
    real = is_real(frame)
    tags = [real * 0 + age] * (each.frames > 1) + [real]
    return _scaled(each, moments, frame, (-1,)).concat(*tags)
