"""DeepMimic's clips of this same humanoid: JSON, with Y up and a quaternion for each ball joint."""

import itertools
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.motion import body
from canter.motion.clips.clip import Clip, resampled
from canter.motion.kinematics import poses_of
from canter.motion.reading.files import MAX_NUMBER, SHORTEST_FRAME, fault, read_text
from canter.motion.retargeting.fitting import nearest_poses
from canter.motion.retargeting.hinges import exact_angles

_LIMB = {"thigh": 4, "shin": 1, "foot": 4, "arm": 4, "forearm": 1}
_WIDTHS = {"seconds": 1, "position": 3, "pelvis": 4, "chest": 4, "head": 4} | {
    f"{side}_{name}": width for side in body.SIDES for name, width in _LIMB.items()
}
_EDGES = np.cumsum(list(_WIDTHS.values()))
_QUATERNION_ENDS = _EDGES[np.diff(_EDGES, prepend=0) == 4].tolist()


class DeepMimicMotion(NamedTuple):
    """The content of a DeepMimic file."""

    values: np.ndarray
    """`[frame, 44]`: the frame's duration, the pelvis's position, and each joint's rotation."""
    loops: bool

    @property
    def times(self) -> np.ndarray:
        """The time of each frame, in seconds from the first."""
        return np.append(0, np.cumsum(self.values[:-1, 0]))

    def as_clip(self) -> Clip:
        """Convert to the humanoid's axes, hinge angles and frame rate, and change no more."""
        columns, times = _columns(self.values), self.times
        pelvis = resampled(_z_up(columns["position"]), times)
        local = np.tile(np.eye(3), (len(pelvis), len(body.LINKS), 1, 1))
        for link, name in enumerate(body.NAMES):
            if name in columns:
                local[:, link] = resampled(_rotations(columns[name]), times).as_matrix()
        angles = exact_angles(local, nearest_poses(pelvis, local)[:, body.ANGLES])
        return Clip(poses_of(pelvis, resampled(_rotations(columns["pelvis"]), times), angles))


def read_deepmimic(file: Path) -> DeepMimicMotion:
    """Parse a DeepMimic file. Raises a `UsageError` that gives the line of any mistake."""
    text = read_text(file)
    try:
        content = json.loads(text, parse_int=float)
    except json.JSONDecodeError as error:
        problem = f"it is cut short, or is not DeepMimic's JSON ({error.msg})"
        raise fault(file, error.lineno, problem) from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply to be a DeepMimic clip.") from None
    frames = content.get("Frames") if isinstance(content, dict) else None
    if not isinstance(frames, list) or len(frames) < 2:
        raise fault(file, 1, 'a DeepMimic clip has a list of "Frames", with at least 2 in it')
    if (loop := str(content.get("Loop", "none")).strip().lower()) not in ("wrap", "none"):
        raise fault(file, _line(text, "Loop", 0), f'"Loop" is wrap or none, not {loop!r:.40}')
    for index, row in enumerate(frames):
        if flaw := _problem(row, is_last=index == len(frames) - 1):
            raise fault(file, _line(text, "Frames", index + 2), f"frame {index} {flaw}")
    return DeepMimicMotion(np.array(frames), loop == "wrap")


def _problem(row: object, *, is_last: bool) -> str | None:
    if not isinstance(row, list) or len(row) != _EDGES[-1]:
        return f"should have the {_EDGES[-1]} numbers of DeepMimic's humanoid"
    if not all(type(x) is float and abs(x) <= MAX_NUMBER for x in row):
        return "holds something that is not a finite number"
    if row[0] < SHORTEST_FRAME and not is_last:
        return "should begin with its duration in seconds"
    if any(max(map(abs, row[end - 4 : end])) < 1e-6 for end in _QUATERNION_ENDS):
        return "has a quaternion of zeros"
    return None


def _line(text: str, key: str, brackets: int) -> int:
    """The line number of the n-th `[` after `key`, where n is `brackets`. For 0, that of `key`."""
    place = max(text.find(f'"{key}"'), 0)
    for match in itertools.islice(re.compile(r"\[").finditer(text, place), brackets):
        place = match.start()
    return text.count("\n", 0, place) + 1


def _columns(values: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(_WIDTHS, np.split(values, _EDGES[:-1], axis=1), strict=True))


def _rotations(values: np.ndarray) -> Rotation:
    """A joint's rotations, from its hinge angles `[frame, 1]` or its quaternions `[frame, 4]`."""
    if values.shape[1] == 1:
        return Rotation.from_rotvec(values * body.AXES[0])
    return Rotation.from_quat(np.column_stack([_z_up(values[:, 1:]), values[:, 0]]))


def _z_up(vectors: np.ndarray) -> np.ndarray:
    return vectors[:, [0, 2, 1]] * [1, -1, 1]
