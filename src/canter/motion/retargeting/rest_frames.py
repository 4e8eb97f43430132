"""Finds the frames of a rest pose, such as a T-pose, that many programs put before a motion."""

import numpy as np

from canter.motion.retargeting.tracks import Points, across, limb_joints

_STILL = 0.01
"""A rest pose lasts while its joints stay within this many metres of where they began."""
_LEAST_LEAP, _LEAP_RATIO = 0.03, 3
"""A leap moves the joints by this many metres, and this many times as fast as the later frames."""
_LEAP_SPEED, _BLEND_SPEED, _IMPOSSIBLE_SPEED = 0.8, 2.5, 6
"""The least metres a second of a leap of one frame, of one of several, and of what no body does."""
_LONGEST_BLEND, _CALM_SECONDS, _LATER_SECONDS = 0.14, 0.25, 0.4
"""The seconds of a leap, of a stillness after it, and of the moves that it is compared with."""
_ARMS_OUT = 0.4
"""In a T-pose or an A-pose, the hands are this many metres further apart than the shoulders."""


def count_rest_frames(points: Points, frame_seconds: float) -> int:
    """How many leading frames of `points`, which are in metres, are rest poses.

    A rest pose is held for any number of frames, and then leaps to the motion. A person who stands
    still and then moves off, kicks or jumps makes no leap, and is kept.
    """
    positions = limb_joints(points)
    shapes = positions - positions.mean(1, keepdims=True)
    hands, shoulders = (np.linalg.norm(across(points, x), axis=1) for x in ("hand", "arm"))
    first = 0
    while True:
        has_arms_out = hands[first] - shoulders[first] > _ARMS_OUT
        # A leap may be hidden by fast travel, or may be only a leap of place.
        after = max(
            _after_leap(x[first:], frame_seconds, has_arms_out) for x in (shapes, positions)
        )
        if not after:
            return first
        first += after


def _after_leap(positions: np.ndarray, frame_seconds: float, has_arms_out: bool) -> int:
    """The first frame after the opening pose's leap, or 0 if it makes none.

    Unless the pose `has_arms_out`, as a T-pose has, it may as well be a part of the motion. Its
    leap must then take one frame, unlike a kick, and must stand out even from much later moves.
    """
    held = int(np.argmax(_distances(positions, positions[0]) > _STILL)) - 1
    moves = _distances(positions[held + 1 :], positions[held:-1]) if held >= 0 else np.zeros(0)
    if len(moves) < 2 or _distances(positions[held + 2], positions[held]) < _STILL:
        return 0  # No motion follows, or one bad frame, after which the person stands on as before.
    goes_on = moves[1] > moves[0] / 2 and moves[0] < _IMPOSSIBLE_SPEED * frame_seconds
    if goes_on and not has_arms_out:
        return 0
    longest = max(round(_LONGEST_BLEND / frame_seconds), 1) if has_arms_out else 1
    calm, later = (max(round(x / frame_seconds), 5) for x in (_CALM_SECONDS, _LATER_SECONDS))
    for count in range(min(longest, len(moves) - 1), 0, -1):
        leap, after = moves[:count], moves[count:]
        # Repeated frames do not count, or an animation on twos would leap at every other frame.
        is_move = after > leap.max() / 100
        is_calm = not (is_move[:calm] if has_arms_out else is_move).any()
        usual = 0 if is_calm else np.median(after[is_move][:later])
        least = frame_seconds * (_LEAP_SPEED if count == 1 else _BLEND_SPEED)
        is_fast = leap.mean() > max(least, _LEAP_RATIO * usual) and leap.sum() > _LEAST_LEAP
        if is_fast and leap[-1] > max(_LEAP_RATIO * usual, leap.max() / 10):
            return held + count
    return 0


def _distances(positions: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.linalg.norm(positions - others, axis=-1).mean(-1)
