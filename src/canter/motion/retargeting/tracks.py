"""The paths of a skeleton's main joints, and the vector arithmetic that is done on them."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from canter.motion.clips.animation import Animation
from canter.motion.clips.clip import resampled
from canter.motion.clips.posing import continuous

ARM, LEG = ("arm", "forearm", "hand"), ("thigh", "shin", "foot")
USUAL_RATIO = 0.92
"""A forearm's or a shin's length, as a share of the bone above it.

Formats disagree on how far away a site is, so a limb that ends in one is given this length.
"""
_SMOOTHING_SECONDS = 0.017
"""The standard deviation of a Gaussian filter that halves the power at 8 Hz."""

Points = dict[str, np.ndarray]
"""For each role, such as `left_shin`, its joint's positions `[frame, 3]`."""


class Tracks(NamedTuple):
    """The motion of the joints that have roles, in the world."""

    points: Points
    rotations: dict[str, Rotation]
    """By the name of the humanoid's link, the orientation of the bone that stands for it."""
    loose: Mapping[str, int] = {}
    """By role, the joint outside a limb that was taken for its hand or foot, in place of a site."""


def role_tracks(motion: Animation, joints: dict[str, int]) -> Tracks:
    """The motion of the `joints` that have roles, in the file's own frames, units and axes."""
    points = {role: motion.positions[:, index] for role, index in joints.items()}
    bones = {role: index for role, index in joints.items() if role.endswith(("head", "foot"))}
    outside = {}
    for side, parts in itertools.product(("left", "right"), (ARM, LEG)):
        upper, hinge, end = (f"{side}_{part}" for part in parts)
        # A roll bone may carry the twist, so the bone that counts is the last before the hinge.
        bones[upper] = motion.joints[joints[hinge]].parent
        if not motion.joints[joints[end]].is_site:
            continue
        reach = USUAL_RATIO * length(points, upper, hinge) * unit(points[end] - points[hinge])
        points[end] = points[hinge] + reach
        if (loose := _loose_end(motion, joints[hinge], reach)) is not None:
            points[end], bones[end] = motion.positions[:, loose], loose
            outside[end] = loose
    left, right = (set(motion.chain(joints[f"{side}_thigh"])) for side in ("left", "right"))
    bones["pelvis"] = max(left & right, default=min(left))
    return Tracks(points, {link: motion.rotations(x) for link, x in bones.items()}, outside)


def _loose_end(motion: Animation, hinge: int, reach: np.ndarray) -> int | None:
    """A joint elsewhere in the skeleton that stays about `reach[frame, 3]` away from `hinge`.

    A rig with inverse kinematics may hang its feet from its root, and end its shins with sites.
    """
    step = math.ceil(len(reach) / 50)
    offsets = motion.positions[::step] - motion.positions[::step, hinge, None]
    is_in_line = np.median(np.vecdot(unit(offsets), unit(reach[::step, None])), axis=0) > 0.995
    shares = np.median(np.linalg.norm(offsets, axis=-1), axis=0) / np.linalg.norm(reach[0])
    options = np.flatnonzero(is_in_line & (shares > 0.6) & (shares < 2))
    return next((int(x) for x in options if not motion.joints[x].is_site), None)


def smoothed(track: np.ndarray, times: np.ndarray) -> np.ndarray:
    """`track[frame, size]`, given at even `times`, without its jitter and at the clips' rate."""
    width = _SMOOTHING_SECONDS / (times[1] - times[0])
    # Extrapolate past both ends, so that smoothing does not slow the motion there.
    margin = math.ceil(4 * width)
    padded = np.pad(track, [(margin, margin), (0, 0)], "reflect", reflect_type="odd")
    return resampled(ndimage.gaussian_filter1d(padded, width, axis=0)[margin:-margin], times)


def smoothed_rotations(rotations: Rotation, times: np.ndarray) -> Rotation:
    """As `smoothed`, for rotations."""
    return Rotation.from_quat(smoothed(continuous(rotations.as_quat()), times))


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


def limb_joints(points: Points) -> np.ndarray:
    """`[frame, 12, 3]`: the joints of the arms and legs, which every rig has in the same places."""
    return np.stack([x for role, x in points.items() if role.endswith((*ARM, *LEG))], axis=1)


def length(points: Points, start: str, end: str) -> float:
    """The usual distance between the joints of two roles."""
    return float(np.median(np.linalg.norm(points[end] - points[start], axis=1)))


def leg_length(points: Points) -> float:
    """The length from the hip by way of the knee to the ankle, as a mean of the two sides."""
    bones = itertools.product(("left", "right"), itertools.pairwise(LEG))
    return sum(length(points, f"{side}_{a}", f"{side}_{b}") for side, (a, b) in bones) / 2
