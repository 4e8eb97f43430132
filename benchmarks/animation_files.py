"""Writes each clip back onto its own skeleton, and checks the files: animation_files.py FILE...

It needs Blender, and the validator that `make test` installs. Of a glTF file's animations, the
first that loads is used. Lengths are scaled to the humanoid's size.
"""

import logging
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import HERE, print_header, print_row
from scipy.spatial.distance import cdist

from canter import UsageError
from canter.motion import Clip, load_clip, write_bvh, write_gltf
from canter.motion.clips.posing import Rig
from canter.motion.kinematics import place
from canter.motion.reading.gltf_document import open_gltf
from canter.motion.writing.files import GLTF_SUFFIXES

sys.path.append(str(HERE.parent / "tests/support"))
from written_clips import bones_in_blender, validator_issues

COLUMNS = "From the source, cm", "Read back, cm", "Blender, mm", "Errors", "New warnings"


def first_clip(file: Path) -> Clip:
    is_gltf = file.suffix.lower() in GLTF_SUFFIXES
    animations = open_gltf(file).content.get("animations", []) if is_gltf else []
    for animation in animations[:-1]:
        try:
            return load_clip(file, animation=animation.get("name"), loop=False)
        except UsageError:
            continue
    return load_clip(file, animation=animations[-1].get("name") if animations else None, loop=False)


def round_trip(clip: Clip, bvh: Clip, glb: Clip) -> list[float]:
    """The mean distances of the main joints from the source's, and of the links from the clip's.

    `bvh` and `glb` are loaded from the files that `clip` was written to.
    """
    found, read = clip.source.retargeting, bvh.source.retargeting
    source = Rig.sampled(found.source, clip.source.times, found.rotation, found.scale)
    added = np.outer(clip.source.times, found.velocity)  # For a walk that was made on the spot.
    gaps = [
        source.positions[joint]
        + added
        - found.scale * found.rotation.apply(read.source.positions[:, read.joints[role]])
        for role, joint in found.joints.items()
        if role in read.joints
    ]
    # A clip that hardly travels may be given another heading when it is read again.
    before, after = (place(each.poses).centres for each in (clip, glb))
    turn = np.angle(np.vdot(*(x[..., 0] + 1j * x[..., 1] for x in (after, before))))
    links = place(glb.turned(turn).poses).centres - before
    return [100 * np.linalg.norm(each, axis=-1).mean() for each in (gaps, links)]


def blender_error(clip: Clip, bones: dict[str, np.ndarray]) -> float:
    """The furthest that a main joint is from any of Blender's bones, in the last frame."""
    found = clip.source.retargeting
    joints = [index for index in found.joints.values() if not found.source.joints[index].is_site]
    distances = cdist(found.source.positions[-1, joints], list(bones.values()))
    return 1000 * found.scale * distances.min(1).max()


def check(file: Path, clip: Clip, folder: Path) -> list[float]:
    write_bvh(clip, bvh := folder / "performed.bvh", skeleton="source")
    write_gltf(clip, glb := folder / "performed.glb")
    read = [load_clip(each, loop=False, t_pose=False) for each in (bvh, glb)]
    bones = bones_in_blender(*([each, len(clip.poses) - 1] for each in (bvh, glb)))
    sources = [file] if file.suffix.lower() in GLTF_SUFFIXES else []
    (errors, warnings), *old = validator_issues(glb, *sources)
    new = [code for code in warnings if not any(code in codes for _, codes in old)]
    return [*round_trip(clip, *read), max(map(blender_error, read, bones)), len(errors), len(new)]


def main(paths: list[Path]) -> None:
    logging.disable(logging.WARNING)
    print_header("Clip", *COLUMNS)
    rows = []
    for file in (
        x for path in paths for x in (sorted(path.iterdir()) if path.is_dir() else [path])
    ):
        try:
            clip = first_clip(file)
        except UsageError as error:
            print(f"Not loaded: {error}"[:200], file=sys.stderr)
            continue
        if clip.source:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(check(file, clip, Path(folder)))
            print_row([file.name, *(f"{x:.2g}" for x in rows[-1])])
    for name, summary in (("Median", statistics.median), ("Worst", max)):
        print_row(
            [f"{name} of {len(rows)}", *(f"{summary(x):.2g}" for x in zip(*rows, strict=True))]
        )


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
