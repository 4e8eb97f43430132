"""Finds the frames of a rest pose, such as a T-pose, that many programs put before a motion."""

import numpy as np

_STILL = 0.01
"""A rest pose lasts while its joints stay within this many metres of where they began."""
_LEAST_LEAP, _LEAP_RATIO = 0.03, 3
"""A leap moves the joints by this many metres, and this many times as fast as the later frames."""
_LEAP_SPEED, _BLEND_SPEED = 0.8, 2.5
"""The least metres a second of a leap of one frame, and of one that is spread over several."""
_LONGEST_BLEND, _LATER_SECONDS = 0.14, 0.25


def count_rest_frames(positions: np.ndarray, frame_seconds: float) -> int:
    """How many leading frames of `positions[frame, joint, 3]`, in metres, are rest poses.

    A rest pose is held for any number of frames, and then leaps to the motion. A person who stands
    still and then moves off makes no leap, and is kept.
    """
    shapes = positions - positions.mean(1, keepdims=True)
    first = 0
    while True:
        # A leap may be hidden by fast travel, or may be only a leap of place.
        after = max(_after_leap(x[first:], frame_seconds) for x in (shapes, positions))
        if not after:
            return first
        first += after


def _after_leap(positions: np.ndarray, frame_seconds: float) -> int:
    """The first frame after the opening pose's leap, or 0 if it makes none."""
    held = int(np.argmax(_distances(positions, positions[0]) > _STILL)) - 1
    if held < 0:
        return 0
    longest, later = (max(round(x / frame_seconds), 1) for x in (_LONGEST_BLEND, _LATER_SECONDS))
    nearby = positions[held : held + longest + max(later, 5) + 1]
    if len(nearby) > 2 and _distances(nearby[2], nearby[0]) < _STILL:
        return 0  # One bad frame, after which the person stands on as before.
    moves = _distances(nearby[1:], nearby[:-1])
    for count in range(min(longest, len(moves) - 1), 0, -1):
        leap, usual = moves[:count], np.median(moves[count:])
        least = frame_seconds * (_LEAP_SPEED if count == 1 else _BLEND_SPEED)
        is_fast = leap.mean() > max(least, _LEAP_RATIO * usual) and leap.sum() > _LEAST_LEAP
        if is_fast and leap[-1] > max(_LEAP_RATIO * usual, leap.max() / 10):
            return held + count
    return 0


def _distances(positions: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.linalg.norm(positions - others, axis=-1).mean(-1)
