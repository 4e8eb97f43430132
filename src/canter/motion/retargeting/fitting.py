"""Inverse kinematics over time: the reachable poses that are nearest to a motion's targets.

All frames are solved together by Gauss-Newton steps. A frame is coupled only to its neighbours, so
each step solves a banded system, in time that is linear in the clip's length.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.linalg import solveh_banded
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.kinematics import chained, poses_of, root_rotations
from canter.motion.retargeting.hinges import angles_of
from canter.motion.retargeting.residuals import FREEDOMS, TRACKED, Linearisation

LARGEST_CHANGE = 0.95
"""No joint angle changes by more radians than this from one frame to the next."""
_FAST, _FAST_STIFFNESS = 0.7, 10
"""A change of over `_FAST` radians is resisted, so that it is spread over the nearby frames."""
_MOST_STEPS, _LARGEST_STEP, _SETTLED = 30, 0.3, 2e-3
_FIRST_DAMPING, _LEAST_DAMPING = 0.1, 0.003
_WINDOW, _MARGIN = 900, 60
"""A long clip is solved in windows of frames, with margins that overlap, to bound the memory."""
_FOLLOWING = np.array([10.0, 25, 25, 3, 3])[:, None]
"""The weight of a metre for each of the `TRACKED` joints, where a radian's is about 1."""
_USUAL_MISS = 0.1
_CHANGE_STIFFNESS, _LOCK_STIFFNESS = 0.005, 0.3


class Targets(NamedTuple):
    """What fitted poses should do. Each array has a row for each frame."""

    rotations: np.ndarray
    """`[frame, link, 3, 3]`, in the world."""
    positions: np.ndarray
    """`[frame, 5, 3]`: where the `TRACKED` joints should be."""
    weights: np.ndarray
    """`[frame, 5, 3]`: the weight of each coordinate in `positions`."""
    changes: np.ndarray
    """`[frame, freedom]`: how each freedom should change on the way to the next frame."""
    stiffnesses: np.ndarray
    """`[frame, freedom]`: the squared weights of `changes`."""
    slides: np.ndarray | None = None
    """`[frame, 20]`: how the x and y of each of `TOUCH_POINTS` should change.

    If it is given, links are also kept out of the ground and out of each other.
    """
    grips: np.ndarray | None = None
    """`[frame, 20]`: the weights of `slides`."""
    springs: np.ndarray | None = None
    """`[frame, freedom]`: how stiffly each freedom is drawn back to where it started."""

    def rows(self, frames: np.ndarray | slice) -> "Targets":
        """The targets of only these frames."""
        return Targets._make(x if x is None else x[frames] for x in self)


def nearest_poses(
    pelvis: np.ndarray, local: np.ndarray, ends: np.ndarray | None = None, *, loops: bool = False
) -> np.ndarray:
    """The poses `[frame, 35]` nearest to a motion that may break the joints' limits.

    `pelvis[frame, 3]` is the pelvis's path, and `local[frame, link, 3, 3]` is each link's rotation
    in its parent's frame. `ends[frame, 4, 3]` is where the ankles and hands should be, which by
    default is where those rotations put them.
    """
    joints, rotations = chained(pelvis, local)
    positions, weights = joints[:, TRACKED], _FOLLOWING.copy()
    if ends is not None:
        # The further the two bodies' proportions differ, the more the hands' places must count.
        misses = np.linalg.norm(ends - positions[:, 1:], axis=-1)[:, len(body.FEET) :]
        weights[-len(body.HANDS) :] *= min(1 + (misses.mean() / _USUAL_MISS) ** 2, 3)
        positions[:, 1:] = ends
    angles = angles_of(local, loops=loops)
    # Near gimbal lock, flexion and twist can race against each other while the limb barely turns.
    locks = np.zeros((len(local), len(body.LINKS)))
    locks[:, body.HINGE_LINKS[body.HINGE_AXES == 1]] = np.sin(angles[:, body.HINGE_AXES == 1]) ** 12
    stiffnesses = np.zeros((len(local), FREEDOMS))
    stiffnesses[:, 6:] = _LOCK_STIFFNESS * locks[:, body.HINGE_LINKS] * (body.HINGE_AXES != 1)
    stiffnesses[:, 6:] += _CHANGE_STIFFNESS
    weights = np.broadcast_to(weights, positions.shape)
    targets = Targets(rotations, positions, weights, np.zeros_like(stiffnesses), stiffnesses)
    return fitted(poses_of(pelvis, Rotation.from_matrix(local[:, 0]), angles), targets, loops=loops)


def fitted(start: np.ndarray, targets: Targets, *, loops: bool) -> np.ndarray:
    """The poses `[frame, 35]` near `start` that best meet `targets`, within the joints' limits.

    If `loops`, the last pose repeats the first, as far along the ground as it does in `start`.
    """
    if not loops:
        return _slowed(_in_windows(start, targets))
    laps, frames = np.divmod(np.arange(-_MARGIN, len(start) + _MARGIN), len(start) - 1)
    travel = (start[-1] - start[0])[body.POSITION] * [1, 1, 0]
    longer, targets = start[frames], targets.rows(frames)
    longer[:, body.POSITION] += laps[:, None] * travel
    targets = targets._replace(positions=targets.positions + laps[:, None, None] * travel)
    poses = _slowed(_in_windows(longer, targets))[_MARGIN:-_MARGIN]
    gap = poses[0] - poses[-1]
    gap[body.POSITION] += travel
    gap[body.ROTATION] = 0
    poses += np.linspace(0, 1, len(poses))[:, None] * gap
    poses[-1, body.ROTATION] = poses[0, body.ROTATION]
    poses[:, body.ANGLES] = poses[:, body.ANGLES].clip(body.LOWEST, body.HIGHEST)
    return poses


def _in_windows(start: np.ndarray, targets: Targets) -> np.ndarray:
    """Solve overlapping windows of frames, and fade from each into the next."""
    states = np.zeros((len(start), FREEDOMS))
    for first in range(0, max(len(start) - 2 * _MARGIN, 1), _WINDOW):
        frames = slice(first, first + _WINDOW + 2 * _MARGIN)
        solved = _solved(start[frames], targets.rows(frames))
        shares = (np.arange(len(solved)) / _MARGIN - 0.5).clip(0, 1)[:, None] if first else 1
        states[frames] += shares * (solved - states[frames])
    return _poses(states, root_rotations(start))


def _poses(states: np.ndarray, rotations: Rotation) -> np.ndarray:
    """The poses for `states[frame, freedom]`, whose pelvis is turned away from `rotations`."""
    angles = states[:, 6:].clip(body.LOWEST, body.HIGHEST)
    return poses_of(states[:, :3], Rotation.from_rotvec(states[:, 3:6]) * rotations, angles)


def _solved(start: np.ndarray, targets: Targets) -> np.ndarray:
    rotations = root_rotations(start)
    states = np.column_stack([start[:, :3], np.zeros((len(start), 3)), start[:, body.ANGLES]])
    lowest, highest = np.append([-np.inf] * 6, body.LOWEST), np.append([np.inf] * 6, body.HIGHEST)
    first, springs = states, 0 if targets.springs is None else targets.springs
    damping, last = np.full(states.shape, _FIRST_DAMPING), np.zeros(states.shape)
    for _ in range(_MOST_STEPS):
        blocks, couplings, gradient = _normal_equations(states, rotations, targets)
        gradient += springs * (states - first)
        is_stuck = np.where(gradient > 0, states <= lowest, states >= highest)
        np.einsum("fii->fi", blocks)[:] += springs + damping + 1e8 * is_stuck
        step = _block_solution(blocks, couplings, -gradient)
        sizes = np.abs(step).max(1, keepdims=True)
        states = (states + step / np.maximum(sizes / _LARGEST_STEP, 1)).clip(lowest, highest)
        if sizes.max() < _SETTLED:
            break
        # Steps swing to and fro at a straight limb or a contact. Only those are damped further.
        swings = (-step * last).clip(0) / (np.square(last) + _SETTLED**2)
        damping = np.maximum(damping / 2 + 4 * swings.clip(max=1) * (damping + 0.3), _LEAST_DAMPING)
        last = step
    return states


def _normal_equations(
    states: np.ndarray, rotations: Rotation, targets: Targets
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cost's Hessian, as blocks for each frame and each pair of frames, and its gradient."""
    model = Linearisation(_poses(states, rotations))
    is_physical = targets.slides is not None
    places = model.places(targets.positions, targets.weights, leans=is_physical)
    errors = [model.turns(targets.rotations), places]
    if is_physical:
        errors += [model.depths(), model.overlaps()]
    values, slopes = (np.concatenate(x, axis=1) for x in zip(*errors, strict=True))
    blocks, gradient = slopes.mT @ slopes, (values[:, None] @ slopes)[:, 0]

    changes = np.diff(states, axis=0)
    excess = changes - changes.clip(-_FAST, _FAST)
    excess[:, :6] = 0
    pulls = targets.stiffnesses[:-1] * (changes - targets.changes[:-1]) + _FAST_STIFFNESS * excess
    stiffnesses = targets.stiffnesses[:-1] + _FAST_STIFFNESS * (excess != 0)
    couplings = -stiffnesses[..., None] * np.eye(FREEDOMS)
    for frames, sign in ((slice(1, None), 1), (slice(-1), -1)):
        blocks[frames] -= couplings
        gradient[frames] += sign * pulls

    if targets.slides is not None and targets.grips is not None:
        touches, slopes = model.touches()
        grips = targets.grips[:-1]
        values = grips * (np.diff(touches, axis=0) - targets.slides[:-1])
        after, before = grips[..., None] * slopes[1:], -grips[..., None] * slopes[:-1]
        couplings += before.mT @ after
        for frames, own in ((slice(1, None), after), (slice(-1), before)):
            blocks[frames] += own.mT @ own
            gradient[frames] += (values[:, None] @ own)[:, 0]
    return blocks, couplings, gradient


def _block_solution(blocks: np.ndarray, couplings: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Solve a symmetric system with `blocks` on its diagonal and `couplings` to their right."""
    count, size = wanted.shape
    bands = np.zeros((count, size, 2 * size))
    for row in range(size):
        bands[:, row, : size - row] = blocks[:, row, row:]
        bands[:-1, row, size - row : 2 * size - row] = couplings[:, row]
    lower = bands.reshape(count * size, -1).T
    return solveh_banded(lower, wanted.ravel(), overwrite_ab=True, lower=True).reshape(count, size)


def _slowed(poses: np.ndarray) -> np.ndarray:
    """`poses`, with any change of over `LARGEST_CHANGE` spread both forwards and backwards."""
    angles = poses[:, body.ANGLES]
    if np.abs(np.diff(angles, axis=0)).max() > LARGEST_CHANGE:
        both = np.stack([angles, angles[::-1]], axis=1)
        for last, this in itertools.pairwise(both):
            this[:] = this.clip(last - LARGEST_CHANGE, last + LARGEST_CHANGE)
        angles[:] = (both[:, 0] + both[::-1, 1]) / 2
    return poses
