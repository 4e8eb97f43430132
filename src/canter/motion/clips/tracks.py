"""The paths of a skeleton's main joints, and the vector arithmetic that is done on them."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from canter.motion.clips.clip import resampled

_SMOOTHING_SECONDS = 0.017
"""The standard deviation of a Gaussian filter that halves the power at 8 Hz."""

Points = dict[str, np.ndarray]
"""For each role, such as `left_shin`, its joint's positions `[frame, 3]`."""


class Tracks(NamedTuple):
    """The motion of the joints that have roles, in the world."""

    points: Points
    rotations: dict[str, Rotation]
    """By the name of the humanoid's link, the orientation of the bone that stands for it."""


def smoothed(track: np.ndarray, times: np.ndarray) -> np.ndarray:
    """`track[frame, size]`, given at even `times`, without its jitter and at the clips' rate."""
    width = _SMOOTHING_SECONDS / (times[1] - times[0])
    # Extrapolate past both ends, so that smoothing does not slow the motion there.
    margin = math.ceil(4 * width)
    padded = np.pad(track, [(margin, margin), (0, 0)], "reflect", reflect_type="odd")
    return resampled(ndimage.gaussian_filter1d(padded, width, axis=0)[margin:-margin], times)


def smoothed_rotations(quaternions: np.ndarray, times: np.ndarray) -> Rotation:
    """As `smoothed`, for `quaternions[frame, 4]` of either sign."""
    flips = np.cumsum(np.vecdot(quaternions[1:], quaternions[:-1]) < 0)
    return Rotation.from_quat(smoothed(quaternions * (-1) ** np.append(0, flips)[:, None], times))


def fade(values: np.ndarray, full: float, none: float) -> np.ndarray:
    """1 where `values` have not passed `full`, 0 where they have passed `none`, and smooth."""
    shares = np.clip((values - none) / (full - none), 0, 1)
    return shares * shares * (3 - 2 * shares)


def unit(vectors: np.ndarray) -> np.ndarray:
    """`vectors[..., 3]` with a length of 1. A zero stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def between(points: Points, part: str) -> np.ndarray:
    """The midpoint of the left and the right `part`."""
    return (points[f"left_{part}"] + points[f"right_{part}"]) / 2


def across(points: Points, part: str) -> np.ndarray:
    """The vector from the right `part` to the left one."""
    return points[f"left_{part}"] - points[f"right_{part}"]


def length(points: Points, start: str, end: str) -> float:
    """The usual distance between the joints of two roles."""
    return float(np.median(np.linalg.norm(points[end] - points[start], axis=1)))


def limb_length(points: Points, *parts: str) -> float:
    """The length along the joints of `parts`, as a mean of the two sides."""
    bones = [parts[first : first + 2] for first in range(len(parts) - 1)]
    sides = ("left", "right")
    return sum(length(points, f"{x}_{a}", f"{x}_{b}") for x in sides for a, b in bones) / 2
