"""Telling images from other arrays, finding their sides, and shrinking large ones."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from canter.core.spaces import Array

SMALLEST_IMAGE = {2: 20, 3: 5, 4: 5}
"""The least height and width at which a Box is detected as an image, by its number of axes.

A smaller Box is more likely a table of numbers.
"""
_MOST_CHANNELS = 16


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Guess whether an image of this shape has its channels before its height and width."""
    if len(shape) < 3:
        return False
    # Two equal neighbouring axes are the height and the width. Otherwise the channels are the
    # shorter of the first and the last axis.
    first, middle, last = shape[-3:]
    return first != last and (middle == last or (middle != first and first < last))


def side_axes(shape: tuple[int, ...], channels_first: bool) -> tuple[int, int]:
    """The axes of an image's height and width, counted from the end."""
    return (-2, -1) if channels_first or len(shape) == 2 else (-3, -2)


def guessed_side_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """The result of `side_axes` for an image of which only the shape is known."""
    return side_axes(shape, has_channels_first(shape))


def is_picture(shape: tuple[int, ...]) -> bool:
    """Whether `shape` has two sides, and besides them only axes as short as channels or a stack."""
    if len(shape) not in SMALLEST_IMAGE:
        return False
    sides = guessed_side_axes(shape)
    return all(n <= _MOST_CHANNELS or axis in sides for axis, n in enumerate(shape, -len(shape)))


def shrunk(images: "Array", axes: tuple[int, int], factor: int) -> "Array":
    """Replace each square of `factor` by `factor` pixels along `axes` by its mean.

    Rows and columns that do not fill a square are left out. Bytes are rounded, with halves up.
    """
    total: Any = images
    is_bytes = images.dtype == np.uint8
    for axis in axes:
        # Strided slices are many times faster in NumPy than a sum over a short axis.
        end: int = total.shape[axis] // factor * factor
        after: tuple[slice, ...] = (slice(None),) * (-1 - axis)
        parts: list[Any] = [total[(..., slice(x, end, factor), *after)] for x in range(factor)]
        total = parts[0].astype(np.uint32 if is_bytes else np.float32)
        for part in parts[1:]:
            total += part
    area = factor**2
    return ((total + area // 2) // area).astype(np.uint8) if is_bytes else total / area


def enlarged(
    images: np.ndarray, axes: tuple[int, int], factor: int, shape: tuple[int, ...]
) -> np.ndarray:
    """Repeat the pixels of `images` until they end in `shape`, so that `shrunk` gives them back."""
    for axis in axes:
        images = images.take(np.arange(shape[axis]) // factor, axis, mode="clip")
    return images
