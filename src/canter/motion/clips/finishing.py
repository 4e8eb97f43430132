"""Prepares a clip for imitation: closes it into a loop, and puts its feet on the ground."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.clip import FEWEST_FRAMES, RATE, Clip
from canter.motion.kinematics import place, poses_of, root_rotations

NEAR = 0.06
"""A clip loops by default if the distance from `best_cycle` is below this, in metres.

That distance is the root mean square, over the links, of the difference between two frames.
"""
_AHEAD = 0.1
"""To count in that distance, a link's velocity is multiplied by this many seconds."""
_WASTE = 0.04
"""`best_cycle` penalises a span by this many metres, times the fraction of frames left out."""
_MOST_CANDIDATES = 10 * RATE
_FLOOR_WINDOW, _FLOOR_PERCENTILE = 2 * RATE + 1, 15
_LONGEST_FLIGHT = RATE + 1


def best_cycle(clip: Clip) -> tuple[slice, float]:
    """The span of frames whose first and last are most alike, and the distance between those two.

    The span covers at least half of the clip.
    """
    centres = place(clip.poses).centres
    ground = clip.poses[:, None, body.POSITION] * [1, 1, 0]
    moves = _AHEAD * RATE * np.gradient(centres + ground, axis=0)
    features = np.concatenate([centres, moves], -1).reshape(len(centres), -1)
    count = len(features)
    margin = min((count - FEWEST_FRAMES) // 4 + 1, _MOST_CANDIDATES)
    gaps = cdist(features[:margin], features[::-1][:margin]) / np.sqrt(len(body.LINKS))
    wasted = np.add.outer(np.arange(margin), np.arange(margin)) / count
    head, tail = np.unravel_index((gaps + _WASTE * wasted).argmin(), gaps.shape)
    return slice(int(head), count - int(tail)), float(gaps[head, tail])


def closed(clip: Clip) -> Clip:
    """A looping copy of `clip`. The gap between its two end poses is spread over all frames."""
    poses, shares = clip.poses, np.linspace(0, 1, len(clip.poses))[:, None]
    rotations, even = root_rotations(poses), poses + shares * (poses[0] - poses[-1])
    mend = Rotation.from_rotvec(shares * (rotations[0] * rotations[-1].inv()).as_rotvec())
    positions = np.column_stack([poses[:, :2], even[:, 2]])
    angles = even[:, body.ANGLES].clip(body.LOWEST, body.HIGHEST)
    return replace(clip, poses=poses_of(positions, mend * rotations, angles), loops=True)


def grounded(clip: Clip) -> Clip:
    """A copy with each frame shifted vertically, so that standing feet touch the ground.

    No link ends up below the ground. A capture's floor is rarely level, so the floor is estimated
    over a moving window of two seconds. The estimate also rises under a body that stays in the air
    for longer than a jump can.
    """
    lowest, mode = place(clip.poses).clearances.min(1), "wrap" if clip.loops else "reflect"
    cycle = lowest[:-1] if clip.loops else lowest
    floor = ndimage.percentile_filter(cycle, _FLOOR_PERCENTILE, _FLOOR_WINDOW, mode=mode)
    floor = np.maximum(floor, ndimage.grey_opening(cycle, _LONGEST_FLIGHT, mode=mode))
    floor = np.resize(ndimage.gaussian_filter1d(floor, RATE / 4, mode=mode), len(lowest))
    poses = clip.poses.copy()
    poses[:, 2] -= np.minimum(floor, lowest)
    return replace(clip, poses=poses)
