"""A motion of the humanoid, at the rate at which it is controlled."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation, Slerp

from canter.core.errors import UsageError
from canter.motion import body
from canter.motion.kinematics import about_z, poses_of, root_rotations

RATE = 30
"""Frames of a clip, and decisions, in a second."""
FEWEST_FRAMES = 3


@dataclass(frozen=True, eq=False)
class Clip:
    poses: np.ndarray
    """`[frame, 35]`, 30 a second: the pelvis's position and quaternion, w first, and 28 angles."""
    loops: bool = False
    """Its last pose is then its first again, one cycle further along the ground."""
    goal: tuple[float, float] | None = None
    """A place on the ground that the character is to reach."""

    def __post_init__(self) -> None:
        poses = np.array(self.poses, np.float64)
        if poses.shape[1:] != (body.POSE_SIZE,) or len(poses) < FEWEST_FRAMES:
            raise UsageError(
                f"a clip's poses are [frame, {body.POSE_SIZE}], with at least {FEWEST_FRAMES} "
                f"frames, and these are {list(poses.shape)}."
            )
        lengths = np.linalg.norm(poses[:, body.ROTATION], axis=1, keepdims=True)
        if not (np.isfinite(poses).all() and lengths.all()):
            raise UsageError("a clip's poses hold NaN, infinity or a quaternion of zeros.")
        if self.goal is not None and not (np.isfinite(self.goal).sum() == np.size(self.goal) == 2):
            raise UsageError(f"a clip's goal is (x, y) in metres, not {self.goal!r}.")
        if self.goal is not None:
            object.__setattr__(self, "goal", tuple(np.ravel(self.goal).tolist()))
        poses[:, body.ROTATION] /= lengths
        poses.flags.writeable = False
        object.__setattr__(self, "poses", poses)

    @property
    def seconds(self) -> float:
        return (len(self.poses) - 1) / RATE

    @property
    def travel(self) -> np.ndarray:
        """Along the ground, from its first frame to its last: `[2]`."""
        return self.poses[-1, :2] - self.poses[0, :2]

    def turned(self, angle: float) -> Self:
        """Starting at the origin, and turned to the left by so many radians. It has no goal."""
        turn, positions = about_z(angle), self.poses[:, body.POSITION]
        positions = turn.apply(positions - positions[0] * [1, 1, 0])
        poses = poses_of(positions, turn * root_rotations(self.poses), self.poses[:, body.ANGLES])
        return replace(self, poses=poses, goal=None)

    def towards(self, x: float, y: float) -> Self:
        """Starting at the origin, and turned so that it travels to this goal."""
        angle = math.atan2(y, x) - math.atan2(*self.travel[::-1])
        return replace(self.turned(angle), goal=(x, y))


def resampled(values: Any, times: np.ndarray) -> Any:
    """Arrays or rotations at these `times`, at `RATE` instead. Both ends are kept."""
    count = max(round((times[-1] - times[0]) * RATE) + 1, FEWEST_FRAMES)
    wanted = np.linspace(times[0], times[-1], count)
    if isinstance(values, Rotation):
        return Slerp(times, values)(wanted)
    return make_interp_spline(times, values, k=1)(wanted)
