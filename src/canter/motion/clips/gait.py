"""Generates a walk that needs no file, from planned foot paths and inverse kinematics."""

import numpy as np
from scipy.interpolate import CubicHermiteSpline
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.motion import body
from canter.motion.clips.clip import RATE, Clip
from canter.motion.kinematics import poses_of
from canter.motion.retargeting.finishing import levelled

_FRAMES = 34
_SLOWEST, _FASTEST = 0.2, 1.4
_FLAT, _HEEL_OFF, _TOE_OFF = 0.1, 0.35, 0.6
"""When the foot lands flat, the heel lifts and the toe lifts, in gait cycles after heel strike."""
_FOOT = body.LINKS[body.FEET[0]]
_HEEL, _TOE = (np.add(_FOOT.centre, np.multiply(_FOOT.half, [end, 0, -1])) for end in (-1, 1))
_LONGEST = 0.995 * (body.THIGH + body.SHIN)


def generated_walk(speed: float = 1.0) -> Clip:
    """One looping cycle of a walk along +X, at `speed` metres a second."""
    if not _SLOWEST <= speed <= _FASTEST:
        raise UsageError(f"a walk's speed is from {_SLOWEST} to {_FASTEST} m/s, not {speed}.")
    stride, phase = speed * _FRAMES / RATE, np.linspace(0, 1, _FRAMES + 1)
    ankles = [_ankle((phase + start) % 1, stride) for start in (0, 0.5)]
    # The hips bob twice in a cycle, as high as they can without overstretching a leg.
    bob = 0.016 * stride**2 * np.cos(4 * np.pi * (phase - 0.28))
    height = bob + min((z + np.sqrt(_LONGEST**2 - x**2) - bob).min() for x, z, _ in ankles)
    sway, still = -0.02 * np.sin(2 * np.pi * phase), 0 * phase
    joints = {"chest": [still - 0.05, still, still], "head": [still, still, still]}
    for side, out, (ahead, z, pitch) in zip(body.SIDES, (-1, 1), ankles, strict=True):
        flexion, knee = _leg(ahead, height - z)
        lean, swing = -sway / height, out * stride * np.cos(2 * np.pi * phase)
        joints |= {
            f"{side}_thigh": [flexion, lean, still],
            f"{side}_shin": [knee],
            f"{side}_foot": [pitch - flexion - knee, -lean, still],
            f"{side}_arm": [0.25 * swing - 0.05, still + 0.15 * out, still],
            f"{side}_forearm": [0.35 + 0.12 * swing],
        }
    angles = np.column_stack([angle for name in body.NAMES for angle in joints.get(name, [])])
    poses = poses_of(np.column_stack([stride * phase, sway, height]), _pitched(still), angles)
    return levelled(Clip(poses, loops=True))


def _ankle(phase: np.ndarray, stride: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At each `phase`: the ankle's distance ahead of the hips, its height, and the foot's pitch."""

    def standing(phase: np.ndarray) -> np.ndarray:
        """The ankle's x, its z and the foot's pitch, as `[phase, 3]`, while the foot is down.

        The foot rolls about its heel, lies flat, and then rolls about its toe.
        """
        strike = np.square(1 - phase.clip(0, _FLAT) / _FLAT) * (phase < _FLAT)
        push = np.square((phase - _HEEL_OFF).clip(0) / (_TOE_OFF - _HEEL_OFF))
        pitch = stride * (0.2 * strike - 0.75 * push)
        pivot = np.where(pitch[:, None] > 0, _HEEL, _TOE)
        x, _, z = (pivot * [1, 0, 0] - _pitched(pitch).apply(pivot)).T
        return np.column_stack([x + 0.23 * stride, z, pitch])

    off, before, strike = standing(np.array([_TOE_OFF, _TOE_OFF - 1e-3, 0]))
    ends, slopes = [off, strike + np.array([stride, 0, 0])], [(off - before) / 1e-3, 0 * off]
    swinging = CubicHermiteSpline([_TOE_OFF, 1], ends, slopes)(phase)
    swinging[:, 1] += 0.05 * np.square(np.sin(np.pi * (phase - _TOE_OFF) / (1 - _TOE_OFF)))
    x, z, pitch = np.where(phase[:, None] < _TOE_OFF, standing(phase), swinging).T
    return x - stride * phase, z, pitch


def _leg(ahead: np.ndarray, below: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hip and knee flexion that put the ankle at these distances ahead of and below the hip."""
    squared, thigh, shin = ahead**2 + below**2, body.THIGH, body.SHIN
    opening = np.arccos((squared + thigh**2 - shin**2) / (2 * thigh * np.sqrt(squared)))
    bend = np.arccos((squared - thigh**2 - shin**2) / (2 * thigh * shin))
    return np.arctan2(ahead, below) + opening, -bend


def _pitched(angles: np.ndarray) -> Rotation:
    return Rotation.from_rotvec(np.outer(angles, body.AXES[0]))
