"""Splits the rotations of ball joints into hinge angles that keep their limits and do not jump."""

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion import body

JUMP = 1
"""A change of more radians than this between two frames is a jump."""
_BALLS = [index for index, link in enumerate(body.LINKS) if len(link.limits) == 3]
_LIMITS = np.array([body.LINKS[index].limits for index in _BALLS]).transpose(1, 2, 0)[..., None]
"""`[hinge, lowest or highest, ball joint, 1]`."""
_FLEXIONS = np.linspace(_LIMITS[0, 0, :, 0], _LIMITS[0, 1, :, 0], 33, axis=1)
"""`[ball joint, candidate]`: the flexions that are tried in each frame."""
_TWIST_COST, _CHANGE_COST, _SIZE_COST = 0.4, 0.3, 0.002
"""The costs of a squared radian of wrong twist, of change between frames, and of any angle.

A squared radian of error in a bone's direction costs 1.
"""


def angles_of(local: np.ndarray, *, loops: bool = False) -> np.ndarray:
    """Rough hinge angles `[frame, 28]` for the rotations `local[frame, link, 3, 3]`.

    Each rotation is in its parent link's frame. A rotation has two sets of Euler angles, and
    endlessly many in gimbal lock, and none of them need be within the limits. So each frame gets
    a range of candidates, and dynamic programming picks the sequence with the least error and
    change. If `loops`, that sequence ends as it starts. `fitting.fitted` refines the result.
    """
    candidates, costs = _candidates(local[:, _BALLS])
    joints = np.arange(len(_BALLS))
    if loops:
        # The best choice at the seam is the one made with a whole cycle on either side.
        twice = (np.concatenate([x[:-1], x]) for x in (candidates, costs))
        seam = _cheapest(*twice)[len(costs) - 1]
        costs[[0, -1]] += 1e6 * (np.arange(costs.shape[2]) != seam[:, None])
    picks = _cheapest(candidates, costs)
    chosen, angles = candidates[np.arange(len(local))[:, None], joints, picks], _flexions(local)
    angles[:, np.isin(body.HINGE_LINKS, _BALLS)] = chosen.reshape(len(local), -1)
    return angles


def exact_angles(local: np.ndarray, guide: np.ndarray) -> np.ndarray:
    """The Euler angles `[frame, 28]` of `local` that are nearest to `guide`, clipped to the limits.

    A joint whose angles would jump keeps those of `guide` instead.
    """
    angles = _flexions(local)
    for link, limits in zip(_BALLS, _LIMITS.transpose(2, 1, 0, 3)[..., 0], strict=True):
        own = link == body.HINGE_LINKS
        first = Rotation.from_matrix(local[:, link]).as_euler("YXZ", suppress_warnings=True)
        both = [_within(x, *limits) for x in (first * [-1, 1, 1], first * [-1, -1, 1] + np.pi)]
        nearest = np.square(both - guide[:, own]).sum(-1).argmin(0)
        exact = np.choose(nearest[:, None], both)
        angles[:, own] = exact if np.abs(np.diff(exact, axis=0)).max() <= JUMP else guide[:, own]
    return angles


def _flexions(local: np.ndarray) -> np.ndarray:
    """Angles `[frame, 28]` that are right for the elbows and the knees."""
    rotations = local[:, body.HINGE_LINKS]
    flexions = np.arctan2(rotations[..., 2, 0], rotations[..., 0, 0])
    return _within(flexions, body.LOWEST, body.HIGHEST)


def _candidates(rotations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of `_FLEXIONS`, the best angles `[frame, joint, candidate, 3]` and their costs."""
    cos, sin = np.cos(_FLEXIONS)[..., None], np.sin(_FLEXIONS)[..., None]
    rows = [rotations[:, :, None, row] for row in range(3)]
    x, y, z = cos * rows[0] + sin * rows[2], rows[1], cos * rows[2] - sin * rows[0]
    abduction = _within(np.arctan2(-y[..., 2], z[..., 2]), *_LIMITS[1])
    cos, sin = np.cos(abduction)[..., None], np.sin(abduction)[..., None]
    y, z = cos * y + sin * z, cos * z - sin * y
    wanted = np.arctan2(y[..., 0] - x[..., 1], x[..., 0] + y[..., 1])
    twist = _within(wanted, *_LIMITS[2])
    costs = 2 * (1 - z[..., 2]) + 2 * _TWIST_COST * (1 - np.cos(wanted - twist))
    angles = np.stack(np.broadcast_arrays(_FLEXIONS, abduction, twist), axis=-1)
    return angles, costs + _SIZE_COST * np.square(angles).sum(-1)


def _cheapest(candidates: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """The index `[frame, joint]` of each candidate on the cheapest path, by Viterbi's method."""
    total, origins = costs[0], np.zeros(costs.shape, np.int8)
    squares = _CHANGE_COST * np.square(candidates).sum(-1)
    for frame in range(1, len(costs)):
        products = candidates[frame] @ candidates[frame - 1].mT
        routes = (total + squares[frame - 1])[:, None] - 2 * _CHANGE_COST * products
        origins[frame] = routes.argmin(-1)
        total = routes.min(-1) + squares[frame] + costs[frame]
    picks, joints = [total.argmin(-1)], np.arange(costs.shape[1])
    for origin in origins[:0:-1]:
        picks.append(origin[joints, picks[-1]])
    return np.array(picks[::-1])


def _within(angles: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """The angles within the limits that are nearest to `angles` on the circle."""
    middle = (lowest + highest) / 2
    return ((angles - middle + np.pi) % (2 * np.pi) - np.pi + middle).clip(lowest, highest)
