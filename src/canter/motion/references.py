"""Clips as tables with a row for each frame, so that a step only indexes arrays."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

from canter.motion import body
from canter.motion.clips.clip import RATE, Clip
from canter.motion.kinematics import about_z, place, root_rotations

LOOK_AHEAD = (1, 2, 3)
_HEADING_SECONDS = 0.25
_FASTEST_JOINT = 20.0
"""Joint speeds are clipped to this many radians a second.

Near gimbal lock, a hinge's angle may leap while its limb barely turns.
"""


class ReferenceFrames(NamedTuple):
    """The precomputed values that a step needs of each clip frame, in arrays `[frame, ...]`."""

    poses: np.ndarray
    velocities: np.ndarray
    """MuJoCo's `qvel`: the pelvis's world velocity and local spin, then the joint speeds."""
    rates: np.ndarray
    """The joint speeds that lead from this frame to the next."""
    centres: np.ndarray
    clearances: np.ndarray
    headings: np.ndarray
    """The cosine and the sine of the direction that the reference faces."""
    outlook: np.ndarray
    """The part of the observation that describes the next frames."""
    goals: np.ndarray
    """The clip's goal as (x, y), or NaN if the clip has none."""
    hops: np.ndarray
    """What to add to a frame's index to reach the next frame.

    It is 1, except at a clip's last frame: there it is negative if the clip loops, and else 0.
    """


class ClipLibrary:
    """The `ReferenceFrames` of several clips, concatenated into one table."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.clips = list(dict.fromkeys(clips))
        tables = [_frames(clip) for clip in self.clips]
        self.frames = ReferenceFrames(*map(np.concatenate, zip(*tables, strict=True)))
        self._edges = np.cumsum([0, *(len(table.hops) for table in tables)])
        self._numbers = {clip: number for number, clip in enumerate(self.clips)}

    def starts(self, clips: Sequence[Clip]) -> np.ndarray:
        """The index in `frames` of the first frame of each of `clips`."""
        return self._edges[[self._numbers[clip] for clip in clips]]

    def locate(self, row: int) -> tuple[Clip, int]:
        """The clip that a row of `frames` belongs to, and the row's index within that clip."""
        number = int(np.searchsorted(self._edges, row, side="right")) - 1
        return self.clips[number], row - int(self._edges[number])

    def renewed(self, clips: Sequence[Clip], rows: np.ndarray) -> tuple["ClipLibrary", np.ndarray]:
        """Return a new library for `clips`, and `rows` converted to indices into that library.

        `rows` are indices into `frames`. The new library also keeps the clips that they point into,
        so that episodes under way can go on.
        """
        numbers = np.searchsorted(self._edges, rows, side="right") - 1
        playing = [self.clips[number] for number in numbers]
        library = ClipLibrary([*clips, *playing])
        return library, library.starts(playing) + rows - self._edges[numbers]


def start_count(clip: Clip) -> int:
    """How many of the clip's frames, from its first, an episode may start at by default.

    A start in the last second of a clip that does not loop would succeed whatever the policy did.
    """
    return max(len(clip.poses) - 1 - (0 if clip.loops else RATE), 1)


def in_heading_frame(vectors: np.ndarray, headings: np.ndarray) -> np.ndarray:
    """Rotate world `vectors[row, vector, 3]` about Z, so that each row's heading becomes +X."""
    cos, sin, (x, y, z) = headings[:, :1], headings[:, 1:], np.moveaxis(vectors, -1, 0)
    return np.stack([cos * x + sin * y, cos * y - sin * x, z], axis=-1)


@functools.lru_cache(maxsize=256)
def _frames(clip: Clip) -> ReferenceFrames:
    poses, rotations = clip.poses, root_rotations(clip.poses)
    changes, spins = np.diff(poses, axis=0), (rotations[:-1].inv() * rotations[1:]).as_rotvec()
    moves = RATE * np.column_stack([changes[:, body.POSITION], spins, changes[:, body.ANGLES]])
    moves[:, 6:] = moves[:, 6:].clip(-_FASTEST_JOINT, _FASTEST_JOINT)
    count = len(moves) if clip.loops else len(poses)
    rows = np.arange(count)
    mode: Literal["wrap", "clip"] = "wrap" if clip.loops else "clip"
    before, after = (moves.take(rows + shift, axis=0, mode=mode) for shift in (-1, 0))
    poses, rotations, velocities = poses[:count], rotations[:count], (before + after) / 2

    # The heading comes from the line of the hips, which a somersault leaves level.
    across = ndimage.gaussian_filter1d(
        rotations.apply([0, 1, 0]), _HEADING_SECONDS * RATE, 0, mode=mode.replace("clip", "nearest")
    )
    yaws = np.arctan2(-across[:, 0], across[:, 1])
    headings = np.column_stack([np.cos(yaws), np.sin(yaws)])
    ahead = [rows.take(rows + shift, mode=mode) for shift in LOOK_AHEAD]
    vectors = [about_z(-yaws).apply(velocities[ahead[0], :3]), velocities[ahead[0], 3:6]]
    vectors += [rotations[ahead[0]].apply([0, 0, 1], inverse=True)]
    shapes = [np.column_stack([poses[later, 2], poses[later, body.ANGLES]]) for later in ahead]
    return ReferenceFrames(
        poses,
        velocities,
        after[:, 6:],
        *place(poses),
        headings,
        np.column_stack([*vectors, *shapes]).astype(np.float32),
        np.tile(clip.goal or (np.nan, np.nan), (count, 1)).astype(float),
        ahead[0] - rows,
    )
