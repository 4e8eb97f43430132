"""What a humanoid's policy is shown of its own state and of its clip."""

from typing import NamedTuple

import numpy as np

from canter.motion import body
from canter.motion.kinematics import Placement, place
from canter.motion.references import Frames, facing
from canter.motion.rewards import Gaps

_WATCHED = [body.NAMES.index("head"), *body.HANDS, *body.FEET]
_GOAL_SIGHT = 3.0


class Openings(NamedTuple):
    """How an episode begins at each row of a library. Some lane begins one at nearly every step."""

    poses: np.ndarray
    observations: np.ndarray

    @classmethod
    def of(cls, frames: Frames) -> "Openings":
        poses = frames.poses.copy()
        poses[:, 2] -= np.minimum(frames.clearances.min(1), 0)
        return cls(poses, sense(poses, frames.velocities, frames)[0])


def sense(
    poses: np.ndarray, velocities: np.ndarray, wanted: Frames
) -> tuple[np.ndarray, Placement, Gaps]:
    """All is seen along the reference's heading, so a turn away from it shows."""
    placement = place(poses)
    gaps = Gaps.of(poses, velocities, placement, wanted)
    has_goal = ~np.isnan(gaps.shortfall)
    way = np.zeros((len(poses), 3))
    np.subtract(wanted.goals, poses[:, :2], out=way[:, :2], where=has_goal[:, None])
    way /= np.maximum(np.hypot(way[:, :1], way[:, 1:2]), _GOAL_SIGHT)
    vectors = [each[:, None] for each in (gaps.turn, velocities[:, :3], way)]
    seen = facing(np.concatenate([*vectors, placement.centres[:, _WATCHED]], 1), wanted.headings)
    columns = [
        np.column_stack([poses[:, 2], gaps.height, has_goal]),
        seen.reshape(len(poses), -1),
        placement.clearances[:, body.FEET],
        velocities[:, 3:],
        gaps.angles,
        wanted.outlook,
    ]
    return np.concatenate(columns, axis=1, dtype=np.float32), placement, gaps
