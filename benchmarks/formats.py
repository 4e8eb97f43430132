"""How far a BVH clip's poses move when Blender converts the file to GLB and to FBX.

    python benchmarks/formats.py FOLDER_OR_FILE...

Each figure is the largest difference in any frame, in degrees, among the humanoid's 28 angles and
the orientation of its pelvis. The first two columns are with the default settings, and are infinite
if the clips differ in length. The last two are with `loop: false`, at equal shares of the clips.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import print_header, print_row
from scipy.interpolate import make_interp_spline

from canter import UsageError
from canter.motion import body, load_clip
from canter.motion.kinematics import root_rotations

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from blender import convert_bvh

LIMIT_DEGREES = 2
SUFFIXES = (".glb", ".fbx")


def degrees_apart(poses: np.ndarray, others: np.ndarray) -> float:
    if poses.shape != others.shape:
        return np.inf
    turns = (root_rotations(poses).inv() * root_rotations(others)).magnitude()
    return float(np.degrees(max(turns.max(), np.abs(poses - others)[:, body.ANGLES].max())))


def stretched(poses: np.ndarray, count: int) -> np.ndarray:
    """`poses` at `count` evenly spread times."""
    spline = make_interp_spline(np.linspace(0, 1, len(poses)), poses)
    return spline(np.linspace(0, 1, count))


def differences(file: Path, copies: list[Path]) -> list[float]:
    """One row of the table."""
    poses, whole = load_clip(file).poses, load_clip(file, loop=False).poses
    return [degrees_apart(poses, load_clip(copy).poses) for copy in copies] + [
        degrees_apart(whole, stretched(load_clip(copy, loop=False).poses, len(whole)))
        for copy in copies
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="BVH files, or folders of them")
    parser.add_argument("--keep", type=Path, help="a folder for the converted files, to reuse them")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    files = [x for path in arguments.paths for x in sorted(path.glob("*.bvh")) or [path]]
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        if new := [x for x in files if not (folder / f"{x.stem}{SUFFIXES[-1]}").exists()]:
            convert_bvh([file.absolute() for file in new], folder.absolute())
        print_header("Clip", "GLB", "FBX", "GLB, no loop", "FBX, no loop")
        for file in files:
            try:
                rows.append(differences(file, [folder / f"{file.stem}{x}" for x in SUFFIXES]))
            except UsageError as error:
                print(error, file=sys.stderr)
                rows.append([np.inf] * 2 * len(SUFFIXES))
            print_row([file.name, *(f"{gap:.2f}" for gap in rows[-1])])
    is_within = np.array(rows) <= LIMIT_DEGREES
    print_row(["Median", *(f"{gap:.2f}" for gap in np.median(rows, axis=0))])
    print_row([f"Within {LIMIT_DEGREES}, of {len(rows)}", *is_within.sum(0)])
    return int(not is_within.all())


if __name__ == "__main__":
    sys.exit(main())
