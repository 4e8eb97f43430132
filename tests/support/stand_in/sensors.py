"""Unity's sensors at one moment: what each sends to a trainer, and what it feeds to a model.

`message(package)` gives the fields of an `Observation`, for the live link and the recorder alike.
`fed` is what the package's inference writes into the model's input, with an image as
`[height, width, channel]` and its top row first.
"""

import io
import math

import numpy as np
from PIL import Image

from canter.unity.messages_pb2 import Floats


def floats(values, shape, **fields):
    return {"shape": shape, "floats": Floats(values=values).SerializeToString(), **fields}


def _named(sensor, package):
    return {"name": sensor.name} if package.has("names") else {}


class Vector:
    def __init__(self, values, name=None, is_goal=False):
        self.fed, self.is_goal = np.array(values, np.float32), is_goal
        self.name = name or f"VectorSensor_size{len(values)}"

    def message(self, package):
        if self.is_goal:
            package.need("goals")
        fields = _named(self, package) | {"role": int(self.is_goal)}
        fields["axis_properties"] = [1] * package.has("all_axis_properties")
        return floats(self.fed.tolist(), self.fed.shape, **fields)


class Buffer:
    """Up to `most` entities. The other rows are zeros."""

    def __init__(self, rows, most, name="BufferSensor"):
        self.name, self.fed = name, np.pad(np.float32(rows), [(0, most - len(rows)), (0, 0)])

    def message(self, package):
        package.need("entities")
        fields = _named(self, package) | {"axis_properties": [4, 1]}
        return floats(self.fed.ravel().tolist(), self.fed.shape, **fields)


class Visual:
    """A subclass has `fed`, `name`, `is_compressed`, and the RGB `textures` of its PNG files."""

    mapping = ()

    def message(self, package):
        height, width, channels = self.fed.shape
        fields = _named(self, package)
        if package.has("channels_first"):
            fields |= {"shape": [channels, height, width], "axis_properties": [1, 2, 2]}
        else:
            is_stated = package.has("all_axis_properties") or (
                package.has("entities") and isinstance(self, Camera)
            )
            fields |= {"shape": [height, width, channels], "axis_properties": [2, 2, 1] * is_stated}
        if not self._is_sent_compressed(package):
            values = np.moveaxis(self.fed, -1, 0) if package.has("planes") else self.fed
            return floats(values.ravel().tolist(), **fields)
        stream = io.BytesIO()
        for texture in self.textures(package):
            Image.fromarray(texture).save(stream, "PNG", compress_level=1)
        png = {"compression": "PNG", "png": stream.getvalue(), "channel_mapping": self.mapping}
        return fields | png

    def _is_sent_compressed(self, package):
        if not self.is_compressed or self.fed.shape[2] <= 3:
            return self.is_compressed
        needs = ["joined_pngs", *["channel_mapping"] * bool(self.mapping)]
        return all(package.has(x) and getattr(package.trainer, x) for x in needs)


class Camera(Visual):
    """Its PNG is in colour even if it is grey."""

    def __init__(self, pixels, is_grey=False, is_compressed=True, name="CameraSensor"):
        self.pixels, self.is_compressed, self.name = pixels, is_compressed, name
        self.fed = np.float32((pixels.mean(-1, keepdims=True) if is_grey else pixels) / 255)

    def textures(self, package):
        return [self.pixels]


class Grid(Visual):
    """It fills one texture three channels at a time, and never clears the colours left over."""

    def __init__(self, cells, is_compressed=True, name="GridSensor-OneHot"):
        self.fed, self.is_compressed, self.name = np.float32(cells), is_compressed, name

    def textures(self, package):
        texture = np.zeros((*self.fed.shape[:2], 3), np.uint8)
        for start in range(0, self.fed.shape[2], 3):
            part = self.fed[..., start : start + 3]
            texture[..., : part.shape[2]] = np.rint(255 * part)
            yield texture.copy()


class Stack(Visual):
    """The last `size` of an episode's `frames`, oldest first. Blank ones precede the episode."""

    def __init__(self, frames, size):
        self.frames, self.blanks = frames[-size:], max(size - len(frames), 0)
        last = frames[-1]
        self.name, self.is_compressed = f"StackingSensor_size{size}_{last.name}", last.is_compressed
        blank, channels = np.zeros_like(last.fed), last.fed.shape[2]
        self.fed = np.dstack([blank] * self.blanks + [frame.fed for frame in self.frames])
        own = [0, 0, 0] if channels == 1 else [*range(channels), *[-1] * (-channels % 3)]
        self.mapping = [x if x < 0 else x + n * channels for n in range(size) for x in own]

    def message(self, package):
        package.need("stacked_images")
        return super().message(package)

    def textures(self, package):
        height, width, channels = self.frames[0].fed.shape
        each = math.ceil(channels / 3) if package.has("whole_blank_frames") else 1
        yield from [np.zeros((height, width, 3), np.uint8)] * (each * self.blanks)
        for frame in self.frames:
            yield from frame.textures(package)


def in_order(sensors):
    """Unity sorts an agent's sensors by name, and letters' case only breaks ties."""
    return sorted(sensors, key=lambda sensor: sensor.name.casefold())
