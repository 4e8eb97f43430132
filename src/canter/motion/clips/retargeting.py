"""Retargets the motion of any human BVH skeleton to the humanoid.

Skeletons have different rest poses, so joint angles cannot be copied. Each bone's direction comes
from the positions of its joints instead. A joint's own rotation is used only after a constant
correction, which is estimated from the clip.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.motion import body
from canter.motion.clips.animation import Animation
from canter.motion.clips.clip import RATE, Clip, resampled
from canter.motion.clips.settings import ClipSettings
from canter.motion.clips.skeletons import match_joints
from canter.motion.kinematics import about_z, angles_of, poses_of

_SMOOTHING_SECONDS = 0.017
"""The standard deviation of a Gaussian filter that halves the power at 8 Hz."""
_REST_JUMP = 5
"""The first frame is a rest pose if the joints then move this many times as far as is usual."""
_WAIST = 0.45
"""The share of the way from the hips to the shoulders at which the humanoid bends."""
_STRAIGHT = 0.3
"""A limb counts as nearly straight if the sine of its bend is below this.

Its hinge axis then comes mostly from the axis's average over the clip.
"""
_FLATTEST = 0.15
"""The share of frames in which a foot is taken to stand flat."""
_LEAST_TRAVEL = 0.5
_AXES = {
    sign + name: np.eye(3)[index] * (-1 if sign else 1)
    for index, name in enumerate("xyz")
    for sign in ("", "-")
}
_UP = _AXES["z"]
_SHOULDERS = np.multiply(body.LINKS[body.NAMES.index("left_arm")].joint, [1, 0, 1])
"""The midpoint of the humanoid's shoulders, which is a little behind its waist."""
_THIGH, _SHIN = ("thigh", "shin"), ("shin", "foot")

Points = dict[str, np.ndarray]


class Retargeting(NamedTuple):
    """An animation as the humanoid performs it, and how the two correspond."""

    clip: Clip
    """It is not cut into a loop. Its frames are evenly spread from `source`'s first to its last."""
    source: Animation
    """The frames that were used."""
    joints: dict[str, int]
    """For each role, such as `left_shin`, the index of its joint in `source`."""
    rotation: Rotation
    """Turns a direction in the file's world into that direction in the clip's world."""
    scale: float
    """The clip's metres for each of the file's units."""
    facts: Values
    """What was inferred, for `canter inspect`."""


def retarget(motion: Animation, settings: ClipSettings) -> Retargeting:
    """Find the humanoid's poses that follow `motion`."""
    joints = match_joints(motion, settings.joints)
    has_rest = (
        _starts_with_rest_pose(motion, joints) if settings.t_pose is None else settings.t_pose
    )
    if has_rest and len(motion.positions) > 2:
        motion = motion.cut(slice(1, None))
    points, rotations = _tracks(motion, joints)
    rise = (_between(points, "arm") - _between(points, "foot")).mean(0)
    up: str = settings.up or max(_AXES, key=lambda name: _AXES[name] @ rise)
    leg = sum(_length(points, f"left_{a}", f"left_{b}") for a, b in (_THIGH, _SHIN))
    _check_bones(motion, points, leg)
    scale = settings.scale or (body.THIGH + body.SHIN) / leg
    upright = Rotation.align_vectors([_UP], [_AXES[up]])[0]
    points = {role: scale * upright.apply(track) for role, track in points.items()}
    clip = _posed(points, {role: upright * track for role, track in rotations.items()})

    if settings.facing and _AXES[settings.facing] @ _AXES[up]:
        raise UsageError(f"{motion.file}: it cannot face {settings.facing} while {up} is up.")
    forward = np.cross(_across(points, "thigh").mean(0), _UP)
    forward = clip.travel if np.hypot(*clip.travel) > _LEAST_TRAVEL else forward
    forward = upright.apply(_AXES[settings.facing]) if settings.facing else forward
    heading = math.atan2(forward[1], forward[0])
    ahead = upright.apply(about_z(heading).apply(_AXES["x"]), inverse=True)
    facts = {
        "up": up,
        "facing": max(_AXES, key=lambda name: _AXES[name] @ ahead),
        "scale": float(f"{scale:.4g}"),
        "t_pose": has_rest,
        "joints": {role: motion.joints[index].name for role, index in joints.items()},
    }
    rotation = about_z(-heading) * upright
    return Retargeting(clip.turned(-heading), motion, joints, rotation, scale, facts)


def _starts_with_rest_pose(motion: Animation, joints: dict[str, int]) -> bool:
    """Whether the move from the first frame to the second is far larger than the later moves."""
    positions = motion.positions[:20].swapaxes(0, 1)
    moves = np.linalg.norm(np.diff([positions[x] for x in joints.values()], axis=1), axis=-1)
    first, *later = moves.mean(0)
    size = np.ptp([positions[x][0] for x in joints.values()], axis=0).max()
    return bool(later and first > max(_REST_JUMP * np.median(later), size / 50))


def _tracks(motion: Animation, joints: dict[str, int]) -> tuple[Points, dict[str, Rotation]]:
    """Return the smoothed positions and the rotations of the joints, resampled to `RATE`.

    Both are in world coordinates and keyed by role, such as `left_shin`. The positions also have a
    `waist`.
    """
    positions, times = motion.positions.swapaxes(0, 1), motion.times
    points = {role: positions[index] for role, index in joints.items()}
    hips, shoulders = _between(points, "thigh"), _between(points, "arm")
    middle = hips + _WAIST * (shoulders - hips)
    arms = [motion.chain(joints[f"{side}_arm"]) for side in body.SIDES]
    spine = [positions[index] for index in arms[0] if index in arms[1]]
    nearest = min(spine, key=lambda track: np.square(track - middle).sum())
    is_near = np.square(nearest - middle).sum() < np.square(hips - middle).sum() / 2
    points["waist"] = nearest if is_near else middle
    width = _SMOOTHING_SECONDS / motion.frame_seconds

    def smoothed(track: np.ndarray) -> np.ndarray:
        # Extrapolate past both ends, so that smoothing does not slow the motion there.
        margin = math.ceil(4 * width)
        padded = np.pad(track, [(margin, margin), (0, 0)], "reflect", reflect_type="odd")
        return ndimage.gaussian_filter1d(padded, width, axis=0)[margin:-margin]

    return (
        {role: resampled(smoothed(track), times) for role, track in points.items()},
        {role: resampled(motion.rotations(index), times) for role, index in joints.items()},
    )


def _check_bones(motion: Animation, points: Points, leg: float) -> None:
    limbs = _THIGH, _SHIN, ("arm", "forearm"), ("forearm", "hand")
    bones = [(f"{side}_{a}", f"{side}_{b}") for side in body.SIDES for a, b in limbs]
    for ends in (*bones, ("left_thigh", "right_thigh"), ("left_arm", "right_arm")):
        if _length(points, *ends) <= 1e-3 * leg + 1e-9:
            raise UsageError(
                f"{motion.file}: its {ends[0]} and its {ends[1]} are in the same place. "
                "`canter inspect` shows what `joints` would map otherwise."
            )


def _posed(points: Points, rotations: dict[str, Rotation]) -> Clip:
    hips, waist = _between(points, "thigh"), points["waist"]
    pelvis = _frame(waist - hips, _across(points, "thigh"))
    chest = _frame(_between(points, "arm") - waist, _across(points, "arm"))
    chest *= _frame(_SHOULDERS, _AXES["y"]).inv()
    head = _following(rotations["head"], chest) if "head" in rotations else chest
    local: dict[str, Rotation | np.ndarray] = {
        "chest": pelvis.inv() * chest,
        "head": chest.inv() * head,
    }
    for side in body.SIDES:
        arm, forearm, hand, thigh, shin, foot = (
            f"{side}_{part}" for part in ("arm", "forearm", "hand", "thigh", "shin", "foot")
        )
        upper, elbow = _limb([points[x] for x in (arm, forearm, hand)], rotations[arm], chest, 1)
        local |= {arm: chest.inv() * upper, forearm: elbow}
        upper, knee = _limb([points[x] for x in (thigh, shin, foot)], rotations[thigh], pelvis, -1)
        lower = upper * Rotation.from_rotvec(np.outer(knee, body.AXES[0]))
        sole = _sole(points[foot], points.get(f"{side}_toe"), rotations[foot], pelvis)
        local |= {thigh: pelvis.inv() * upper, shin: knee, foot: lower.inv() * sole}
    return Clip(poses_of(hips, pelvis, angles_of(local)))


def _limb(
    joints: list[np.ndarray], rotation: Rotation, trunk: Rotation, flexion: int
) -> tuple[Rotation, np.ndarray]:
    """For each frame, the world rotation of the upper arm or thigh, and the elbow or knee angle.

    `joints` are the positions of the limb's three joints, from the trunk outwards. `rotation` is
    the first joint's rotation in the file. `flexion` is the sign of a bend: 1 for an elbow, and -1
    for a knee.
    """
    upper, lower = _unit(joints[1] - joints[0]), _unit(joints[2] - joints[1])
    normal = -flexion * np.cross(upper, lower)
    # A limb that never bends gets the trunk's left axis as its hinge axis.
    usual = rotation.apply(normal + 0.01 * trunk.apply(_AXES["y"]), inverse=True).mean(0)
    frame = _frame(-upper, normal + _STRAIGHT * rotation.apply(_unit(usual)))
    below = frame.apply(lower, inverse=True)
    return frame, np.arctan2(below[:, 0], -below[:, 2])


def _sole(
    ankle: np.ndarray, toe: np.ndarray | None, rotation: Rotation, pelvis: Rotation
) -> Rotation:
    """The world rotation of the humanoid's foot in each frame.

    This is `rotation`, the foot joint's rotation in the file, times a constant correction. The foot
    is assumed to stand flat in the frames where it is lowest and slowest. The correction makes it
    level in those frames, and points it from `ankle` to `toe`, or along the pelvis if `toe` is
    None.
    """
    toe = ankle if toe is None else toe
    speed = RATE * np.linalg.norm(np.gradient(ankle + toe, axis=0), axis=1)
    unrest = (ankle + toe)[:, 2] + 0.05 * speed
    flat = np.flatnonzero(unrest <= np.quantile(unrest, _FLATTEST))
    forward = toe - ankle + 0.005 * pelvis.apply(_AXES["x"])
    level = about_z(np.arctan2(forward[:, 1], forward[:, 0]))
    return rotation * (rotation.inv() * level)[flat].mean()


def _following(rotation: Rotation, frame: Rotation) -> Rotation:
    """`rotation` times the constant correction that makes it match `frame` on average."""
    return rotation * (rotation.inv() * frame).mean()


def _frame(up: np.ndarray, left: np.ndarray) -> Rotation:
    """The rotation with its Z along `up`, and its Y as near to `left` as that allows."""
    # The tiny added vectors keep the result defined if the inputs are zero or parallel.
    z = _unit(up + 1e-9 * np.array([1, 2, 5]))
    x = _unit(np.cross(left + 1e-9 * np.array([3, 7, 1]), z))
    return Rotation.from_matrix(np.stack([x, np.cross(z, x), z], axis=-1))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def _between(points: Points, part: str) -> np.ndarray:
    return (points[f"left_{part}"] + points[f"right_{part}"]) / 2


def _across(points: Points, part: str) -> np.ndarray:
    return points[f"left_{part}"] - points[f"right_{part}"]


def _length(points: Points, start: str, end: str) -> float:
    return float(np.median(np.linalg.norm(points[end] - points[start], axis=1)))
