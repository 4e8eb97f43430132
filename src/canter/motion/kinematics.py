"""The humanoid's forward kinematics, and conversion from joint rotations to hinge angles."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion import body

_JOINTS, _CENTRES, _HALVES, _RADII = (
    np.array([getattr(link, name) for link in body.LINKS], np.float32)
    for name in ("joint", "centre", "half", "radius")
)
_PARENTS = np.array(body.PARENTS)
_TURNS = np.array([-2, 0, 2])[:, None, None] * np.pi
_JUMP_COST = 0.3
"""The cost of a one-radian change between frames, where a radian beyond a joint limit costs 1."""


class Placement(NamedTuple):
    """Where the links are in a batch of poses. Each array is `[pose, link, ...]`."""

    centres: np.ndarray
    """Each link's centre, relative to the point on the ground below the pelvis."""
    clearances: np.ndarray
    """The height of each link's lowest point."""


def _levels() -> list[np.ndarray]:
    """The indices of the links at each depth below the pelvis."""
    levels = [np.flatnonzero(_PARENTS == 0)]
    while len(children := np.flatnonzero(np.isin(_PARENTS, levels[-1]))):
        levels.append(children)
    return levels


_LEVELS = _levels()


def root_rotations(poses: np.ndarray) -> Rotation:
    """The pelvis's orientation in each of `poses`."""
    return Rotation.from_quat(poses[:, body.ROTATION], scalar_first=True)


def poses_of(positions: np.ndarray, rotations: Rotation, angles: np.ndarray) -> np.ndarray:
    """Assemble `[pose, 35]` from the pelvis's positions and rotations and the joint angles."""
    return np.concatenate([positions, rotations.as_quat(scalar_first=True), angles], axis=1)


def about_z(angles: np.ndarray | float) -> Rotation:
    """Rotations about the vertical axis by `angles`, in radians."""
    return Rotation.from_rotvec(np.multiply.outer(angles, [0, 0, 1]))


def local_rotations(poses: np.ndarray) -> np.ndarray:
    """Each link's rotation matrix in its parent's frame, as `[row, column, link, pose]`.

    Poses come last, so that NumPy's inner loops run over poses and not over three numbers.
    """
    angles = np.zeros((3, len(body.LINKS), len(poses)), np.float32)
    angles[body.HINGE_AXES, body.HINGE_LINKS] = poses[:, body.ANGLES].T
    (cos_f, cos_a, cos_t), (sin_f, sin_a, sin_t) = np.cos(angles), np.sin(angles)
    x = np.array([cos_f, np.zeros_like(cos_f), sin_f])
    y = np.array([-sin_f * sin_a, cos_a, cos_f * sin_a])
    z = np.array([-sin_f * cos_a, -sin_a, cos_f * cos_a])
    matrices = np.stack([cos_t * x + sin_t * y, cos_t * y - sin_t * x, z], axis=1)
    matrices[:, :, 0] = root_rotations(poses).as_matrix().transpose(1, 2, 0)
    return matrices


def place(poses: np.ndarray) -> Placement:
    """Forward kinematics: where each link is in `poses[pose, 35]`."""
    matrices = local_rotations(poses)
    joints = np.zeros(matrices.shape[1:], np.float32)
    joints[2, 0] = poses[:, 2]
    for links in _LEVELS:
        above = matrices[:, :, _PARENTS[links]]
        joints[:, links] = joints[:, _PARENTS[links]] + _applied(above, _JOINTS[links])
        matrices[:, :, links] = (above[:, :, None] * matrices[:, :, links]).sum(1)
    centres = joints + _applied(matrices, _CENTRES)
    reach = _applied(np.abs(matrices[2:]), _HALVES)[0] + _RADII[:, None]
    return Placement(centres.T, (centres[2] - reach).T)


def angles_of(rotations: Mapping[str, Rotation | np.ndarray]) -> np.ndarray:
    """The hinge angles `[frame, 28]` of a motion, clipped to the joint limits.

    By link name, `rotations` holds a `Rotation` for a ball joint, and angles for a single hinge.
    """
    columns = []
    for link in (link for link in body.LINKS if link.limits):
        own = rotations[link.name]
        limits = np.transpose(link.limits)
        angles = _three_hinges(own, limits) if isinstance(own, Rotation) else own[:, None]
        columns.append(angles.clip(*limits))
    return np.concatenate(columns, axis=1)


def _applied(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices * vectors.T[:, :, None]).sum(1)


def _three_hinges(rotation: Rotation, limits: np.ndarray) -> np.ndarray:
    """Split a ball joint's rotations into flexion, abduction and twist, as `[frame, 3]`.

    Each rotation has two sets of Euler angles. Dynamic programming picks the sequence that best
    keeps the joint limits and avoids jumps.
    """
    first = rotation.as_euler("YXZ", suppress_warnings=True) * [-1, 1, 1]
    both = np.stack([first, first * [1, -1, 1] + np.pi], axis=1)
    turned = both[:, None] + _TURNS
    nearest = np.abs(turned - limits.mean(0)).argmin(1)[:, None]
    both = np.take_along_axis(turned, nearest, 1)[:, 0]
    costs = np.abs(both - both.clip(*limits)).sum(-1)
    jumps = _JUMP_COST * np.abs(both[1:, :, None] - both[:-1, None]).sum(-1)
    for frame, jump in enumerate(jumps):
        costs[frame + 1] += (costs[frame] + jump).min(1)
    picks = [costs[-1].argmin()]
    for cost, jump in zip(costs[-2::-1], jumps[::-1], strict=True):
        picks.append((cost + jump[picks[-1]]).argmin())
    return both[np.arange(len(both)), picks[::-1]]
