"""`Rig`: a skeleton's motion that is edited in world coordinates, one joint at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.interpolate import make_interp_spline
from scipy.spatial.transform import Rotation, Slerp

from canter.motion.clips.animation import Animation


@dataclass
class Rig:
    """Where a skeleton's joints are in each frame. An edit of a joint takes its subtree along."""

    parents: list[int]
    """-1 for a root. A parent may come after its children."""
    positions: list[np.ndarray]
    """For each joint, `[frame, 3]`."""
    rotations: list[Rotation]

    @classmethod
    def of(cls, motion: Animation, *, at_rest: bool = False) -> Self:
        """`motion` as it is. At rest, the arrays have no axis of frames."""
        positions = motion.rest_positions if at_rest else motion.positions.swapaxes(0, 1)
        quaternions = motion.rest_quaternions if at_rest else motion.quaternions.swapaxes(0, 1)
        parents = [joint.parent for joint in motion.joints]
        return cls(parents, list(positions), list(map(Rotation.from_quat, quaternions)))

    @classmethod
    def sampled(cls, motion: Animation, times: np.ndarray, turn: Rotation, scale: float) -> Self:
        """`motion` at `times`, turned and scaled about the origin.

        Each joint is interpolated in its parent's frame, so that bones keep their lengths.
        """
        rig = cls.of(motion)
        rig.positions = [scale * turn.apply(track) for track in rig.positions]
        rig.rotations = [turn * track for track in rig.rotations]
        local = [rig.seen_from(parent, joint) for joint, parent in enumerate(rig.parents)]
        offsets = [make_interp_spline(motion.times, offset, k=1)(times) for offset, _ in local]
        turns = [Slerp(motion.times, rotation)(times) for _, rotation in local]
        return cls.from_local(rig.parents, offsets, turns)

    @classmethod
    def from_local(
        cls, parents: list[int], offsets: Sequence[np.ndarray], turns: Sequence[Rotation]
    ) -> Self:
        """Forward kinematics, from each joint's position and rotation in its parent's frame."""
        rig = cls(parents, list(offsets), list(turns))
        for joint in rig.subtree(-1)[1:]:
            if (parent := parents[joint]) >= 0:
                above = rig.rotations[parent]
                rig.positions[joint] = rig.positions[parent] + above.apply(offsets[joint])
                rig.rotations[joint] = above * turns[joint]
        return rig

    def subtree(self, joint: int) -> list[int]:
        """`joint` and all the joints below it, each after its parent."""
        found = [joint]
        for above in found:
            found += [index for index, parent in enumerate(self.parents) if parent == above]
        return found

    def seen_from(self, base: int, joint: int) -> tuple[np.ndarray, Rotation]:
        """The position and rotation of `joint` in the frame of `base`, where -1 is the world."""
        if base < 0:
            return self.positions[joint], self.rotations[joint]
        back = self.rotations[base].inv()
        offset = self.positions[joint] - self.positions[base]
        return back.apply(offset), back * self.rotations[joint]

    def move(self, joint: int, shift: np.ndarray) -> None:
        for each in self.subtree(joint):
            self.positions[each] = self.positions[each] + shift

    def turn(self, joint: int, turn: Rotation) -> None:
        """Turn `joint` about its own position. `turn` is in world coordinates."""
        pivot = self.positions[joint]
        for each in self.subtree(joint):
            self.positions[each] = pivot + turn.apply(self.positions[each] - pivot)
            self.rotations[each] = turn * self.rotations[each]

    def orient(self, joints: Sequence[int], rotation: Rotation) -> None:
        """Give the last of a chain of `joints` this world rotation. All turn by an equal share."""
        share = (rotation * self.rotations[joints[-1]].inv()).as_rotvec() / len(joints)
        for joint in joints:
            self.turn(joint, Rotation.from_rotvec(share))


def shortest_turn(start: np.ndarray, end: np.ndarray) -> Rotation:
    """For each frame, the smallest rotation that turns the vector `start` towards `end`."""
    lengths = np.linalg.norm(start, axis=-1) * np.linalg.norm(end, axis=-1)
    halfway = lengths + np.vecdot(start, end) + 1e-12
    return Rotation.from_quat(np.column_stack([np.cross(start, end), halfway]))


def continuous(quaternions: np.ndarray) -> np.ndarray:
    """The same rotations `[frame, 4]`, each with the sign that is nearer to the frame before."""
    flips = np.where(np.vecdot(quaternions[1:], quaternions[:-1]) < 0, -1, 1)
    return quaternions * np.cumprod([1, *flips])[:, None]


def smoothed(rotations: Rotation, frames: float) -> Rotation:
    """`rotations` after a Gaussian filter whose standard deviation is `frames`."""
    quaternions = continuous(rotations.as_quat())
    return Rotation.from_quat(ndimage.gaussian_filter1d(quaternions, frames, 0, mode="nearest"))
