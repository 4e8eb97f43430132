"""Keeps the humanoid's contacts with the ground on a skeleton that has other proportions.

Copied rotations alone would make that skeleton's feet slide, sink or hover. Z is up, and lengths
are in the humanoid's metres.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage
from scipy.linalg import solveh_banded
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.posing import Rig, shortest_turn
from canter.motion.kinematics import place
from canter.motion.retargeting.tracks import ARM, LEG
from canter.motion.writing.humanoid_skeleton import ANKLE_HEIGHT, NamedLinks, named_links

_TOUCHING, _FREE = 0.01, 0.04
"""A link is planted below the first of these heights, and is left alone above the second."""
_FIRMNESS = 1e4
"""The cost of a planted link's error, where a correction of the same size costs 1."""
_SMOOTHNESS = 4.0
"""The cost of a correction's change between frames. It fades in over the square root, in frames."""
_EASE_FRAMES = 2
_TOE_LENGTH = 0.09
_LONGEST_HAND = 0.25
"""A joint that is further than this from the wrist holds a prop, and is not a finger."""
_FORWARD, _LEFT, _UP = np.eye(3)
LIMBS = {
    f"{side}_{parts[-1]}": [f"{side}_{part}" for part in parts]
    for parts in (LEG, ARM)
    for side in body.SIDES
}
"""By the hand or the foot: the three roles of its limb, from the trunk outwards."""


class Foot(NamedTuple):
    """How a skeleton's foot stands on the sole of the humanoid's foot."""

    correction: Rotation
    """The foot joint's rotation, in the frame of the humanoid's foot."""
    lift: float
    """How much higher above the sole its ankle is than the humanoid's."""
    toe_axis: np.ndarray | None
    """The direction that is forward when the foot stands flat, in the toe joint's own frame."""


class Floor(NamedTuple):
    """The height of the floor under a source, and its feet by role."""

    height: float
    feet: dict[str, Foot]

    @classmethod
    def fitted(cls, rig: Rig, joints: Mapping[str, int], poses: np.ndarray) -> Self:
        """Compare a source's `rig` with the humanoid's `poses` that were retargeted from it."""
        links, contacts = named_links(poses), _contacts(poses)
        feet, heights, weights = {}, [], []
        for side in body.SIDES:
            name, toe = f"{side}_foot", joints.get(f"{side}_toe")
            ankle, sole = joints[name], links.rotations[name]
            # The frames in which the foot stands flat count most, but a clip may have none.
            weight = contacts[name] * sole.apply(_UP)[:, 2].clip(0) ** 50 + 1e-4
            correction = (sole.inv() * rig.rotations[ankle]).mean(weight)
            below = [rig.seen_from(ankle, joint)[0] for joint in rig.subtree(ankle)]
            depth = -correction.apply(np.average(below, axis=1, weights=weight))[:, 2].min()
            axis = None
            if toe is not None:
                flat_toe = correction * rig.seen_from(ankle, toe)[1].mean(weight)
                axis = flat_toe.apply(_FORWARD, inverse=True)
            feet[name] = Foot(correction, max(depth - ANKLE_HEIGHT, 0), axis)
            above = links.positions[name] + sole.apply(feet[name].lift * _UP)
            heights.append((rig.positions[ankle] - above)[:, 2])
            weights.append(weight)
        height = np.quantile(heights, 0.5, weights=np.array(weights), method="inverted_cdf")
        return cls(float(height), feet)


def keep_contacts(
    rig: Rig, root: int, joints: Mapping[str, int], poses: np.ndarray, floor: Floor
) -> None:
    """Edit `rig`, which follows the humanoid's `poses`, so that it touches the floor as they do.

    A planted hand or foot gets the humanoid's height, and moves along the ground only if the
    humanoid's does. The joint `root` rises or sinks to help, so that knees need to bend little.
    """
    links, contacts = named_links(poses), _contacts(poses)
    limbs = {end: [joints[role] for role in roles] for end, roles in LIMBS.items()}
    errors = {x: _anchor(rig, joints, x, links, floor) - rig.positions[joints[x]] for x in limbs}
    # Only an upright limb is lengthened or shortened by the body's height.
    weights = np.array([contacts[end] * _slope(rig, limb) ** 2 for end, limb in limbs.items()])
    heights = np.array([error[:, 2] for error in errors.values()])
    rise = np.outer(_eased((weights * heights).sum(0)) / (_eased(weights.sum(0)) + 0.05), _UP)
    rig.move(root, rise)
    targets = {
        end: rig.positions[limb[-1]] + _correction(errors[end] - rise, contacts[end])
        for end, limb in limbs.items()
    }
    drops = [contacts[end] * _drop(rig, limb, targets[end]) for end, limb in limbs.items()]
    rig.move(root, -np.outer(_envelope(np.max(drops, axis=0)), _UP))
    for end, limb in limbs.items():
        _reach(rig, limb, targets[end], hinge_axis(links, end), _envelope(contacts[end]))
    for name, foot in floor.feet.items():
        if foot.toe_axis is not None:
            toe = joints[name.replace("foot", "toe")]
            _bend_toe(rig, toe, foot.toe_axis, links.rotations[name], floor.height)


def hinge_axis(links: NamedLinks, end: str) -> np.ndarray:
    """The axis `[frame, 3]` about which the elbow or the knee above a hand or foot bends."""
    return links.rotations[LIMBS[end][0]].apply(_LEFT if end.endswith("foot") else -_LEFT)


def bend_of(rig: Rig, limb: list[int], hinge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sine and the cosine of a limb's bend about `hinge`, times the lengths of its two bones.

    Only the parts of the bones at right angles to the hinge count.
    """
    upper, lower = np.diff([rig.positions[joint] for joint in limb], axis=0)
    along = np.vecdot(upper, hinge) * np.vecdot(lower, hinge)
    return np.vecdot(np.cross(upper, lower), hinge), np.vecdot(upper, lower) - along


def _contacts(poses: np.ndarray) -> dict[str, np.ndarray]:
    """For each hand and foot, how firmly it is planted in each frame, from 0 to 1."""
    shares = np.interp(place(poses).clearances, [_TOUCHING, _FREE], [1, 0]) ** 3
    return {end: shares[:, body.NAMES.index(end)] for end in LIMBS}


def _anchor(
    rig: Rig, joints: Mapping[str, int], end: str, links: NamedLinks, floor: Floor
) -> np.ndarray:
    """Where a wrist or an ankle would be, if it were fixed to the humanoid's hand or foot."""
    anchor = links.positions[end] + floor.height * _UP
    if foot := floor.feet.get(end):
        anchor += links.rotations[end].apply(foot.lift * _UP)
    # Fingers, or the ball of a foot that is longer than the humanoid's, must clear the floor too.
    own = joints[end]
    tips = [own, joints.get(end.replace("foot", "toe"), own)] if foot else rig.subtree(own)
    offsets = np.array([rig.positions[tip] - rig.positions[own] for tip in tips])
    is_near = np.linalg.norm(offsets, axis=-1).max(1) < _LONGEST_HAND
    anchor[:, 2] = np.maximum(anchor[:, 2], floor.height - offsets[is_near, :, 2].min(0))
    return anchor


def _correction(errors: np.ndarray, contact: np.ndarray) -> np.ndarray:
    """The smallest smooth shift `[frame, 3]` that keeps a hand or foot to its anchor when planted.

    `errors` lead from it to the anchor. The height is made right. Along the ground, the error is
    only held constant, so that the skeleton keeps its own width of stance.
    """
    held = _FIRMNESS * contact[1:] * contact[:-1]
    pulls = -np.diff(held[:, None] * np.diff(errors[:, :2], axis=0), axis=0, prepend=0, append=0)
    level = _solve(np.ones(len(errors)), _SMOOTHNESS + held, pulls)
    firm = _FIRMNESS * contact**2
    height = _solve(1 + firm, np.full(len(held), _SMOOTHNESS), firm * errors[:, 2])
    return np.column_stack([level, height])


def _solve(own: np.ndarray, between: np.ndarray, pulls: np.ndarray) -> np.ndarray:
    """The `x` that minimises the sum of `own x^2 + between diff(x)^2 - 2 pulls x`."""
    before, after = np.pad(between, (1, 0)), np.pad(between, (0, 1))
    return solveh_banded([-before, own + before + after], pulls)


def _eased(values: np.ndarray, frames: int = _EASE_FRAMES) -> np.ndarray:
    return ndimage.gaussian_filter1d(values, frames, mode="nearest", radius=2 * frames)


def _envelope(values: np.ndarray) -> np.ndarray:
    """A smooth curve that is nowhere below `values`."""
    return _eased(ndimage.maximum_filter1d(values, 4 * _EASE_FRAMES + 1))


def _slope(rig: Rig, limb: list[int]) -> np.ndarray:
    """1 where a limb reaches straight down, and 0 where it is level or raised."""
    line = rig.positions[limb[0]] - rig.positions[limb[-1]]
    return (line[:, 2] / (np.linalg.norm(line, axis=1) + 1e-9)).clip(0)


def _drop(rig: Rig, limb: list[int], target: np.ndarray) -> np.ndarray:
    """How far the body has to sink for a limb to reach `target`. It is 0 for a level limb."""
    points = np.array([rig.positions[joint] for joint in limb])
    length = np.linalg.norm(np.diff(points, axis=0), axis=-1).sum(0)
    lacking, slope = np.linalg.norm(target - points[0], axis=1) - length, _slope(rig, limb)
    return lacking.clip(0) * slope / np.maximum(slope**2, 0.5)


def _reach(
    rig: Rig, limb: list[int], target: np.ndarray, hinge: np.ndarray, share: np.ndarray
) -> None:
    """Two-bone inverse kinematics: bring a limb's last joint to `target` without turning it.

    The middle joint bends about `hinge`, by `share` of what is needed.
    """
    top, end, rotation = rig.positions[limb[0]], rig.positions[limb[-1]], rig.rotations[limb[-1]]
    sin, cos = bend_of(rig, limb, hinge)
    # The law of cosines.
    growth = np.square(target - top).sum(1) - np.square(end - top).sum(1)
    wanted = np.arccos(((cos + growth / 2) / (np.hypot(cos, sin) + 1e-12)).clip(-1, 1))
    bend = (wanted - np.arctan2(sin, cos) + np.pi) % (2 * np.pi) - np.pi
    rig.turn(limb[1], Rotation.from_rotvec((share * bend)[:, None] * hinge))
    rig.turn(limb[0], shortest_turn(rig.positions[limb[-1]] - top, target - top))
    rig.orient(limb[-1:], rotation)


def _bend_toe(rig: Rig, toe: int, axis: np.ndarray, sole: Rotation, height: float) -> None:
    """Turn a toe up as far as is needed to keep its tip out of the floor, as on tiptoe."""
    lowest = np.arcsin(((height - rig.positions[toe][:, 2]) / _TOE_LENGTH).clip(-1, 0))
    lacking = (lowest - np.arcsin(rig.rotations[toe].apply(axis)[:, 2].clip(-1, 1))).clip(0)
    # A foot that lies on its side or its back would not get clear of the floor this way.
    lacking *= np.interp(sole.apply(_UP)[:, 2], [-0.2, 0.2], [0, 1])
    bends = _eased(lacking, 1)[:, None] * sole.apply(-_LEFT)
    rig.turn(toe, Rotation.from_rotvec(bends))
