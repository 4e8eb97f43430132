"""Works out how each of the humanoid's links should be turned to follow another skeleton.

Skeletons differ in their rest poses and joint axes, so angles cannot be copied. A bone's direction
comes from the positions of its joints. A joint's own rotation is used only after a constant
correction, which is estimated from the motion. The spine's joints are not used at all, since every
rig has them somewhere else.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.clip import RATE
from canter.motion.kinematics import about_z
from canter.motion.retargeting.tracks import Points, Tracks, across, between, fade, unit

_FORWARD, _LEFT, _UP = np.eye(3)
_WAIST = np.array(body.LINKS[body.NAMES.index("chest")].joint)
_SHOULDERS = np.multiply(body.LINKS[body.NAMES.index("left_arm")].joint, [1, 0, 1])
"""The midpoint of the humanoid's shoulders, relative to its waist. It is a little behind it."""
_STRAIGHT = 0.3
"""A limb counts as nearly straight if the sine of its bend is below this.

Its hinge axis then comes mostly from the axis's average over the clip.
"""
_FLATTEST = 0.1, 0.25
"""Between these shares of its lowest and slowest frames, a foot stops counting as flat."""
_TOE_SLOPE = 0.4
"""The usual angle by which the line from the ankle to the toes points below a level sole."""


def link_rotations(tracks: Tracks) -> np.ndarray:
    """Each link's rotation in its parent's frame, as `[frame, link, 3, 3]`.

    `tracks` are in the humanoid's metres, with Z up.
    """
    points, rotations, _ = tracks
    pelvis, chest = _trunk(points, rotations["pelvis"])
    head = rotations.get("head", chest)
    world = {"pelvis": pelvis, "chest": chest, "head": head * (head.inv() * chest).mean()}
    for side in body.SIDES:
        arm, forearm, hand, thigh, shin, foot = (
            f"{side}_{part}" for part in ("arm", "forearm", "hand", "thigh", "shin", "foot")
        )
        joints = [points[x] for x in (arm, forearm, hand)]
        world[arm], world[forearm] = _limb(joints, rotations[arm], chest, 1)
        joints = [points[x] for x in (thigh, shin, foot)]
        world[thigh], world[shin] = _limb(joints, rotations[thigh], pelvis, -1)
        world[hand], world[foot] = world[forearm], _sole(points, side, rotations[foot], world[shin])
    matrices = np.stack([world[name].as_matrix() for name in body.NAMES], axis=1)
    matrices[:, 1:] = matrices[:, body.PARENTS[1:]].mT @ matrices[:, 1:]
    return matrices


def _trunk(points: Points, rotation: Rotation) -> tuple[Rotation, Rotation]:
    """The world rotations of the pelvis and the chest. `rotation` is that of the file's pelvis.

    The pelvis tilts as `rotation` does, and its usual tilt is that of a straight back. The chest
    then points from the humanoid's waist to the shoulders.
    """
    rise, hips = between(points, "arm") - between(points, "thigh"), unit(across(points, "thigh"))
    straight = _frame(rise, hips) * _frame(_WAIST + _SHOULDERS, _LEFT).inv()
    usual = unit(np.median(rotation.apply(straight.apply(_UP), inverse=True), axis=0))
    # In a few rigs, the joint above both legs is a fixed root that does not turn with the hips.
    is_carried = np.linalg.norm(rotation.apply(hips, inverse=True).mean(0)) > 0.97
    up = rotation.apply(usual) if is_carried else straight.apply(_UP)
    pelvis = _frame(up - np.vecdot(up, hips)[:, None] * hips, hips)
    size = np.quantile(np.linalg.norm(rise, axis=1), 0.9) / np.linalg.norm(_WAIST + _SHOULDERS)
    chest = _frame(rise - size * pelvis.apply(_WAIST), across(points, "arm"))
    return pelvis, chest * _frame(_SHOULDERS, _LEFT).inv()


def _limb(
    joints: list[np.ndarray], rotation: Rotation, trunk: Rotation, flexion: int
) -> tuple[Rotation, Rotation]:
    """The world rotations of a limb's upper and lower link.

    `joints` are the positions of the limb's three joints, from the trunk outwards. `rotation` is
    the upper bone's rotation in the file. `flexion` is the sign of a bend: 1 for an elbow, and -1
    for a knee.
    """
    upper, lower = unit(joints[1] - joints[0]), unit(joints[2] - joints[1])
    normal = -flexion * np.cross(upper, lower)
    # A limb that never bends gets the axis that it would have if it were raised with no twist.
    halfway, left = unit(upper - trunk.apply(_UP)), trunk.apply(_LEFT)
    untwisted = left - 2 * np.vecdot(left, halfway)[:, None] * halfway
    votes = normal * np.linalg.norm(normal, axis=1, keepdims=True) + 0.01 * untwisted
    usual = rotation.apply(unit(rotation.apply(votes, inverse=True).mean(0)))
    frame = _frame(-upper, normal + _STRAIGHT * usual)
    return frame, _frame(-lower, frame.apply(_LEFT))


def _sole(points: Points, side: str, rotation: Rotation, shin: Rotation) -> Rotation:
    """The world rotation of a foot: `rotation`, which is the file's, times a constant correction.

    The correction makes the foot level where it is lowest and slowest under an upright shin. A foot
    that never stands gets the correction that its toes suggest, or else that of a relaxed ankle.
    """
    ankle, relaxed = points[f"{side}_foot"], shin
    if f"{side}_toe" in points:
        ahead = unit(points[f"{side}_toe"] - ankle + 1e-3 * shin.apply(_FORWARD))
        left = unit(np.cross(np.cross(ahead, shin.apply(_LEFT)), ahead))
        relaxed = _frame(np.cross(ahead, left), left) * Rotation.from_rotvec(-_TOE_SLOPE * _LEFT)
    floor = np.min([track[:, 2] for track in points.values()], axis=0)
    stands = fade(shin.apply(_UP)[:, 2], 0.75, 0.55) * fade(ankle[:, 2] - floor, 0.15, 0.25)
    unrest = ankle[:, 2] + 0.05 * RATE * np.linalg.norm(np.gradient(ankle, axis=0), axis=1)
    if stands.any():
        full, none = np.quantile(unrest[stands > 0], _FLATTEST)
        stands *= fade(unrest, full, none + 0.005)
    forward = np.cross(relaxed.apply(_LEFT), _UP) if relaxed is shin else ahead
    level = about_z(np.arctan2(forward[:, 1], forward[:, 0]))
    votes = Rotation.concatenate([rotation.inv() * level, rotation.inv() * relaxed])
    return rotation * votes.mean(np.append(stands, np.full(len(stands), 0.02 / len(stands))))


def _frame(up: np.ndarray, left: np.ndarray) -> Rotation:
    """The rotation with its Z along `up`, and its Y as near to `left` as that allows."""
    # The tiny added vectors keep the result defined if the inputs are zero or parallel.
    z = unit(up + 1e-9 * np.array([1, 2, 5]))
    x = unit(np.cross(left + 1e-9 * np.array([3, 7, 1]), z))
    return Rotation.from_matrix(np.stack([x, np.cross(z, x), z], axis=-1))
