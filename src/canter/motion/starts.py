"""Start velocities from which a character can go on as its clip does.

A clip was made with another body, by hand or from a video, so it does not quite obey physics. In a
backflip, the angular momentum may triple in mid-air. A dancer may stand still with the centre of
mass far ahead of the foot. A policy learns to prepare for such a passage. But an episode that began
within it, at the clip's own velocities, would be lost whatever the policy did.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from canter.core.errors import import_extra
from canter.motion import body
from canter.motion.clips.clip import RATE
from canter.motion.kinematics import root_rotations
from canter.motion.model import simulation_xml
from canter.motion.references import ReferenceFrames

_GRAVITY = 9.81
_DOWN = np.array([0, 0, -_GRAVITY])
_AIRBORNE = 0.02
"""The character is in flight if its lowest point is above this many metres."""
_SHORTEST_FLIGHT = 5
"""In frames. A shorter flight lands well enough as it is, and its velocities are uncertain."""
_MOST_OVERSHOOT = 0.1
"""A span is no flight if a jump as long would peak this many metres higher than the clip.

Such a clip hovers, because a capture's floor is uneven, or a step or a chair is missing.
"""
_PUSH_OFF = (0.8, 0.6, 0.4, 0.2)
"""The shares of a flight's first correction that the frames before it get, counting backwards.

So late in a jump, the legs are nearly straight and cannot make up all that the clip lacks.
"""
_SUPPORTING, _SUPPORT_RADIUS = 0.05, 0.07
"""In metres: a link that is this low can bear weight, up to this far from its centre."""
_TOPPLING_RATE = (_GRAVITY / 0.9) ** 0.5
"""A standing body's distance from balance grows by a factor of e this many times a second."""
_DIRECTIONS = np.exp(2j * np.pi * np.arange(16) / 16)[:, None].view(float)
"""`[direction, 2]`: unit vectors all round the horizon."""


class _WholeBody(NamedTuple):
    """The body's motion as a whole, in the world. Each array is `[frame, ...]`."""

    centre: np.ndarray
    """The centre of mass."""
    velocity: np.ndarray
    momentum: np.ndarray
    """The angular momentum about the centre of mass."""
    inertia: np.ndarray
    """`[frame, 3, 3]`, about the centre of mass."""


def start_velocities(frames: ReferenceFrames) -> np.ndarray:
    """A copy of `frames.velocities`, with the pelvis's corrected where the clip's would fail."""
    whole, velocities = _whole_body(frames), frames.velocities.copy()
    velocities[:, :2] += _for_balance(frames, whole)
    # A flight that a clip's end cuts off has no landing to aim for.
    is_high, goes_on = frames.clearances.min(1) > _AIRBORNE, frames.hops == 1
    for (flight,) in ndimage.find_objects(ndimage.label(is_high & goes_on)[0]):
        landed = slice(flight.start, flight.stop + 1)
        changes = _for_flight(frames.poses[landed], _WholeBody(*(x[landed] for x in whole)))
        if changes is None:
            continue
        velocities[flight, :6] = frames.velocities[flight, :6] + changes
        for row, share in zip(range(flight.start - 1, -1, -1), _PUSH_OFF, strict=False):
            if is_high[row] or not goes_on[row]:
                break
            velocities[row, :6] = frames.velocities[row, :6] + share * changes[0]
    return velocities


def _for_balance(frames: ReferenceFrames, whole: _WholeBody) -> np.ndarray:
    """What to add to the pelvis's horizontal velocity so that it need not topple, `[frame, 2]`.

    The clip's accelerations say where it presses on the ground: its zero-moment point. Where that
    is outside its feet, the real body tips over, like an inverted pendulum. The right velocity at
    the start cancels all such errors to come, each discounted by how late it is.
    """
    rows = np.arange(len(frames.hops))
    following = rows + frames.hops
    force = RATE * (whole.velocity[following] - whole.velocity) - _DOWN
    torque = RATE * (whole.momentum[following] - whole.momentum) / body.MASSES.sum()
    needed = torque[:, [1, 0]] * [-1, 1] - whole.centre[:, 2:] * force[:, :2]

    links = frames.centres[..., :2] + (frames.poses[:, :2] - whole.centre[:, :2])[:, None]
    supports = frames.clearances < _SUPPORTING
    reach = np.where(supports[..., None], links @ _DIRECTIONS.T, -1).max(1) + _SUPPORT_RADIUS
    excess = (needed @ _DIRECTIONS.T - force[:, 2:] * reach) / _GRAVITY
    excess[~supports.any(1) | (frames.hops == 0)] = 0

    # A real foot stays behind by as far as the clip's has slid since the start.
    slides, (total, slid) = _slides(frames) @ _DIRECTIONS.T, np.zeros((2, *excess.shape))
    discount = np.exp(-_TOPPLING_RATE / RATE)
    for ahead in range(RATE):
        total += (1 - discount) * discount**ahead * (excess[rows] + slid)
        slid, rows = slid + slides[rows], following[rows]
    # At the very edge of the feet the policy would have no say, so aim further in.
    beyond = total.max(1, keepdims=True).clip(0)
    shift = beyond + np.minimum(beyond, _SUPPORT_RADIUS)
    return -_TOPPLING_RATE * shift * _DIRECTIONS[total.argmax(1)]


def _slides(frames: ReferenceFrames) -> np.ndarray:
    """How far the slowest link on the ground moves by the next frame, `[frame, 2]`. 0 for none."""
    rows = np.arange(len(frames.hops))
    following = rows + frames.hops
    travel = (frames.velocities[:, :2] + frames.velocities[following, :2]) / (2 * RATE)
    moves = (frames.centres[following] - frames.centres)[..., :2] + travel[:, None]
    is_down = np.maximum(frames.clearances, frames.clearances[following]) < _AIRBORNE
    slowest = np.where(is_down, np.linalg.norm(moves, axis=-1), np.inf).argmin(1)
    return moves[rows, slowest] * (is_down.any(1) & (frames.hops != 0))[:, None]


def _for_flight(poses: np.ndarray, whole: _WholeBody) -> np.ndarray | None:
    """What to add to the pelvis's velocity and spin, `[frame - 1, 6]`. None if this is no flight.

    The last frame is the landing. From each earlier one, the centre of mass then falls freely to
    where it is in the last, and the body turns as far on the way as it does in the clip.
    """
    centre, velocity, momentum, inertia = (each[:-1] for each in whole)
    seconds = np.arange(len(centre), 0, -1)[:, None] / RATE
    ballistic = (whole.centre[-1] - centre) / seconds - _DOWN * seconds / 2
    elapsed = seconds[0] - seconds
    path = centre[0] + ballistic[0] * elapsed + _DOWN * elapsed**2 / 2
    if len(centre) < _SHORTEST_FLIGHT or path[:, 2].max() > centre[:, 2].max() + _MOST_OVERSHOOT:
        return None
    # The spin is the momentum over the inertia, so frames count by the inverse of their inertia.
    weights = np.linalg.inv(inertia)
    remaining = (np.cumsum(x[::-1], 0)[::-1] for x in (weights, weights @ momentum[..., None]))
    spin = (weights @ (np.linalg.solve(*remaining) - momentum[..., None]))[..., 0]
    moves = ballistic - velocity - np.cross(spin, centre - poses[:-1, body.POSITION])
    return np.column_stack([moves, root_rotations(poses[:-1]).apply(spin, inverse=True)])


def _whole_body(frames: ReferenceFrames) -> _WholeBody:
    mujoco, model = import_extra("mujoco", "mujoco"), _model()
    data, per_speed, rows = mujoco.MjData(model), np.zeros((3, model.nv)), []
    for pose, velocity in zip(frames.poses, frames.velocities, strict=True):
        data.qpos[:], data.qvel[:] = pose, velocity
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_comVel):
            stage(model, data)
        mujoco.mj_subtreeVel(model, data)
        mujoco.mj_angmomMat(model, data, per_speed, 1)
        # The pelvis's spin is given in its own frame.
        inertia = per_speed[:, 3:6] @ data.xmat[1].reshape(3, 3).T
        whole = data.subtree_com[1], data.subtree_linvel[1], data.subtree_angmom[1], inertia
        rows.append([each.copy() for each in whole])
    return _WholeBody(*map(np.array, zip(*rows, strict=True)))


@functools.cache
def _model() -> Any:
    return import_extra("mujoco", "mujoco").MjModel.from_xml_string(simulation_xml())
