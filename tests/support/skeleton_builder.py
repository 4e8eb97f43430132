"""Skeletons of many shapes that perform the humanoid's motions, and some such motions."""

from pathlib import Path

import numpy as np
from clip_files import Y_UP, turns
from scipy.spatial.transform import Rotation

from canter.motion import Clip, body
from canter.motion.clips.animation import Animation, Joint
from canter.motion.clips.settings import ClipSettings
from canter.motion.kinematics import place
from canter.motion.retargeting.retarget import retarget

NAMES = {"pelvis": "Hips", "chest": "Spine", "head": "Head", "arm": "Arm", "forearm": "ForeArm",
         "hand": "Hand", "thigh": "UpLeg", "shin": "Leg", "foot": "Foot"}  # fmt: skip
Z_UP = Rotation.identity()


class Skeleton:
    """The humanoid's own joints performing `clip`, to which others can be added."""

    def __init__(self, clip, offsets=()):
        local, offsets = turns(clip.poses), dict(offsets)
        self.parents, self.sites = {"pelvis": None}, set()
        self.places, self.turns = {"pelvis": clip.poses[:, :3].copy()}, {"pelvis": local[0]}
        for link, turn in zip(body.LINKS[1:], local[1:], strict=True):
            self.add(link.name, link.parent, offsets.get(link.name, link.joint), turn)

    def add(self, name, parent, offset, turn=None):
        above = self.turns[parent]
        self.parents[name], self.turns[name] = parent, above if turn is None else above * turn
        self.places[name] = self.places[parent] + above.apply(offset)
        return name

    def add_chain(self, name, parent, *offsets, wag=0):
        swing = wag * np.sin(np.arange(len(self.places[parent])) / 3)
        for number, offset in enumerate(offsets):
            turn = Rotation.from_rotvec(np.outer(swing, [0, 1, 0]))
            parent = self.add(f"{name}{number}", parent, offset, turn)

    def insert(self, name, child, offset):
        """Put a joint between `child` and its parent, which leaves `child` where it is."""
        self.parents[child] = self.add(name, self.parents[child], offset)

    def add_root(self, name, place=(0, 0, 0)):
        count = len(self.places["pelvis"])
        self.parents[name], self.turns[name] = None, Rotation.identity(count)
        self.places[name] = np.tile(np.array(place, float), (count, 1))
        return name

    def animation(self, world=Y_UP, *, named=True, odd_axes=False, up=None):
        """In centimetres. Without names, the joints are numbered, and siblings are shuffled."""
        rng, order = np.random.default_rng(0), [None]
        for parent in order:
            children = [name for name, above in self.parents.items() if above == parent]
            order += children if named else rng.permutation(children).tolist()
        self.order = order = order[1:]
        joints = [
            Joint(
                usual_name(name) if named else f"j{number}",
                order.index(self.parents[name]) if self.parents[name] else -1,
                name in self.sites,
            )
            for number, name in enumerate(order)
        ]
        axes = Rotation.random(len(order), rng=1) if odd_axes else Rotation.identity(len(order))
        places = np.stack([100 * world.apply(self.places[name]) for name in order], axis=1)
        quaternions = [(world * self.turns[x] * axes[i]).as_quat() for i, x in enumerate(order)]
        quaternions = np.stack(quaternions, axis=1)
        return Animation(
            Path("take"), joints, 1 / 30, places, quaternions, places[0], quaternions[0], up
        )


def usual_name(link):
    side, _, part = link.rpartition("_")
    return side.title() + NAMES.get(part, part)


def retargeted(animation, **settings):
    return retarget(animation, ClipSettings(path="take", **settings))


def motion(count=30, *, pitch=0, roll=0, speed=0, **angles):
    """A clip on the floor. An angle's key is a link, or a part for both sides, and a hinge."""
    poses = np.zeros((count, body.POSE_SIZE))
    poses[:, 0] = speed * np.arange(count) / 30
    tilts = np.column_stack([np.broadcast_to(x, count) for x in (roll, pitch)])
    poses[:, 3:7] = Rotation.from_euler("XY", tilts).as_quat(scalar_first=True)
    angles = {"shin0": -0.2, "forearm0": 0.3, "arm1": 0.2} | angles
    for column, (link, axis) in enumerate(zip(body.HINGE_LINKS, body.HINGE_AXES, strict=True), 7):
        side, _, part = body.NAMES[link].rpartition("_")
        mirror = -1 if side == "right" and axis else 1
        poses[:, column] = angles.get(
            f"{side}_{part}{axis}", mirror * angles.get(f"{part}{axis}", 0)
        )
    poses[:, 2] -= place(poses).clearances.min(1)
    return Clip(poses)
