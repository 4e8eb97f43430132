"""`Animation`: the motion of a file's own skeleton, whatever the file's format."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion.clips.settings import Axis


class Joint(NamedTuple):
    """One joint of a skeleton. `parent` is an index into the same list, and -1 for a root."""

    name: str
    parent: int
    is_site: bool = False
    """Whether it only marks the tip of its parent's bone, as a BVH `End Site` does."""
    node: int | None = None
    """Its index among the nodes of a glTF or FBX file."""


@dataclass(frozen=True, eq=False)
class Animation:
    """A skeleton, and where its joints are in each frame, in the file's own units and axes."""

    file: Path
    joints: list[Joint]
    """A parent comes before its children."""
    frame_seconds: float
    positions: np.ndarray
    """`[frame, joint, 3]`, in the world."""
    quaternions: np.ndarray
    """`[frame, joint, 4]`: each joint's orientation in the world, with w last."""
    rest_positions: np.ndarray
    """`[joint, 3]`, in the world: the skeleton with no animation, which need not look human."""
    rest_quaternions: np.ndarray
    """`[joint, 4]`, in the world, with w last."""
    up: Axis | None = None
    """The axis that the format says points up. BVH does not say."""
    name: str | None = None
    """The animation's name, in a format whose files may hold several."""
    index: int = 0
    """Its place among the file's animations."""
    unit: float | None = None
    """The metres for each unit that the format says. BVH does not say."""
    mirrored: bool = False
    """Whether a negative scale mirrors the body, so that the joints named left are on its right."""
    start_seconds: float = 0.0
    """The time of the first frame, on the file's own clock."""
    file_frames: int | None = None
    """How many frames the whole animation has in the file, of which these may be a part."""

    @property
    def times(self) -> np.ndarray:
        """The time of each frame, in seconds from the first."""
        return self.frame_seconds * np.arange(len(self.positions))

    def rotations(self, joint: int) -> Rotation:
        """The world orientation of `joint` in each frame."""
        return Rotation.from_quat(self.quaternions[:, joint])

    def chain(self, joint: int) -> list[int]:
        """The indices of the joints from the root down to `joint`."""
        parent = self.joints[joint].parent
        return [joint] if parent < 0 else [*self.chain(parent), joint]

    def children(self, joint: int) -> list[int]:
        return [index for index, each in enumerate(self.joints) if each.parent == joint]

    def cut(self, frames: slice) -> Self:
        """A copy with only these frames."""
        first = frames.indices(len(self.positions))[0]
        return replace(
            self,
            positions=self.positions[frames],
            quaternions=self.quaternions[frames],
            start_seconds=self.start_seconds + first * self.frame_seconds,
        )
