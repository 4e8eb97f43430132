"""Decodes a compressed observation, which is one or more RGB PNG files back to back."""

import io
import re
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CAMERA_NAME = re.compile(r"(camera|rendertexture)(?!.*-OneHot$)", re.IGNORECASE)
"""Unity's default names for cameras. It adds the suffix to the name of every Grid Sensor."""


class PngDecoder:
    """Turns one sensor's PNG files into the image that Unity's own inference would give a model.

    Two kinds of sensor store one channel in the three colours, and a message does not say which it
    is from. A grey camera sends its colour picture, and the channel is the colours' mean. A grid
    fills only red, and the channel is red. So a sensor counts as a camera if its name says so, or
    from the first time that it shows any green or blue.
    """

    def __init__(self, shape: Sequence[int], name: str) -> None:
        """`shape` is `[height, width, channel]`, and `name` is the sensor's name in Unity."""
        self._height, self._width, self._channels = shape
        self._is_camera = bool(_CAMERA_NAME.search(name))

    def decode(self, data: bytes, mapping: Sequence[int]) -> np.ndarray:
        """Return `uint8[height, width, channel]`, or raise a `ValueError` that says what is wrong.

        `mapping` gives each colour of each file its channel, or -1. It may be empty.
        """
        channels, files = self._channels, [self._pixels(file) for file in _png_files(data)]
        found = 3 * len(files)
        plain = [0, 0, 0] if channels == 1 else range(min(channels, found))
        targets = np.array(mapping or [*plain, *[-1] * (found - len(plain))])
        if found < len(targets) <= 3 * channels and files and not files[0].any():
            # Before release 4.1, a stack gives each frame that precedes the episode one black file,
            # even if a frame takes several. The oldest frames come first.
            files[:0] = files[:1] * ((len(targets) - found) // 3)
        if len(targets) != 3 * len(files) or set(targets.tolist()) - {-1} != set(range(channels)):
            raise ValueError(f"{found // 3} PNG file(s) do not map to {channels} channel(s)")
        colours = np.concatenate(files, axis=-1)
        if np.count_nonzero(targets >= 0) == channels:
            return colours[..., np.argsort(targets)[-channels:]]
        if np.array_equal(targets, np.arange(channels).repeat(3)):
            self._is_camera = self._is_camera or any(file[..., 1:].any() for file in files)
            if not self._is_camera:
                return colours[..., ::3]
        means = [colours[..., targets == channel].mean(-1) for channel in range(channels)]
        return np.stack(means, axis=-1).round().astype(np.uint8)

    def _pixels(self, file: bytes) -> np.ndarray:
        """Decode one file. Its header is checked first, since it may claim a huge size."""
        size, sides = file[16:24], [x.to_bytes(4, "big") for x in (self._width, self._height)]
        if size != b"".join(sides):
            hint = "; a Grid Sensor's x and z must be equal" * (size == b"".join(sides[::-1]))
            raise ValueError(f"a PNG image is not of {self._height}x{self._width} pixels{hint}")
        eight_bit_colour = (b"\x08\x02", b"\x08\x06")
        if file[24:26] not in eight_bit_colour:
            raise ValueError("a PNG image is not in 8-bit colour")
        try:
            return np.asarray(Image.open(io.BytesIO(file), formats=["PNG"]))[..., :3]
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"a PNG image is damaged ({error})") from None


def _png_files(data: bytes) -> Iterator[bytes]:
    """Split concatenated PNG files by their chunk lengths, since image data may contain `IEND`."""
    start = 0
    while start < len(data):
        end, kind = start + len(_SIGNATURE), b""
        while kind != b"IEND":
            if end + 12 > len(data):
                raise ValueError("a PNG image is cut short")
            kind = data[end + 4 : end + 8]
            end += 12 + int.from_bytes(data[end : end + 4], "big")
        yield data[start:end]
        start = end
