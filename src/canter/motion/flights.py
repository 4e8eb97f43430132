"""Start velocities with which a character in mid-air can land as its clip does.

In flight, no muscle can change the path of the centre of mass, or the angular momentum. A clip
does not keep either, because it was made with another body, or by hand: in a backflip, the angular
momentum may triple on the way up. An episode that started with the clip's own velocities would then
be lost whatever the policy did.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from canter.core.errors import import_extra
from canter.motion import body
from canter.motion.clips.clip import RATE
from canter.motion.kinematics import root_rotations
from canter.motion.model import simulation_xml
from canter.motion.references import ReferenceFrames

_GRAVITY = np.array([0, 0, -9.81])
_AIRBORNE = 0.02
"""The character is in flight if its lowest point is above this many metres."""
_SHORTEST_FLIGHT = 5
"""In frames. A shorter flight lands well enough as it is, and its velocities are uncertain."""
_PUSH_OFF = (0.8, 0.6, 0.4, 0.2)
"""The shares of a flight's first correction that the frames before it get, counting backwards.

So late in a jump, the legs are nearly straight and cannot make up all that the clip lacks.
"""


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
    """A copy of `frames.velocities` in which the pelvis's are corrected for every flight."""
    velocities = frames.velocities.copy()
    # A flight that a clip's end cuts off has no landing to aim for.
    is_high, goes_on = frames.clearances.min(1) > _AIRBORNE, frames.hops == 1
    is_aloft, is_grounded = is_high & goes_on, ~is_high & goes_on
    for (flight,) in ndimage.find_objects(ndimage.label(is_aloft)[0]):
        if flight.stop - flight.start >= _SHORTEST_FLIGHT:
            landed = slice(flight.start, flight.stop + 1)
            corrections = _corrections(frames.poses[landed], frames.velocities[landed])
            velocities[flight, :6] += corrections
            for before, share in enumerate(_PUSH_OFF, 1):
                if before > flight.start or not is_grounded[flight.start - before]:
                    break
                velocities[flight.start - before, :6] += share * corrections[0]
    return velocities


def _corrections(poses: np.ndarray, velocities: np.ndarray) -> np.ndarray:
    """What to add to the pelvis's velocity and spin in one flight, as `[frame - 1, 6]`.

    The last frame is the landing. From each earlier one, the centre of mass then falls freely to
    where it is in the last, and the body turns as far on the way as it does in the clip.
    """
    whole = _whole_body(poses, velocities)
    centre, velocity, momentum, inertia = (each[:-1] for each in whole)
    seconds = np.arange(len(centre), 0, -1)[:, None] / RATE
    ballistic = (whole.centre[-1] - centre) / seconds - _GRAVITY * seconds / 2
    # The spin is the momentum over the inertia, so frames count by the inverse of their inertia.
    weights = np.linalg.inv(inertia)
    remaining = (np.cumsum(x[::-1], 0)[::-1] for x in (weights, weights @ momentum[..., None]))
    spin = (weights @ (np.linalg.solve(*remaining) - momentum[..., None]))[..., 0]
    moves = ballistic - velocity - np.cross(spin, centre - poses[:-1, body.POSITION])
    return np.column_stack([moves, root_rotations(poses[:-1]).apply(spin, inverse=True)])


def _whole_body(poses: np.ndarray, velocities: np.ndarray) -> _WholeBody:
    mujoco = import_extra("mujoco", "mujoco")
    model = mujoco.MjModel.from_xml_string(simulation_xml())
    data, rows = mujoco.MjData(model), []
    per_speed = np.zeros((3, model.nv))
    for pose, velocity in zip(poses, velocities, strict=True):
        data.qpos[:], data.qvel[:] = pose, velocity
        mujoco.mj_forward(model, data)
        mujoco.mj_subtreeVel(model, data)
        mujoco.mj_angmomMat(model, data, per_speed, 1)
        # The pelvis's spin is given in its own frame.
        inertia = per_speed[:, 3:6] @ data.xmat[1].reshape(3, 3).T
        whole = data.subtree_com[1], data.subtree_linvel[1], data.subtree_angmom[1], inertia
        rows.append([each.copy() for each in whole])
    return _WholeBody(*map(np.array, zip(*rows, strict=True)))
