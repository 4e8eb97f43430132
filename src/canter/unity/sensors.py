"""Decodes Unity's observations from each of their layouts. Every image becomes channels-last."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from canter.core.spaces import MAX_VALUES, Leaf, Nest, Space
from canter.unity.messages_pb2 import Floats, Observation
from canter.unity.png import PngDecoder

_CHANNELS_FIRST, _ENTITIES = (1, 2, 2), (4, 1)

Form = Literal["vector", "entities", "image"]


@dataclass(frozen=True)
class Sensor:
    """The shape and kind of one of a Unity agent's observations, with a decoder for its messages.

    `declared` is the shape as Unity states it. The methods raise a `ValueError` that says what is
    wrong with a message.
    """

    declared: tuple[int, ...]
    form: Form
    channels_first: bool
    is_goal: bool
    name: str = field(compare=False)

    @classmethod
    def of(cls, message: Observation, *, channels_first: bool = False) -> Self:
        """Describe the sensor that sent `message`.

        Set `channels_first` for a release that takes the first axis of every image for its
        channels. Otherwise that axis is the last, unless the message says that it is the first.
        """
        shape, properties = tuple(message.shape), tuple(message.axis_properties)
        if not 1 <= len(shape) <= 3 or min(shape) < 0 or math.prod(shape) > MAX_VALUES:
            raise ValueError(f"an observation has the shape {list(shape)[:9]}")
        form: Form = "image" if len(shape) == 3 else "vector"
        form = "entities" if properties == _ENTITIES and len(shape) == 2 else form
        is_first = (channels_first or properties == _CHANNELS_FIRST) and form == "image"
        return cls(shape, form, is_first, message.role == Observation.GOAL, message.name)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a decoded observation, with an image's channels last."""
        return (*self.declared[1:], self.declared[0]) if self.channels_first else self.declared

    @property
    def input_settings(self) -> dict[str, object]:
        """The `network.inputs` settings for this sensor's leaf."""
        layout = {"channels": "last"} if self.form == "image" else {}
        return {"kind": self.form, "goal": self.is_goal and self.form != "entities", **layout}

    def leaf(self, dtype: DTypeLike) -> Leaf:
        """This sensor's leaf of the observation space, for values that decode to `dtype`."""
        if dtype == np.uint8:
            return Leaf("box", self.shape, "uint8", (0,), (255,))
        low, high = (0.0, 1.0) if self.form == "image" else (-math.inf, math.inf)
        return Leaf("box", self.shape, "float32", (low,), (high,))

    def read(self, message: Observation, *, interleaved: bool = False) -> np.ndarray:
        """Decode one observation: to uint8 if it is PNG, and otherwise to float32.

        Set `interleaved` for the ML-Agents releases that declare a channels-first shape, yet send
        uncompressed images in channels-last order.
        """
        if tuple(message.shape) != self.declared:
            raise ValueError(
                f"an observation has the shape {list(message.shape)[:9]}, "
                f"where it had {list(self.declared)}"
            )
        if message.compression != Observation.NONE:
            return self._png.decode(message.png, message.channel_mapping)
        values = np.array(Floats.FromString(message.floats).values, np.float32)
        if len(values) != math.prod(self.declared):
            raise ValueError(
                f"an observation of shape {list(self.declared)} has {len(values)} values"
            )
        return self._arranged(values[None], interleaved)[0]

    def read_all(self, messages: Sequence[Observation], *, interleaved: bool = False) -> np.ndarray:
        """Decode `messages` into one array `[message, *shape]`, as `read` does for each.

        The result is float32 unless all are PNG. If all hold packed floats, which is how Unity
        sends floats, they are decoded without a loop.
        """
        head, blobs = self._packed_head, [message.floats for message in messages]
        size = len(head) + 4 * math.prod(self.declared)
        if not all(len(blob) == size and blob.startswith(head) for blob in blobs):
            return stacked([self.read(message, interleaved=interleaved) for message in messages])
        values = np.ndarray(
            (len(blobs), math.prod(self.declared)), "<f4", b"".join(blobs), len(head), (size, 4)
        )
        return self._arranged(values, interleaved)

    @cached_property
    def _packed_head(self) -> bytes:
        """The protobuf tag and length that precede this sensor's packed floats."""
        count = math.prod(self.declared)
        packed = Floats(values=np.zeros(count)).SerializeToString()
        return packed[: len(packed) - 4 * count]

    def _arranged(self, values: np.ndarray, interleaved: bool) -> np.ndarray:
        if self.channels_first and not interleaved:
            return np.moveaxis(values.reshape(len(values), *self.declared), 1, -1)
        return values.reshape(len(values), *self.shape)

    @cached_property
    def _png(self) -> PngDecoder:
        if self.form != "image":
            raise ValueError(f"an observation of shape {list(self.declared)} is compressed")
        return PngDecoder(self.shape, self.name)


def as_dtype(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Convert a sensor's values between uint8 from 0 to 255 and float32 from 0 to 1."""
    if values.dtype == dtype:
        return values
    if dtype == np.uint8:
        return np.rint(np.clip(np.nan_to_num(values), 0, 1) * 255).astype(np.uint8)
    return values / np.float32(255)


def stacked(values: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays of one shape. If uint8 and float32 are mixed, all become float32."""
    if len({each.dtype for each in values}) > 1:
        values = [as_dtype(each, np.float32) for each in values]
    return np.stack(values)


def observation_space(leaves: Sequence[Leaf]) -> Space:
    """The space of an agent's sensors: a Box for one, and a Tuple in Unity's order for several."""
    root = leaves[0] if len(leaves) == 1 else Nest("tuple", tuple(enumerate(leaves)))
    return Space("observation", root)
