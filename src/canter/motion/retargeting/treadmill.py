"""Finds the travel that was taken out of a walk or a run that is made on the spot."""

import numpy as np

from canter.motion.clips.clip import RATE
from canter.motion.retargeting.tracks import Points, between, limb_joints

_SLOWEST, _ROOM, _LOW = 0.2, 0.5, 0.03
"""The slowest belt in m/s, the metres that the hips may wander, and those of a planted joint."""


def missing_velocity(points: Points) -> np.ndarray:
    """The velocity `[3]` that would stop the feet from sliding. `points` are in metres, with Z up.

    Games keep the hips on the spot, so that the planted foot moves back as on a treadmill. The
    result is zero unless the hips stay put while the planted feet keep moving one way.
    """
    joints, hips = limb_joints(points), between(points, "thigh")[:, :2]
    heights = np.maximum(joints[1:, :, 2], joints[:-1, :, 2])
    is_planted = heights <= np.quantile(heights.min(1), 0.1) + _LOW
    is_planted &= heights == heights.min(1, keepdims=True)
    velocities = RATE * np.diff(joints[..., :2], axis=0)[is_planted]
    belt = np.median(velocities, axis=0)
    speed, drift = np.hypot(*belt), RATE * np.hypot(*(hips[-1] - hips[0])) / len(heights)
    is_steady = np.mean(velocities @ belt > speed**2 / 2) > 0.7
    is_on_the_spot = np.ptp(hips, axis=0).max() < _ROOM and drift < speed / 5
    return np.append(-belt, 0) if speed > _SLOWEST and is_steady and is_on_the_spot else np.zeros(3)
