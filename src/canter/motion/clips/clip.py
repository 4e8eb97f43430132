"""`Clip`: a motion of the humanoid, sampled at the rate at which the humanoid is controlled."""

import math
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation, Slerp

from canter.core.errors import UsageError
from canter.motion import body
from canter.motion.clips.clip_source import ClipSource
from canter.motion.kinematics import about_z, poses_of, root_rotations

RATE = 30
"""Clip frames in a second, which is also the number of actions in a second."""
FEWEST_FRAMES = 3

Track = TypeVar("Track", np.ndarray, Rotation)


@dataclass(frozen=True, eq=False)
class Clip:
    """A reference motion for the humanoid: one pose for each thirtieth of a second."""

    poses: np.ndarray
    """`[frame, 35]`, 30 a second: the pelvis's position and quaternion, w first, and 28 angles."""
    loops: bool = False
    """Whether the clip is a cycle: its last pose repeats its first, further along the ground."""
    goal: tuple[float, float] | None = None
    """The (x, y) on the ground that the character is to reach, in metres, or None."""
    source: ClipSource | None = None
    """The skeleton and the frames that it was retargeted from, for writing it back to those."""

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
        """The clip's duration."""
        return (len(self.poses) - 1) / RATE

    @property
    def travel(self) -> np.ndarray:
        """The pelvis's (x, y) displacement from the first frame to the last."""
        return self.poses[-1, :2] - self.poses[0, :2]

    def turned(self, angle: float) -> Self:
        """A copy that starts at the origin, is turned left by `angle` radians, and has no goal."""
        turn, positions = about_z(angle), self.poses[:, body.POSITION]
        positions = turn.apply(positions - positions[0] * [1, 1, 0])
        poses = poses_of(positions, turn * root_rotations(self.poses), self.poses[:, body.ANGLES])
        return replace(self, poses=poses, goal=None)

    def towards(self, x: float, y: float) -> Self:
        """A copy that starts at the origin, has the goal (x, y), and is turned to travel there."""
        angle = math.atan2(y, x) - math.atan2(*self.travel[::-1])
        return replace(self.turned(angle), goal=(x, y))


def resampled(values: Track, times: np.ndarray) -> Track:
    """Resample arrays or rotations, given at `times`, to `RATE` frames a second.

    The first and the last value are kept.
    """
    # Many clips end on exactly half a frame, and must not be rounded by their format's precision.
    count = max(math.floor((times[-1] - times[0]) * RATE + 0.47) + 1, FEWEST_FRAMES)
    wanted = np.linspace(times[0], times[-1], count)
    if isinstance(values, Rotation):
        return Slerp(times, values)(wanted)
    return make_interp_spline(times, values, k=1)(wanted)
