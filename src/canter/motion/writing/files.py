"""Writes a clip as a BVH or glTF file, on the humanoid's skeleton or on that of its source."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError, canonical, suggest
from canter.motion import body
from canter.motion.clips.animation import Animation
from canter.motion.clips.clip import Clip
from canter.motion.clips.clip_source import ClipSource, check_unchanged
from canter.motion.reading.bvh import read_bvh
from canter.motion.reading.gltf_document import open_gltf
from canter.motion.writing.bvh import bvh_text
from canter.motion.writing.gltf_builder import GltfBuilder, Tracks
from canter.motion.writing.gltf_character import character
from canter.motion.writing.gltf_figure import bone_shapes, figure, humanoid_shapes
from canter.motion.writing.humanoid_skeleton import humanoid_animation
from canter.motion.writing.reverse_retargeting import source_animation
from canter.runs.files import replacing

Skeleton = Literal["source", "humanoid"]
BVH_SUFFIXES, GLTF_SUFFIXES = (".bvh",), (".glb", ".gltf")
_CENTIMETRES = 100


def write_bvh(clip: Clip, path: str | os.PathLike[str], *, skeleton: Skeleton = "humanoid") -> None:
    """Write `clip` as a BVH file, with 30 frames a second.

    The `humanoid` skeleton is in centimetres with Y up, and its arms hang down at rest. The
    `source` skeleton is that of the file that the clip was loaded from, in that file's units and
    axes. A DeepMimic or generated clip has the humanoid as its source.
    """
    check_overwriting(file := Path(path), [clip])
    if not (source := _source(clip, skeleton)):
        text = bvh_text(_converted(humanoid_animation(clip), Rotation.identity(), _CENTIMETRES))
    elif (motion := source_animation(clip, source)).file.suffix.lower() in BVH_SUFFIXES:
        joints = read_bvh(motion.file).joints
        check_unchanged(motion, [joint.name for joint in joints])
        text = bvh_text(motion, [list(joint.channels) for joint in joints])
    else:
        text = bvh_text(_body_only(motion, source)[0])
    with replacing(file) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_gltf(clip: Clip, path: str | os.PathLike[str], *, skeleton: Skeleton = "source") -> None:
    """Write `clip` as a .glb or .gltf file with one animation, which is named like the file.

    If the clip was loaded from a glTF file, the `source` skeleton comes with all else in that file
    but its animations. The skeleton of a BVH or FBX file gets a plain mesh. The `humanoid` has its
    own shapes, and is the source of a DeepMimic or generated clip.
    """
    check_name(file := Path(path), GLTF_SUFFIXES)
    check_overwriting(file, [clip])
    if not (source := _source(clip, skeleton)):
        motion = humanoid_animation(clip)
        builder, tracks = figure(motion, list(humanoid_shapes(motion)))
    elif _is_gltf(motion := source_animation(clip, source)):
        frames = source.for_length(len(clip.poses)).frames
        builder, tracks = character(motion, motion.start_seconds + source.times[frames])
    else:
        builder, tracks = _with_plain_mesh(motion, source)
    builder.animate(file.stem, motion.times, tracks)
    with replacing(file) as scratch:
        scratch.write_bytes(builder.as_file(is_binary=file.suffix.lower() == ".glb"))


def check_name(file: Path, suffixes: tuple[str, ...]) -> None:
    if file.suffix.lower() not in suffixes or file.is_dir():
        raise UsageError(f"{file} is not the name of a {' or a '.join(suffixes)} file.")


def check_overwriting(file: Path, clips: Iterable[Clip]) -> None:
    """Raise a `UsageError` if `file` is the source of one of `clips`, or is a part of one."""
    real = file.resolve()  # `new/../clip.glb` does not exist until writing makes its folder.
    for motion in (x.source.retargeting.source for x in clips if x.source and real.exists()):
        parts = open_gltf(motion.file).referenced_files() if _is_gltf(motion) else []
        if any(each.exists() and each.samefile(real) for each in (motion.file, *parts)):
            raise UsageError(
                f"writing {file} would overwrite the clip {motion.file}. Choose another name."
            )


def as_skeleton(name: object) -> Skeleton:
    """`name` in any letter case as a `Skeleton`, or else a `UsageError`."""
    options: tuple[Skeleton, ...] = get_args(Skeleton)
    for option in options:
        if canonical(str(name), options) == option:
            return option
    raise UsageError(f"there is no skeleton '{name}'. {suggest(str(name), options)}")


def _source(clip: Clip, skeleton: Skeleton) -> ClipSource | None:
    return clip.source if as_skeleton(skeleton) == "source" else None


def _is_gltf(motion: Animation) -> bool:
    return motion.file.suffix.lower() in GLTF_SUFFIXES


def _with_plain_mesh(motion: Animation, source: ClipSource) -> tuple[GltfBuilder, Tracks]:
    found = source.retargeting
    # glTF has Y up and metres. Without a unit, the skeleton is made as large as the humanoid.
    up = found.rotation.apply([0, 0, 1], inverse=True)
    unit = motion.unit or found.scale
    motion, trunk = _body_only(motion, source)
    motion = _converted(motion, Rotation.align_vectors([[0, 1, 0]], [up])[0], unit)
    leg = (body.THIGH + body.SHIN) * unit / found.scale
    return figure(motion, list(bone_shapes(motion, trunk, leg)))


def _body_only(motion: Animation, source: ClipSource) -> tuple[Animation, int]:
    """`motion` with only the tree of joints that the body is in, and the index of its trunk."""
    chains = [motion.chain(joint) for joint in source.retargeting.joints.values()]
    root, *_, trunk = [chains[0][0], *(x for x in chains[0] if all(x in chain for chain in chains))]
    kept = [joint for joint in range(len(motion.joints)) if motion.chain(joint)[0] == root]
    places = {-1: -1} | {joint: place for place, joint in enumerate(kept)}
    cut = replace(
        motion,
        joints=[motion.joints[x]._replace(parent=places[motion.joints[x].parent]) for x in kept],
        positions=motion.positions[:, kept],
        quaternions=motion.quaternions[:, kept],
        rest_positions=motion.rest_positions[kept],
        rest_quaternions=motion.rest_quaternions[kept],
    )
    return cut, places[trunk]


def _converted(motion: Animation, turn: Rotation, scale: float) -> Animation:
    """`motion`, turned and scaled about the origin."""
    matrix = scale * turn.as_matrix().T
    return replace(
        motion,
        positions=motion.positions @ matrix,
        quaternions=(turn * Rotation.from_quat(motion.quaternions)).as_quat(),
        rest_positions=motion.rest_positions @ matrix,
        rest_quaternions=(turn * Rotation.from_quat(motion.rest_quaternions)).as_quat(),
    )
