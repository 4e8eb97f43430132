"""The humanoid's forward kinematics."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion import body

_JOINTS, _CENTRES, _HALVES, _RADII = (
    np.array([getattr(link, name) for link in body.LINKS], np.float32)
    for name in ("joint", "centre", "half", "radius")
)
_PARENTS = np.array(body.PARENTS)


class Placement(NamedTuple):
    """Where the links are in a batch of poses. Each array is `[pose, link, ...]`."""

    centres: np.ndarray
    """Each link's centre, relative to the point on the ground below the pelvis."""
    clearances: np.ndarray
    """The height of each link's lowest point."""


class LinkFrames(NamedTuple):
    """The links' own coordinate frames in the world, for a batch of poses."""

    joints: np.ndarray
    """`[pose, link, 3]`: the position of the joint that attaches each link."""
    rotations: np.ndarray
    """`[pose, link, 3, 3]`."""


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


def local_matrices(poses: np.ndarray) -> np.ndarray:
    """Each link's rotation matrix in its parent's frame, as `[pose, link, 3, 3]`."""
    return np.ascontiguousarray(local_rotations(poses).transpose(3, 2, 0, 1), float)


def chained(pelvis: np.ndarray, local: np.ndarray) -> LinkFrames:
    """Forward kinematics from `pelvis[pose, 3]` and rotations such as `local_matrices` gives."""
    joints, rotations = np.repeat(pelvis[:, None], len(body.LINKS), axis=1), local.copy()
    for links in _LEVELS:
        above = rotations[:, _PARENTS[links]]
        joints[:, links] = joints[:, _PARENTS[links]] + np.vecdot(above, _JOINTS[links, None])
        rotations[:, links] = above @ local[:, links]
    return LinkFrames(joints, rotations)


def link_frames(poses: np.ndarray) -> LinkFrames:
    """Forward kinematics: each link's joint and orientation in `poses[pose, 35]`."""
    return chained(poses[:, body.POSITION], local_matrices(poses))


def _applied(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices * vectors.T[:, :, None]).sum(1)
