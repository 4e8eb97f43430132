"""How far a BVH clip's poses move when Blender converts the file to GLB and to FBX.

    python benchmarks/formats.py FOLDER_OR_FILE...

Each figure is the largest difference in any frame, in degrees, among the humanoid's 28 angles and
the orientation of its pelvis. Both files are loaded with the default settings.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import print_header, print_row

from canter import UsageError
from canter.motion import Clip, body, load_clip
from canter.motion.kinematics import root_rotations

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from blender import convert_bvh

LIMIT_DEGREES = 2
SUFFIXES = (".glb", ".fbx")


def degrees_apart(clip: Clip, other: Clip) -> float:
    """Infinite if the two clips differ in length."""
    if clip.poses.shape != other.poses.shape:
        return np.inf
    turns = (root_rotations(clip.poses).inv() * root_rotations(other.poses)).magnitude()
    angles = np.abs(clip.poses - other.poses)[:, body.ANGLES]
    return float(np.degrees(max(turns.max(), angles.max())))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="BVH files, or folders of them")
    parser.add_argument("--keep", type=Path, help="a folder for the converted files, to reuse them")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    files = [x for path in arguments.paths for x in sorted(path.glob("*.bvh")) or [path]]
    worst = 0.0
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        if new := [x for x in files if not (folder / f"{x.stem}{SUFFIXES[-1]}").exists()]:
            convert_bvh([file.absolute() for file in new], folder.absolute())
        print_header("Clip", "GLB", "FBX")
        for file in files:
            try:
                clip = load_clip(file)
                copies = [load_clip(folder / f"{file.stem}{suffix}") for suffix in SUFFIXES]
            except UsageError as error:
                print(error, file=sys.stderr)
                gaps = [np.inf] * len(SUFFIXES)
            else:
                gaps = [degrees_apart(clip, copy) for copy in copies]
            print_row([file.name, *(f"{gap:.2f}" for gap in gaps)])
            worst = max(worst, *gaps)
    print(f"\nThe largest of {len(files)} clips is {worst:.2f} degrees.")
    return int(worst > LIMIT_DEGREES)


if __name__ == "__main__":
    sys.exit(main())
