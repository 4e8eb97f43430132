"""The driving task: its observation, driving aids, gearbox, shaping, and ends of an episode."""

import math

import numpy as np

from canter.torcs.protocol import BEAMS, Sensors

OBSERVATION_SIZE = 37
_RANGE, _CENTRAL = 200, slice(len(BEAMS) // 2 - 2, len(BEAMS) // 2 + 3)

_SMOOTHING_RATE = 0.15
"""The share of the way to the action that a control moves at each tick."""
_FULL_LOCK_KMH = 40
"""Above this speed, the steering's range is this divided by the speed."""

_SHIFT_UP, _SHIFT_DOWN, _TOP_GEAR = 7000, 3000, 6
_SHIFT_TICKS = 25
"""The longest that the clutch of any of TORCS's cars stays open after a shift: half a second."""
_WHEEL_RADIUS = 0.33
_LOCKED_SHARE, _LOCKED_KMH = 0.25, 5
"""A wheel is locked if it turns slower than the car moves by this share, and this much more."""

_COST_PER_SECOND = 2
_COST_OF_CRASH_AT_100_KMH = 200
_COST_PER_METRE_AT_EDGE = 2
_FREE_WIDTH = 0.5
"""The middle share of the track's width, in which there is no cost for the edge."""

_STALLED_KMH, _GRACE_TICKS = 5, 500
_PIT_STOP_SECONDS, _LEAST_METRES_A_SECOND, _MARGIN_SECONDS = 84.5, 10, 0.05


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


class DrivingAids:
    """Smooths the controls, narrows the steering with speed, and softens the start of the brake.

    Without them, a policy's exploration noise slows the car, by scrubbing the tyres and touching
    the brakes. The policy then learns corners at speeds that it exceeds once the noise is gone.
    """

    def __init__(self) -> None:
        self._steer = self._pedal = 0.0

    def apply(self, steer: float, pedal: float, sensors: Sensors) -> tuple[float, float]:
        """Turn the policy's steering and pedal into those that are sent at this tick."""
        self._steer += _SMOOTHING_RATE * (steer - self._steer)
        self._pedal += _SMOOTHING_RATE * (pedal - self._pedal)
        steering_range = _FULL_LOCK_KMH / max(sensors.one("speedX"), _FULL_LOCK_KMH)
        return self._steer * steering_range, self._pedal if self._pedal > 0 else -(self._pedal**2)


class Gearbox:
    """Shifts up at high revs, and down at low ones, but only while the revs follow the car's speed.

    They do not while the clutch is open after a shift, or while braking has locked the wheels.
    To shift then would run through all gears at once.
    """

    def __init__(self) -> None:
        self._gear, self._ticks_in_gear = 1, 0

    def choose(self, sensors: Sensors) -> int:
        """The gear to ask for at this tick."""
        self._ticks_in_gear += sensors.one("gear") == self._gear
        if self._ticks_in_gear > _SHIFT_TICKS:
            rpm = sensors.one("rpm")
            up = rpm > _SHIFT_UP and self._gear < _TOP_GEAR
            down = rpm < _SHIFT_DOWN and self._gear > 1 and not _has_locked_wheel(sensors)
            if up or down:
                self._gear, self._ticks_in_gear = self._gear + up - down, 0
        return self._gear


def _has_locked_wheel(sensors: Sensors) -> bool:
    slowest_kmh = 3.6 * _WHEEL_RADIUS * min(sensors.several("wheelSpinVel", 4))
    return slowest_kmh < (1 - _LOCKED_SHARE) * sensors.one("speedX") - _LOCKED_KMH


def shaping_cost(sensors: Sensors, seconds: float, *, has_failed: bool) -> float:
    """The metres that are taken from the reward of a step that lasted `seconds`.

    Distance alone pays the same for any finished lap, however slow or close to the edge. It also
    pays the same for any crash at one corner, so it does not show that braking would help.
    """
    kmh = abs(sensors.one("speedX"))
    outward = max(abs(sensors.one("trackPos")) - _FREE_WIDTH, 0) / (1 - _FREE_WIDTH)
    near_edge = _COST_PER_METRE_AT_EDGE * outward**2 * kmh / 3.6
    crash = _COST_OF_CRASH_AT_100_KMH * (kmh / 100) ** 2 if has_failed else 0
    return (_COST_PER_SECOND + near_edge) * seconds + crash


def failure(sensors: Sensors, ticks: int) -> str | None:
    """Why the episode has failed, or None. `ticks` are counted from the end of the countdown."""
    if abs(sensors.one("trackPos")) > 1:
        return "off the track"
    if (alignment := math.cos(sensors.one("angle"))) < 0:
        return "facing backwards"
    if ticks > _GRACE_TICKS and alignment * sensors.one("speedX") < _STALLED_KMH:
        return "stalled"
    return None


def is_late(sensors: Sensors, track_length: float) -> bool:
    """Whether the lap has taken as long as TORCS allows, on a track of so many metres.

    A moment later TORCS would take over the controls, stop the car, and go silent. Some builds
    do that in spite of `-nolaptime`, so Canter keeps the limit on all of them.
    """
    allowed = _PIT_STOP_SECONDS + track_length / _LEAST_METRES_A_SECOND
    return sensors.one("curLapTime") > allowed - _MARGIN_SECONDS
