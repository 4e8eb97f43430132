"""The car's observation, its automatic gearbox, and the rules that end an episode in failure."""

import math

import numpy as np

from canter.torcs.protocol import BEAMS, Sensors

OBSERVATION_SIZE = 37
_RANGE, _CENTRAL = 200, slice(len(BEAMS) // 2 - 2, len(BEAMS) // 2 + 3)
_SHIFT_UP, _SHIFT_DOWN, _TOP_GEAR = 7000, 3000, 6
_STALLED_KMH, _GRACE_TICKS = 5, 500


def observation(now: Sensors, before: Sensors) -> np.ndarray:
    """The observation vector: the scaled sensor values of `now`, and three changes since `before`.

    The changes are in forward speed, angle and track position. The five central range beams stand
    in for the focus sensor, which reads only once a second.
    """
    beams = [-1 if x < 0 else x / _RANGE for x in now.several("track", len(BEAMS))]
    changes = {"speedX": 1, "angle": 10, "trackPos": 10}
    values = [
        *beams[_CENTRAL],
        now.one("angle") / math.pi,
        *beams,
        now.one("trackPos"),
        *(now.one(f"speed{axis}") / 200 for axis in "XYZ"),
        *(spin / 100 for spin in now.several("wheelSpinVel", 4)),
        now.one("rpm") / 10_000,
        *(scale * (now.one(name) - before.one(name)) for name, scale in changes.items()),
    ]
    return np.array(values, np.float32)


def next_gear(gear: int, rpm: float, rpm_before: float) -> int:
    """The gear for the next tick: one up at high rising revs, and one down at low falling revs."""
    if rpm > rpm_before:
        return min(gear + (rpm > _SHIFT_UP), _TOP_GEAR)
    return max(gear - (rpm < _SHIFT_DOWN), 1)


def failure(sensors: Sensors, ticks: int) -> str | None:
    """Why the episode has failed, or None. `ticks` are counted from the end of the countdown."""
    if abs(sensors.one("trackPos")) > 1:
        return "off the track"
    if (alignment := math.cos(sensors.one("angle"))) < 0:
        return "facing backwards"
    if ticks > _GRACE_TICKS and alignment * sensors.one("speedX") < _STALLED_KMH:
        return "stalled"
    return None
