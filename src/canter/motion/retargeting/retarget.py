"""Retargets the motion of any human skeleton to the humanoid."""

import math
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.motion import body
from canter.motion.clips.animation import Animation
from canter.motion.clips.clip import RATE, Clip
from canter.motion.clips.settings import ClipSettings
from canter.motion.kinematics import about_z
from canter.motion.retargeting.fitting import nearest_poses
from canter.motion.retargeting.link_rotations import link_rotations
from canter.motion.retargeting.residuals import ENDS
from canter.motion.retargeting.rest_frames import count_rest_frames
from canter.motion.retargeting.skeletons import match_joints
from canter.motion.retargeting.tracks import (
    ARM,
    Points,
    Tracks,
    across,
    between,
    leg_length,
    length,
    role_tracks,
    smoothed,
    smoothed_rotations,
)
from canter.motion.retargeting.treadmill import missing_velocity
from canter.motion.retargeting.up_axis import AXES, find_up

_LEAST_TRAVEL, _LONGEST_ARM = 0.5, 0.62
_SAME_RATE = 0.005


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
    velocity: tuple[float, ...] = (0, 0, 0)
    """The velocity in the clip's world that was added to a motion made on the spot."""


def retarget(motion: Animation, settings: ClipSettings) -> Retargeting:
    """Find the humanoid's poses that follow `motion`."""
    joints = match_joints(motion, settings.joints)
    motion, has_rest = _without_rest(motion, joints, settings.t_pose)
    points, rotations, _ = role_tracks(motion, joints)
    size, times = (body.THIGH + body.SHIN) / leg_length(points), _nominal_times(motion)
    points = {role: smoothed(size * track, times) for role, track in points.items()}
    up = settings.up or find_up(motion, points)
    if settings.facing and AXES[settings.facing] @ AXES[up]:
        raise UsageError(f"{motion.file}: it cannot face {settings.facing} while {up} is up.")
    upright = Rotation.align_vectors([AXES["z"]], [AXES[up]])[0]
    points = {role: upright.apply(track) for role, track in points.items()}
    rotations = {link: upright * smoothed_rotations(x, times) for link, x in rotations.items()}

    # A given scale sets how far the body travels. The limbs keep the humanoid's size.
    scale, hips, velocity = (
        settings.scale or size,
        between(points, "thigh"),
        missing_velocity(points),
    )
    further = (scale / size - 1) * hips + np.outer(np.arange(len(hips)) / RATE, velocity)
    points = {role: track + further for role, track in points.items()}
    local = link_rotations(Tracks(points, rotations))
    clip = Clip(nearest_poses(hips + further, local, _ends(points)))

    forward = np.cross(across(points, "thigh").mean(0), AXES["z"])
    forward = clip.travel if np.hypot(*clip.travel) > _LEAST_TRAVEL else forward
    forward = upright.apply(AXES[settings.facing]) if settings.facing else forward
    turn = about_z(heading := -math.atan2(forward[1], forward[0]))
    ahead = (turn * upright).apply(AXES["x"], inverse=True)
    facts: Values = {
        "up": up,
        "facing": max(AXES, key=lambda name: AXES[name] @ ahead),
        "scale": float(f"{scale:.4g}"),
        "t_pose": has_rest,
        **({"added_speed": round(math.hypot(*velocity), 2)} if velocity.any() else {}),
        "joints": {role: motion.joints[index].name for role, index in joints.items()},
    }
    clip, velocity = clip.turned(heading), turn.apply(velocity)
    return Retargeting(clip, motion, joints, turn * upright, scale, facts, tuple(velocity))


def _nominal_times(motion: Animation) -> np.ndarray:
    """The times of the frames, at a whole number of frames a second if the rate is nearly one.

    Converters turn 119.88 into 120, and BVH files round 1/120 s to 0.0083. Neither should change
    a clip's length.
    """
    rate = 1 / motion.frame_seconds
    is_whole = math.isclose(rate, round(rate), rel_tol=_SAME_RATE)
    return np.arange(len(motion.positions)) / (round(rate) if is_whole else rate)


def _ends(points: Points) -> np.ndarray:
    """`[frame, 4, 3]`: where the humanoid's ankles and hands should be."""
    ends = {name: points[name] for name in (body.NAMES[link] for link in ENDS)}
    for arm, forearm, hand in ([f"{side}_{part}" for part in ARM] for side in body.SIDES):
        # Reaching for the hands of a cartoon's far longer arms would keep the elbows straight.
        share = _LONGEST_ARM / (length(points, arm, forearm) + length(points, forearm, hand))
        ends[hand] = points[arm] + min(share, 1) * (points[hand] - points[arm])
    return np.stack(list(ends.values()), axis=1)


def _without_rest(
    motion: Animation, joints: dict[str, int], t_pose: bool | None
) -> tuple[Animation, bool]:
    """`motion` without its leading rest frames, and whether it had any."""
    points = role_tracks(motion, joints).points
    size = (body.THIGH + body.SHIN) / leg_length(points)
    count = count_rest_frames({role: size * x for role, x in points.items()}, motion.frame_seconds)
    count = count if t_pose is None else t_pose * max(count, 1)
    return motion.cut(slice(min(count, len(motion.positions) - 2), None)), count > 0
