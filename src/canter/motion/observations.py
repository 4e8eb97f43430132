"""The humanoid's observation: its own state, its difference from the clip, and the next frames."""

from typing import NamedTuple

import numpy as np

from canter.motion import body
from canter.motion.kinematics import Placement, place
from canter.motion.references import ReferenceFrames, in_heading_frame
from canter.motion.rewards import PoseDifferences
from canter.motion.starts import start_velocities

_OBSERVED_LINKS = [body.NAMES.index("head"), *body.HANDS, *body.FEET]
_MAX_GOAL_DISTANCE = 3.0


class StartStates(NamedTuple):
    """For each frame of a `ClipLibrary`: the state in which an episode from there begins.

    They are computed in advance, because some lane starts an episode at nearly every step.
    """

    poses: np.ndarray
    velocities: np.ndarray
    observations: np.ndarray

    @classmethod
    def of(cls, frames: ReferenceFrames) -> "StartStates":
        poses = frames.poses.copy()
        poses[:, 2] -= np.minimum(frames.clearances.min(1), 0)
        velocities = start_velocities(frames)
        return cls(poses, velocities, observe(poses, velocities, frames)[0])


def observe(
    poses: np.ndarray, velocities: np.ndarray, reference: ReferenceFrames
) -> tuple[np.ndarray, Placement, PoseDifferences]:
    """Return the observations, and the link positions and differences that they are made from.

    Vectors are expressed relative to the reference's heading, not the character's, so the policy
    can tell when the character has turned away from the reference.
    """
    placement = place(poses)
    differences = PoseDifferences.of(poses, velocities, placement, reference)
    has_goal = ~np.isnan(differences.shortfall)
    to_goal = np.zeros((len(poses), 3))
    np.subtract(reference.goals, poses[:, :2], out=to_goal[:, :2], where=has_goal[:, None])
    to_goal /= np.maximum(np.hypot(to_goal[:, :1], to_goal[:, 1:2]), _MAX_GOAL_DISTANCE)
    vectors = [each[:, None] for each in (differences.turn, velocities[:, :3], to_goal)]
    seen = in_heading_frame(
        np.concatenate([*vectors, placement.centres[:, _OBSERVED_LINKS]], 1), reference.headings
    )
    columns = [
        np.column_stack([poses[:, 2], differences.height, has_goal]),
        seen.reshape(len(poses), -1),
        placement.clearances[:, body.FEET],
        velocities[:, 3:],
        differences.angles,
        reference.outlook,
    ]
    return np.concatenate(columns, axis=1, dtype=np.float32), placement, differences
