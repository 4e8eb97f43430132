"""Prepares a clip for imitation: closes it into a loop, and puts its feet on the ground."""

import math
from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.clip import FEWEST_FRAMES, RATE, Clip
from canter.motion.kinematics import local_matrices, place, poses_of, root_rotations
from canter.motion.retargeting.contacts import planted
from canter.motion.retargeting.fitting import nearest_poses
from canter.motion.retargeting.hinges import JUMP
from canter.motion.retargeting.tracks import fade

NEAR = 0.06
"""A clip loops by default if the distance from `best_cycle` is below this, in metres.

That distance is the root mean square, over the links, of the difference between two frames.
"""
_AHEAD = 0.1
"""To count in that distance, a link's velocity is multiplied by this many seconds."""
_WASTE = 0.04
"""`best_cycle` penalises a span by this many metres, times the fraction of frames left out."""
_ROUND_CUTS, _ODD_CUT = (2, 4, 8), 0.1
"""A cut costs this share of the best distance, for each of these that does not divide its index."""
_LATER_START = 0.0005
"""Each start costs this many metres more than the last. An exact cycle fits them all alike."""
_MOST_CANDIDATES, _STARTS = 10 * RATE, 8
_FLOOR_WINDOW, _FLOOR_PERCENTILE = 2 * RATE + 1, 15
_LONGEST_FLIGHT = RATE + 1
_FALLING, _FALL_WINDOW = (1, 2), 19
"""A body may be in flight if it falls at 1 to 2 m/s² or more, within this window of frames."""
_REBOUND = 5, 2
"""A body is surely pushed by the ground if it speeds upwards at 5 m/s², and may be at 2."""
_LYING, _TOES = (0.2, 0.3), 0.08
"""With its pelvis this low, a body's feet may be this deep, until they are planted."""
_LEAST_STRIDE = 0.15


def best_cycle(clip: Clip) -> tuple[slice, float]:
    """A span of frames whose first and last are about the most alike, and the best such distance.

    The span covers at least half of the clip. Neighbouring spans are often about equally good, and
    a format's rounding should not choose between them. So few starts are tried, and cuts at round
    numbers are preferred.
    """
    centres = place(clip.poses).centres
    ground = clip.poses[:, None, body.POSITION] * [1, 1, 0]
    moves = _AHEAD * RATE * np.gradient(centres + ground, axis=0)
    features = np.concatenate([centres, moves], -1).reshape(len(centres), -1)
    count = len(features)
    margin = min((count - FEWEST_FRAMES) // 4 + 1, _MOST_CANDIDATES)
    heads, tails = np.arange(0, margin, math.ceil(margin / _STARTS)), np.arange(margin)
    gaps = cdist(features[heads], features[-1 - tails]) / np.sqrt(len(body.LINKS))
    gaps[0, 0] = min(gaps[0, 0], _seam(centres, moves))
    costs = gaps + _WASTE * np.add.outer(heads, tails) / count
    best = float(gaps.flat[costs.argmin()])
    oddness = np.count_nonzero(tails[:, None] % _ROUND_CUTS, axis=1)
    costs += _ODD_CUT * best * np.add.outer(oddness[: len(heads)], oddness)
    costs += _LATER_START * np.arange(len(heads))[:, None]
    row, tail = np.unravel_index(costs.argmin(), gaps.shape)
    return slice(int(heads[row]), count - int(tail)), best


def _seam(centres: np.ndarray, moves: np.ndarray) -> float:
    """The distance between the ends of a clip that may be one whole cycle, as a game's clips are.

    Such a clip may leave out the last frame, which repeats the first. Across the seam, velocities
    may change as much as they do over a step on each side of it.
    """

    def size(vectors: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(vectors).sum(-1).mean(-1))

    step = (moves[0] + moves[-1]) / (2 * _AHEAD * RATE)
    step[:, :2] -= step[0, :2]
    gap = size(centres[-1] + np.multiply.outer(np.linspace(0, 1.5, 7), step) - centres[0]).min()
    changes = size(np.diff(moves, axis=0))
    jolt = size(moves[0] - moves[-1]) - changes[:3].max() - changes[-3:].max()
    # Ends that agree to a centimetre were made to.
    return math.hypot(gap, max(jolt, 0) * fade(gap, 0.02, 0.01))


def closed(clip: Clip) -> Clip:
    """A looping copy of `clip`. Each end is bent half of the way to the other."""
    local, pelvis = local_matrices(clip.poses), clip.poses[:, body.POSITION].copy()
    ramp = (1 - np.arange(len(local)) / min((len(local) - 1) / 3, RATE)).clip(0)
    shares = (ramp[::-1] - ramp) / 2
    # Rotations are mended, and not angles: the two ends may give one rotation by different angles.
    gaps = Rotation.from_matrix(local[0] @ local[-1].mT).as_rotvec()
    mends = Rotation.from_rotvec(np.multiply.outer(shares, gaps).reshape(-1, 3)).as_matrix()
    # A body that stands on the spot would have to slide, to creep further in each cycle.
    is_on_the_spot = np.hypot(*clip.travel) < _LEAST_STRIDE
    pelvis += np.outer(shares, pelvis[0] - pelvis[-1]) * [is_on_the_spot, is_on_the_spot, 1]
    poses = nearest_poses(pelvis, mends.reshape(local.shape) @ local, loops=True)
    return _starting_as(clip, poses, loops=True)


def closed_evenly(clip: Clip) -> Clip:
    """A looping copy of `clip` that keeps its first pose, and spreads the gap over all frames.

    It is for a clip that was made for the humanoid, and so is changed as little as possible.
    """
    poses, shares = clip.poses, np.linspace(0, 1, len(clip.poses))[:, None]
    if np.abs(poses[0] - poses[-1])[body.ANGLES].max() > JUMP:
        return closed(clip)
    rotations, even = root_rotations(poses), poses + shares * (poses[0] - poses[-1])
    mend = Rotation.from_rotvec(shares * (rotations[0] * rotations[-1].inv()).as_rotvec())
    positions = np.column_stack([poses[:, :2], even[:, 2]])
    angles = even[:, body.ANGLES].clip(body.LOWEST, body.HIGHEST)
    return replace(clip, poses=poses_of(positions, mend * rotations, angles), loops=True)


def levelled(clip: Clip) -> Clip:
    """A copy with each frame only shifted vertically, onto the ground and never into it."""
    poses, lowest = clip.poses.copy(), place(clip.poses).clearances.min(1)
    poses[:, 2] -= np.minimum(floor_heights(clip, lowest), lowest)
    return replace(clip, poses=poses)


def grounded(clip: Clip) -> Clip:
    """A copy that stands on the ground: planted feet do not hover or slide, and no link sinks."""
    poses = clip.poses.copy()
    poses[:, 2] -= floor_heights(clip)
    gaps = _false_flight(poses[:-1], "wrap") if clip.loops else _false_flight(poses, "reflect")
    poses[:, 2] -= np.resize(gaps, len(poses))
    poses = planted(poses, loops=clip.loops)
    poses[:, 2] -= place(poses).clearances.min(1).clip(max=0)
    return _starting_as(clip, poses, loops=clip.loops)


def floor_heights(clip: Clip, lowest: np.ndarray | None = None) -> np.ndarray:
    """The height of the floor under each frame, from that of the body's `lowest` point.

    A capture's floor is rarely level, so it is estimated over a moving window of two seconds. The
    estimate also rises under a body that stays in the air for longer than a jump can.
    """
    lowest = _lowest(clip.poses) if lowest is None else lowest
    cycle, mode = (lowest[:-1], "wrap") if clip.loops else (lowest, "reflect")
    floor = ndimage.percentile_filter(cycle, _FLOOR_PERCENTILE, _FLOOR_WINDOW, mode=mode)
    floor = np.maximum(floor, ndimage.grey_opening(cycle, _LONGEST_FLIGHT, mode=mode))
    return np.resize(ndimage.gaussian_filter1d(floor, RATE / 4, mode=mode), len(lowest))


def _false_flight(poses: np.ndarray, mode: str) -> np.ndarray:
    """How far above the ground the body is in each frame in which only the ground can hold it up.

    That is where its centre of mass is nowhere near falling, and where it rebounds.
    """
    height, lowest = np.average(place(poses).centres[..., 2], 1, body.MASSES), _lowest(poses)
    height = ndimage.gaussian_filter1d(height, 1.5, mode=mode)
    falls = RATE**2 * ndimage.convolve1d(height, [-1, 2, -1], mode=mode)
    held = fade(ndimage.maximum_filter1d(falls, _FALL_WINDOW, mode=mode), *_FALLING)
    rebounds, nearest = fade(-falls, *_REBOUND), ndimage.minimum_filter1d(lowest, 7, mode=mode)
    resting, bouncing, shares = (
        ndimage.gaussian_filter1d(x, 3, mode=mode)
        for x in (held * lowest, (1 - held) * rebounds * nearest.clip(0), rebounds)
    )
    return resting + bouncing / np.maximum(shares, 0.3)


def _lowest(poses: np.ndarray) -> np.ndarray:
    """The height of the body's lowest point. A lying body is not propped on its toes."""
    clearances = place(poses).clearances
    lying = fade(poses[:, 2] - clearances.min(1), *_LYING)
    clearances[:, body.FEET] += _TOES * lying[:, None]
    return clearances.min(1)


def _starting_as(clip: Clip, poses: np.ndarray, *, loops: bool) -> Clip:
    """`clip` with other poses, which are moved to start over the same point of the ground."""
    poses[:, :2] += clip.poses[0, :2] - poses[0, :2]
    return replace(clip, poses=poses, loops=loops)
