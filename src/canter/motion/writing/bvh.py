"""Formats a skeleton's motion as the text of a BVH file."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion.clips.animation import Animation

_POSITIONS = ("xposition", "yposition", "zposition")
_ROTATIONS = ("zrotation", "xrotation", "yrotation")
_UNMOVED = 1e-4
"""A value needs no channel if it stays within this many radians, or sizes of the skeleton."""


class _Channels(NamedTuple):
    """A joint's channels in the order of the file, and their values as `[frame, channel]`."""

    names: list[str]
    values: np.ndarray


def bvh_text(motion: Animation, channels: Sequence[Sequence[str]] | None = None) -> str:
    """The BVH file of `motion`, whose first joint is its only root. The rest pose has no angles.

    `channels` are each joint's channel names, such as `zrotation`, if the skeleton came from a BVH
    file. A joint gets further channels only if it could not move as it does without them.
    """
    usual = [[] if joint.is_site else _ROTATIONS for joint in motion.joints]
    given = channels or [(*_POSITIONS, *_ROTATIONS), *usual[1:]]
    found = [_channels(motion, joint, names) for joint, names in enumerate(given)]
    lines, columns = ["HIERARCHY"], []

    def add(joint: int, depth: int) -> None:
        name = motion.joints[joint].name if channels else _distinct_name(motion, joint)
        opening = _opening(motion, joint, name, found[joint].names)
        lines.extend("\t" * depth + line for line in opening)
        columns.append(found[joint].values)
        for child in motion.children(joint):
            add(child, depth + 1)
        if not (channels or motion.children(joint) or motion.joints[joint].is_site):
            # Many programs need a site at the end of each branch.
            tip = f"\tOFFSET {_numbers(_offset(motion, joint) / 10)}"
            lines.extend("\t" * (depth + 1) + line for line in ("End Site", "{", tip, "}"))
        lines.append("\t" * depth + "}")

    add(0, 0)
    rows = np.hstack(columns)
    lines += ["MOTION", f"Frames: {len(rows)}", f"Frame Time: {motion.frame_seconds:.7f}"]
    return "\n".join([*lines, *map(_numbers, rows), ""])


def _opening(motion: Animation, index: int, name: str, channels: list[str]) -> Iterator[str]:
    joint = motion.joints[index]
    yield "End Site" if joint.is_site else f"{'JOINT' if index else 'ROOT'} {name}"
    yield from ("{", f"\tOFFSET {_numbers(_offset(motion, index))}")
    if not joint.is_site:
        yield " ".join([f"\tCHANNELS {len(channels)}", *map(str.title, channels)])


def _distinct_name(motion: Animation, joint: int) -> str:
    """The name of a joint from another format, which allows any characters and also repeats."""
    name = motion.joints[joint].name
    is_repeat = any(other.name == name for other in motion.joints[:joint])
    return re.sub(r"[{}\r\n]", "_", name) + f".{joint}" * is_repeat


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:z.6f}" for value in values.tolist())


def _offset(motion: Animation, joint: int) -> np.ndarray:
    parent = motion.joints[joint].parent
    return motion.rest_positions[joint] - (motion.rest_positions[parent] if parent >= 0 else 0)


def _channels(motion: Animation, joint: int, given: Sequence[str]) -> _Channels:
    """The values of a joint's `given` channels, and of any others that it needs."""

    def from_rest(index: int) -> Rotation:
        return motion.rotations(index) * Rotation.from_quat(motion.rest_quaternions[index]).inv()

    place, turn = motion.positions[:, joint], from_rest(joint)
    if motion.joints[joint].is_site:
        return _Channels([], place[:, :0])
    if (parent := motion.joints[joint].parent) >= 0:
        back = from_rest(parent).inv()
        place, turn = back.apply(place - motion.positions[:, parent]), back * turn
    turns = [name for name in dict.fromkeys([*given, *_ROTATIONS]) if name in _ROTATIONS]
    angles = _euler_angles(turn, "".join(name[0] for name in turns).upper())
    values = dict(zip([*_POSITIONS, *turns], np.hstack([place, np.degrees(angles)]).T, strict=True))
    strays = (place - _offset(motion, joint)) / np.ptp(motion.positions[0], axis=0).max()
    is_used = np.abs(np.hstack([strays, angles])).max(0) > _UNMOVED
    lacking = {name for name, used in zip(values, is_used, strict=True) if used} - set(given)
    # Some programs read a joint's position or rotation only if it has all three channels.
    moves = [name for name in _POSITIONS if name not in given and lacking & set(_POSITIONS)]
    names = [*moves, *given, *(x for x in turns if x not in given and lacking & set(turns))]
    return _Channels(names, np.reshape([values[name] for name in names], (-1, len(place))).T)


def _euler_angles(rotations: Rotation, order: str) -> np.ndarray:
    """Euler angles `[frame, 3]` without the jumps that an animation editor would play through.

    A rotation has two sets of angles. Each frame takes the set that is nearer to the frame before.
    """
    angles = rotations.as_euler(order, suppress_warnings=True)
    others = angles * [1, -1, 1] + np.pi
    stay, switch = (np.cos(each[1:] - angles[:-1]).sum(1) for each in (angles, others))
    is_other = np.cumsum([0, *(switch > stay)]) % 2 == 1
    angles = np.where(is_other[:, None], others, angles)
    return np.unwrap(angles, axis=0)
