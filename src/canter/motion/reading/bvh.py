"""Reads BVH motion-capture files, keeping their own units, axes and joint names."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.motion.clips.animation import Animation, Joint
from canter.motion.clips.settings import ClipSettings
from canter.motion.reading.files import (
    LONGEST_FRAME,
    MAX_DEPTH,
    MAX_FRAMES,
    MAX_JOINTS,
    MAX_NUMBER,
    SHORTEST_FRAME,
    chosen_frames,
    fault,
    read_text,
)

log = logging.getLogger(__name__)

_CHANNELS = [f"{axis}{kind}" for kind in ("position", "rotation") for axis in "xyz"]
_WORD = re.compile(r"[{}:]|[^\s{}:]+")
_NAME = re.compile(r"[^\n{]*")


@dataclass
class BvhJoint:
    """A joint or an end site of a BVH skeleton. `parent` is an index, and -1 for the root."""

    name: str
    parent: int
    is_site: bool = False
    offset: list[float] = field(default_factory=list)
    channels: dict[str, int] = field(default_factory=dict)
    """Each channel's column in the motion data, in the order that the file lists them."""


@dataclass(frozen=True)
class BvhMotion:
    """The content of a BVH file: a skeleton, and its channel values for each frame."""

    file: Path
    joints: list[BvhJoint]
    """Joints and end sites, in depth-first order."""
    frame_seconds: float
    values: np.ndarray
    """`[frame, channel]`."""

    def animation(self) -> Animation:
        """Forward kinematics: where every joint is in each frame."""
        count, size = len(self.values), len(self.joints)
        positions, quaternions = np.zeros((count, size + 1, 3)), np.zeros((count, size + 1, 4))
        rest = np.zeros((size + 1, 3))
        quaternions[:, -1, 3] = 1  # The extra joint is the world, which is a root's parent.
        for index, joint in enumerate(self.joints):
            offset = np.tile(joint.offset, (count, 1))
            rotation = above = Rotation.from_quat(quaternions[:, joint.parent])
            for name, column in joint.channels.items():
                axis, values = "xyz".index(name[0]), self.values[:, column]
                if name.endswith("position"):
                    offset[:, axis] = values  # In place of the offset, not on top of it.
                else:
                    turn = Rotation.from_rotvec(np.outer(np.radians(values), np.eye(3)[axis]))
                    rotation = rotation * turn
            positions[:, index] = positions[:, joint.parent] + above.apply(offset)
            quaternions[:, index] = rotation.as_quat()
            rest[index] = rest[joint.parent] + joint.offset
        return Animation(
            self.file,
            [Joint(each.name, each.parent, each.is_site) for each in self.joints],
            self.frame_seconds,
            positions[:, :-1],
            quaternions[:, :-1],
            rest[:-1],
            np.tile([0.0, 0, 0, 1], (size, 1)),
        )


def read_bvh_animation(file: Path, settings: ClipSettings) -> Animation:
    """The frames of a BVH file that `settings` choose."""
    motion = read_bvh(file)
    count, seconds = len(motion.values), motion.frame_seconds
    frames = chosen_frames(file, count, seconds, len(motion.joints), settings)
    animation = replace(motion, values=motion.values[frames]).animation()
    return replace(animation, start_seconds=frames.start * seconds, file_frames=count)


def read_bvh(file: Path) -> BvhMotion:
    """Parse a BVH file. Raises a `UsageError` that gives the line of any mistake."""
    words = _HeaderReader(file, read_text(file))
    words.expect("hierarchy")
    joints = _hierarchy(words)
    words.expect("motion", "frames", ":")
    declared = words.number()
    words.expect("frame", "time", ":")
    if not SHORTEST_FRAME <= (seconds := words.number()) <= LONGEST_FRAME:
        limits = f"{SHORTEST_FRAME:g} to {LONGEST_FRAME:g} s"
        raise words.fault(f"the frame time is {seconds:g}, and should be from {limits}")
    rows = list(_rows(words, sum(len(joint.channels) for joint in joints)))
    if len(rows) < 2:
        raise words.fault(f"a clip needs at least 2 frames, and {len(rows)} follow")
    if len(rows) != declared:
        log.warning(f"{file} says that it has {declared:,.0f} frames, but has {len(rows):,}.")
    return BvhMotion(file, joints, seconds, np.array(rows))


class _HeaderReader:
    """Reads a BVH header word by word, ignoring letter case."""

    def __init__(self, file: Path, text: str) -> None:
        self.file, self.text, self.place = file, text, 0

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.place) + 1

    def fault(self, problem: str) -> UsageError:
        return fault(self.file, self.line, problem)

    def take(self, wanted: str) -> str:
        if not (match := _WORD.search(self.text, self.place)):
            raise self.fault(f"the file is cut short: {wanted} should follow")
        self.place = match.end()
        return match[0].lower()

    def one_of(self, *options: str) -> str:
        wanted = " or ".join(f"'{option.upper()}'" for option in options)
        if (word := self.take(wanted)) not in options:
            raise self.fault(f"expected {wanted}, and found {word!r:.40}")
        return word

    def expect(self, *words: str) -> None:
        for word in words:
            self.one_of(word)

    def number(self) -> float:
        if (number := _number(word := self.take("a number"))) is None:
            raise self.fault(f"expected a number, and found {word!r:.40}")
        return number

    def name(self) -> str:
        """Read a joint's name: the rest of the line, since names may hold spaces and colons."""
        match = _NAME.match(self.text, self.place)
        assert match
        self.place = match.end()
        return match[0].strip()


def _hierarchy(words: _HeaderReader) -> list[BvhJoint]:
    joints: list[BvhJoint] = []
    above: list[int] = []
    columns = 0
    while above or not joints:
        options = ("offset", "channels", "joint", "end", "}") if above else ("root",)
        word = words.one_of(*options)
        if word == "}":
            if not joints[above.pop()].offset:
                raise words.fault("the joint that ends here has no OFFSET")
        elif word == "offset":
            joints[above[-1]].offset = [words.number() for _ in range(3)]
        elif word == "channels":
            joint, count = joints[above[-1]], words.number()
            if count not in range(len(_CHANNELS) + 1) or joint.channels:
                raise words.fault("a joint has one list of channels, with 0 to 6 in it")
            for _ in range(int(count)):
                unused = (name for name in _CHANNELS if name not in joint.channels)
                joint.channels[words.one_of(*unused)], columns = columns, columns + 1
        else:
            if len(joints) == MAX_JOINTS or len(above) == MAX_DEPTH:
                limits = f"{MAX_JOINTS:,} joints or {MAX_DEPTH} levels"
                raise words.fault(f"the skeleton is over the limit of {limits}")
            joints.append(BvhJoint(words.name(), above[-1] if above else -1, is_site=word == "end"))
            above.append(len(joints) - 1)
            words.expect("{")
    return joints


def _rows(words: _HeaderReader, width: int) -> Iterator[np.ndarray]:
    count = 0
    for line, text in enumerate(words.text[words.place :].split("\n"), words.line):
        if not (cells := text.split(maxsplit=width)):
            continue
        if len(cells) != width:
            found = "more" if len(cells) > width else f"only {len(cells)}"
            problem = f"the skeleton has {width} channels, and this frame has {found}"
            raise fault(words.file, line, problem)
        if (count := count + 1) > MAX_FRAMES:
            raise fault(words.file, line, f"the clip is over the limit of {MAX_FRAMES:,} frames")
        row = list(map(_number, cells))
        if None in row:
            problem = f"expected a number, and found {cells[row.index(None)]!r:.40}"
            raise fault(words.file, line, problem)
        yield np.array(row)


def _number(word: str) -> float | None:
    try:
        number = float(word)
    except ValueError:
        return None
    return number if abs(number) <= MAX_NUMBER else None
