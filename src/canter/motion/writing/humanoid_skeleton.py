"""The humanoid as a skeleton like a file's: its joints in the world, under the usual names."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.animation import Animation, Joint
from canter.motion.clips.clip import RATE, Clip
from canter.motion.kinematics import link_frames

Y_UP = Rotation.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
"""Turns the humanoid's axes into glTF's, which are also usual in BVH: Y up, and facing +Z."""
ANKLE_HEIGHT = body.LINKS[body.FEET[0]].half[2] - body.LINKS[body.FEET[0]].centre[2]
_NAMES = {
    "pelvis": "Hips", "chest": "Spine", "head": "Neck", "arm": "Arm", "forearm": "ForeArm",
    "hand": "Hand", "thigh": "UpLeg", "shin": "Leg", "foot": "Foot",
}  # fmt: skip
_TIPS = {"head": (0, 0, 0.2775), "hand": (0, 0, -0.04), "foot": (0.1335, 0, -ANKLE_HEIGHT)}


class NamedLinks(NamedTuple):
    """Each link's joint position `[frame, 3]` and orientation in the world, by the link's name."""

    positions: dict[str, np.ndarray]
    rotations: dict[str, Rotation]


def named_links(poses: np.ndarray) -> NamedLinks:
    """Where the links are in `poses[frame, 35]`."""
    joints, matrices = (each.swapaxes(0, 1) for each in link_frames(poses))
    rotations = map(Rotation.from_matrix, matrices)
    return NamedLinks(*(dict(zip(body.NAMES, x, strict=True)) for x in (joints, rotations)))


def humanoid_animation(clip: Clip) -> Animation:
    """`clip` on the humanoid's own skeleton, in metres and with `Y_UP`'s axes.

    At rest the pelvis is at the origin, and the arms hang down. Apart from the sites, the joints
    are in the order of `body.LINKS`.
    """
    frames, joints = named_links(clip.poses), list[Joint]()
    indices: dict[str | None, int] = {None: -1}
    positions, rotations, rest = (list[np.ndarray]() for _ in range(3))
    for link in body.LINKS:
        side, _, part = link.name.rpartition("_")
        parent, indices[link.name] = indices[link.parent], len(joints)
        position, rotation = frames.positions[link.name], frames.rotations[link.name]
        joints.append(Joint(side.title() + _NAMES[part], parent))
        positions.append(position)
        rest.append(rest[parent] + link.joint if link.parent else np.zeros(3))
        if part in _TIPS:
            joints.append(Joint("Site", indices[link.name], is_site=True))
            positions.append(position + rotation.apply(_TIPS[part]))
            rest.append(rest[-1] + _TIPS[part])
        rotations += [(Y_UP * rotation * Y_UP.inv()).as_quat()] * (len(joints) - len(rotations))
    return Animation(
        Path("humanoid"),
        joints,
        1 / RATE,
        np.stack([Y_UP.apply(track) for track in positions], axis=1),
        np.stack(rotations, axis=1),
        Y_UP.apply(rest),
        Rotation.identity(len(joints)).as_quat(),
        up="y",
    )
