"""Keyframes: interpolating between them, and finding the frames on which they were set."""

from typing import NamedTuple

import numpy as np

_SAME_SECONDS = 2e-4
"""Keys this close are at one time. It allows for the rounding of 32-bit floats."""
_OFF_FRAME = 0.1
"""How far a key may be from its frame, in frames. Some programs round times to milliseconds."""
_USUAL_RATES = (30, 24, 25, 60, 50, 120)
_SLOWEST_BAKED, _SLOWEST_RATE, _FASTEST_RATE = 9.5, 23.5, 245


class Curve(NamedTuple):
    """The keys of one node's translation, rotation or scale."""

    times: np.ndarray
    """`[key]`, in seconds, in order."""
    values: np.ndarray
    """`[key, 3]`, or `[key, 4]` for quaternions."""
    is_stepped: bool = False
    tangents: tuple[np.ndarray, np.ndarray] | None = None
    """For a cubic spline, the slope into each key and the slope out of it, for each second."""
    may_slerp: bool = True
    """False if four values are not a quaternion, as with four morph weights."""

    def changes(self) -> bool:
        """Whether its keys differ by more than rounding."""
        first = self.values[0]
        # A quaternion and its negative are the same rotation.
        signs = np.where(self.values @ first < 0, -1, 1)[:, None] if len(first) == 4 else 1
        return differ(first, signs * self.values)

    def at(self, times: np.ndarray) -> np.ndarray:
        """The `[time, ...]` values. The first and last keys hold outside the curve's own times."""
        last = len(self.times) - 1
        early = _SAME_SECONDS if self.is_stepped else 0
        before = np.clip(np.searchsorted(self.times, times + early, "right") - 1, 0, last)
        after = np.minimum(before + 1, last)
        start, end = self.values[before], self.values[after]
        if self.is_stepped:
            return start
        span = (self.times[after] - self.times[before])[:, None]
        part = np.clip((times - self.times[before])[:, None] / np.maximum(span, 1e-12), 0, 1)
        if self.tangents:
            into, out_of = span * self.tangents[0][after], span * self.tangents[1][before]
            bend = part * (1 - part) * ((1 - part) * out_of - part * into)
            return start + part**2 * (3 - 2 * part) * (end - start) + bend
        if not (self.may_slerp and start.shape[1] == 4):
            return start + part * (end - start)
        cosine = (start * end).sum(1, keepdims=True)
        angle = np.arccos(np.minimum(np.abs(cosine), 1 - 1e-12))
        end = np.where(cosine < 0, -end, end)
        return (np.sin((1 - part) * angle) * start + np.sin(part * angle) * end) / np.sin(angle)


class Timeline(NamedTuple):
    """Evenly spaced frames from an animation's first key to its last."""

    frames: np.ndarray
    """The numbers of some frames, from 0 to the last."""
    seconds: np.ndarray
    """The times of those frames."""

    @property
    def length(self) -> int:
        return int(self.frames[-1]) + 1

    @property
    def frame_seconds(self) -> float:
        return float((self.seconds[-1] - self.seconds[0]) / max(self.frames[-1], 1))

    def times(self, frames: slice) -> np.ndarray:
        return np.interp(np.arange(frames.start, frames.stop), self.frames, self.seconds)


def differ(first: np.ndarray | float, others: np.ndarray | float) -> bool:
    """Whether any of `others` is further from `first` than rounding explains."""
    return bool(np.abs(others - first).max() > 1e-4 * max(np.abs(first).max(), 1))


def timeline(key_times: np.ndarray, stated_rate: float = 0) -> Timeline:
    """The frames of an animation, from the times of its keys and the rate that its file states.

    Most exporters write a key on every frame, or on every frame where something changes. Keys that
    are far apart or uneven get a usual rate instead, so that the curves between them are kept.
    """
    keys = np.unique(key_times)
    keys = keys[np.diff(keys, prepend=-np.inf) > _SAME_SECONDS]
    if len(keys) < 2:
        return Timeline(np.zeros(1), keys)
    gaps, duration = np.diff(keys), keys[-1] - keys[0]
    shortest = gaps[gaps < 1.5 * gaps.min()].mean()
    stated = [stated_rate] if _SLOWEST_BAKED < stated_rate < _FASTEST_RATE else []
    for guess in (*stated, 1 / shortest, *_USUAL_RATES):
        steps = np.round(gaps * guess)
        frames = np.concatenate([[0], np.cumsum(steps)])
        rate = frames[-1] / duration
        if guess in stated or (steps == 1).all():
            is_likely = rate > _SLOWEST_BAKED
        else:
            is_likely = _SLOWEST_RATE < rate < _FASTEST_RATE
        is_even = steps.all() and np.abs(rate * (keys - keys[0]) - frames).max() < _OFF_FRAME
        if is_likely and is_even:
            return Timeline(frames, keys)
    rate = stated[0] if stated else np.clip(1 / np.median(gaps), _USUAL_RATES[0], max(_USUAL_RATES))
    return Timeline(np.array([0, max(round(duration * rate), 1)], float), keys[[0, -1]])
