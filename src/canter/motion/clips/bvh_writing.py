"""Writing the humanoid's motion as BVH: Y up, facing +Z, in centimetres, with the usual names."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.clip import RATE, Clip
from canter.motion.kinematics import local_rotations
from canter.runs.files import replacing

_ORDER = [1, 2, 0]
"""The file's X, Y and Z are the humanoid's left, up and forward."""
_CENTIMETRES = 100
_NAMES = {
    "pelvis": "Hips", "chest": "Spine", "head": "Neck", "arm": "Arm", "forearm": "ForeArm",
    "hand": "Hand", "thigh": "UpLeg", "shin": "Leg", "foot": "Foot",
}  # fmt: skip
_TIPS = {"head": (0, 0, 0.2775), "hand": (0, 0, -0.04), "foot": (0.1335, 0, -0.05)}


def write_bvh(clip: Clip, path: str | os.PathLike[str]) -> None:
    """Write `clip` as a BVH file of the humanoid's own skeleton, whose arms hang down at rest."""
    count = len(clip.poses)
    matrices = local_rotations(clip.poses)[_ORDER][:, _ORDER].transpose(3, 2, 0, 1)
    turns = Rotation.from_matrix(matrices.reshape(-1, 3, 3)).as_euler("ZXY", suppress_warnings=True)
    # Remove jumps of 360 degrees, which an animation editor would interpolate through.
    degrees = np.degrees(np.unwrap(turns.reshape(count, -1), axis=0))
    header = ["HIERARCHY", *_joint(0), "MOTION", f"Frames: {count}", f"Frame Time: {1 / RATE:.7f}"]
    rows = np.column_stack([_CENTIMETRES * clip.poses[:, _ORDER], degrees])
    with replacing(Path(path)) as scratch:
        np.savetxt(scratch, rows, "%.4f", header="\n".join(header), comments="")


def _joint(index: int) -> Iterator[str]:
    link = body.LINKS[index]
    side, _, part = link.name.rpartition("_")
    yield f"{'JOINT' if index else 'ROOT'} {side.title()}{_NAMES[part]}"
    moves = "3" if index else "6 Xposition Yposition Zposition"
    inside = [_offset(link.joint), f"CHANNELS {moves} Zrotation Xrotation Yrotation"]
    inside += [x for child, up in enumerate(body.PARENTS) if up == index for x in _joint(child)]
    if part in _TIPS:
        inside += ["End Site", "{", f"\t{_offset(_TIPS[part])}", "}"]
    yield from ("{", *(f"\t{line}" for line in inside), "}")


def _offset(vector: body.Vector) -> str:
    return "OFFSET " + " ".join(f"{_CENTIMETRES * vector[axis]:.4f}" for axis in _ORDER)
