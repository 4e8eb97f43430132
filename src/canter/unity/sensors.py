"""Decodes Unity's observations from each of their layouts. Every image becomes channels-last."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from canter.core.spaces import MAX_VALUES, Leaf, Nest, Space
from canter.unity.messages_pb2 import Floats, Observation

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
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

    @classmethod
    def of(cls, message: Observation, *, assume_first: bool = False) -> Self:
        """Describe the sensor that sent `message`.

        If an image's message does not state its channel axis, that axis is taken to be the last, or
        with `assume_first` the first.
        """
        shape, properties = tuple(message.shape), tuple(message.axis_properties)
        if not 1 <= len(shape) <= 3 or min(shape) < 0 or math.prod(shape) > MAX_VALUES:
            raise ValueError(f"an observation has the shape {list(shape)[:9]}")
        form: Form = "image" if len(shape) == 3 else "vector"
        form = "entities" if properties == _ENTITIES and len(shape) == 2 else form
        is_first = properties == _CHANNELS_FIRST or (assume_first and not any(properties))
        is_first = is_first and form == "image"
        return cls(shape, form, is_first, message.role == Observation.GOAL)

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
            return self._decoded(message.png, message.channel_mapping)
        values = np.array(Floats.FromString(message.floats).values, np.float32)
        if len(values) != math.prod(self.declared):
            raise ValueError(
                f"an observation of shape {list(self.declared)} has {len(values)} values"
            )
        return self._arranged(values[None], interleaved)[0]

    def read_all(self, messages: Sequence[Observation], *, interleaved: bool = False) -> np.ndarray:
        """Decode `messages` into one array `[message, *shape]`, as `read` does for each.

        If all hold packed floats, which is how Unity sends floats, they are decoded without a loop.
        """
        head, blobs = self._packed_head, [message.floats for message in messages]
        size = len(head) + 4 * math.prod(self.declared)
        if not all(len(blob) == size and blob.startswith(head) for blob in blobs):
            return np.stack([self.read(message, interleaved=interleaved) for message in messages])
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

    def _decoded(self, data: bytes, mapping: Sequence[int]) -> np.ndarray:
        if self.form != "image":
            raise ValueError(f"an observation of shape {list(self.declared)} is compressed")
        height, width, channels = self.shape
        planes = [_pixels(file, height, width) for file in _png_files(data)]
        found = 3 * len(planes)
        plain = [0, 0, 0] if channels == 1 else range(min(channels, found))
        targets = np.array(mapping or [*plain, *[-1] * (found - len(plain))])
        if len(targets) != found or set(targets.tolist()) - {-1} != set(range(channels)):
            raise ValueError(f"{len(planes)} PNG file(s) do not map to {channels} channel(s)")
        pixels = np.concatenate(planes, axis=-1)
        if targets.tolist() == [*range(channels), *[-1] * (found - channels)]:
            return pixels[..., :channels]
        means = [pixels[..., targets == channel].mean(-1) for channel in range(channels)]
        return np.stack(means, axis=-1).round().astype(np.uint8)


def observation_space(leaves: Sequence[Leaf]) -> Space:
    """The space of an agent's sensors: a Box for one, and a Tuple in Unity's order for several."""
    root = leaves[0] if len(leaves) == 1 else Nest("tuple", tuple(enumerate(leaves)))
    return Space("observation", root)


def _png_files(data: bytes) -> Iterator[bytes]:
    """Split concatenated PNG files by their chunk lengths, since image data may contain `IEND`."""
    start = 0
    while start < len(data):
        end, kind = start + len(_PNG_SIGNATURE), b""
        while kind != b"IEND":
            if end + 12 > len(data):
                raise ValueError("a PNG image is cut short")
            kind = data[end + 4 : end + 8]
            end += 12 + int.from_bytes(data[end : end + 4], "big")
        yield data[start:end]
        start = end


def _pixels(file: bytes, height: int, width: int) -> np.ndarray:
    """Decode one PNG file.

    The header is checked first, so a small file cannot claim a huge size.
    """
    eight_bit_colour = (b"\x08\x02", b"\x08\x06")
    if file[16:24] != width.to_bytes(4, "big") + height.to_bytes(4, "big"):
        raise ValueError(f"a PNG image is not of {height}x{width} pixels")
    if file[24:26] not in eight_bit_colour:
        raise ValueError("a PNG image is not in 8-bit colour")
    try:
        return np.asarray(Image.open(io.BytesIO(file), formats=["PNG"]))[..., :3]
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"a PNG image is damaged ({error})") from None
