"""Retargets the motion of any human skeleton to the humanoid."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.motion import body
from canter.motion.clips.animation import Animation
from canter.motion.clips.clip import Clip
from canter.motion.clips.fitting import nearest_poses
from canter.motion.clips.link_rotations import link_rotations
from canter.motion.clips.residuals import ENDS
from canter.motion.clips.rest_frames import count_rest_frames
from canter.motion.clips.settings import ClipSettings
from canter.motion.clips.skeletons import match_joints
from canter.motion.clips.tracks import (
    Tracks,
    across,
    between,
    limb_length,
    smoothed,
    smoothed_rotations,
)
from canter.motion.clips.up_axis import AXES, find_up
from canter.motion.kinematics import about_z

_LEAST_TRAVEL = 0.5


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
    points = {role: motion.positions[:, index] for role, index in joints.items()}
    size = (body.THIGH + body.SHIN) / limb_length(points, "thigh", "shin", "foot")
    limbs = [x for role, x in points.items() if not role.endswith(("head", "toe"))]
    rest = count_rest_frames(size * np.stack(limbs, axis=1), motion.frame_seconds)
    rest = rest if settings.t_pose is None else settings.t_pose * max(rest, 1)
    motion = motion.cut(slice(min(rest, len(motion.positions) - 2), None))

    points, rotations = _tracks(motion, joints, size)
    up = settings.up or find_up(motion, points)
    if settings.facing and AXES[settings.facing] @ AXES[up]:
        raise UsageError(f"{motion.file}: it cannot face {settings.facing} while {up} is up.")
    upright = Rotation.align_vectors([AXES["z"]], [AXES[up]])[0]
    scale = settings.scale or size
    # A given scale sets how far the body travels. The limbs keep the humanoid's size.
    further = (scale / size - 1) * between(points, "thigh")
    points = {role: upright.apply(track + further) for role, track in points.items()}
    tracks = Tracks(points, {link: upright * track for link, track in rotations.items()})
    ends = np.stack([points[body.NAMES[link]] for link in ENDS], axis=1)
    clip = Clip(nearest_poses(between(points, "thigh"), link_rotations(tracks), ends))

    forward = np.cross(across(points, "thigh").mean(0), AXES["z"])
    forward = clip.travel if np.hypot(*clip.travel) > _LEAST_TRAVEL else forward
    forward = upright.apply(AXES[settings.facing]) if settings.facing else forward
    heading = math.atan2(forward[1], forward[0])
    ahead = upright.apply(about_z(heading).apply(AXES["x"]), inverse=True)
    facts = {
        "up": up,
        "facing": max(AXES, key=lambda name: AXES[name] @ ahead),
        "scale": float(f"{scale:.4g}"),
        "t_pose": rest > 0,
        "joints": {role: motion.joints[index].name for role, index in joints.items()},
    }
    rotation = about_z(-heading) * upright
    return Retargeting(clip.turned(-heading), motion, joints, rotation, scale, facts)


def _tracks(motion: Animation, joints: dict[str, int], size: float) -> Tracks:
    """The smoothed motion at the clips' rate, in the file's axes, and `size` times as large."""
    bones = {role: joints[role] for role in ("head", "left_foot", "right_foot") if role in joints}
    for side in body.SIDES:
        # A roll bone may carry the twist, so the bone that counts is the last before the hinge.
        bones[f"{side}_arm"] = motion.joints[joints[f"{side}_forearm"]].parent
        bones[f"{side}_thigh"] = motion.joints[joints[f"{side}_shin"]].parent
    left, right = (set(motion.chain(joints[f"{side}_thigh"])) for side in body.SIDES)
    bones["pelvis"] = max(left & right, default=min(left))
    times = motion.times
    return Tracks(
        {role: smoothed(size * motion.positions[:, i], times) for role, i in joints.items()},
        {link: smoothed_rotations(motion.quaternions[:, i], times) for link, i in bones.items()},
    )
