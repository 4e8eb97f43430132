"""How well each clip in some folders is retargeted: `python benchmarks/retargeting.py FOLDER...`.

Clips are loaded with default settings, so they are looped and grounded. The humanoid is placed by
MuJoCo, and contacts are read from the file's own skeleton, so no measure uses the solver's code.

- Change: the largest change of a joint angle between two frames, in radians.
- Hands, Feet: the mean distance of the worse wrist or ankle from the file's, scaled to the
  humanoid's legs. The two paths share one horizontal origin, and heights are taken from the hips.
  A walk that was made on the spot is given the speed that `canter inspect` reports.
- A foot is planted in a frame if its ankle, or its toe, moves at under 0.15 m/s on both sides of
  that frame, within 3 cm of the lowest that either foot's gets in the second around it, and no
  other joint is 15 cm lower. For a DeepMimic clip, these are the file's heel and toe.
- Hover: the mean height of a planted sole's lowest corner.
- Slide: the mean horizontal speed of a planted sole's slowest corner.
- Sink: the deepest that any link is in the ground. Overlap: the deepest that two links are in each
  other.
"""

import itertools
import sys
import time
from pathlib import Path

import mujoco
import numpy as np
from scipy import ndimage

from canter import UsageError
from canter.motion import body
from canter.motion.clips.clip import RATE, resampled
from canter.motion.clips.loading import LoadedClip, load
from canter.motion.clips.settings import ClipSettings
from canter.motion.model import simulation_xml
from canter.motion.reading.deepmimic import read_deepmimic
from canter.motion.retargeting.finishing import best_cycle
from canter.tasks import CLIP_SUFFIXES

COLUMNS = (
    "Clip", "Seconds", "Load, s", "Change, rad", "Hands, cm", "Feet, cm", "Planted", "Hover, cm",
    "Slide, cm/s", "Sink, cm", "Overlap, cm",
)  # fmt: skip
SOLE = np.array([(x, y, -1) for x in (-1, 1) for y in (-1, 1)]) * body.LINKS[body.FEET[0]].half


def simulated(poses: np.ndarray) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Joints `[frame, link, 3]`, soles `[frame, foot, corner, 3]`, the sink and the overlap."""
    model = mujoco.MjModel.from_xml_string(simulation_xml())
    data, feet = mujoco.MjData(model), np.add(body.FEET, 1)
    joints, soles, depths = [], [], [0.0, 0.0]
    for pose in poses:
        data.qpos = pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        joints.append(data.xpos[1:].copy())
        soles.append(data.geom_xpos[feet, None] + SOLE @ data.geom_xmat[feet].reshape(2, 3, 3).mT)
        for pair, distance in zip(data.contact.geom, data.contact.dist, strict=True):
            depths[int(pair.all())] = max(depths[int(pair.all())], -distance)
    return np.array(joints), np.array(soles), depths[0], depths[1]


def source_points(file: Path, loaded: LoadedClip) -> dict[str, np.ndarray]:
    """By role, the path of each of the file's joints in the clip's frames, axes and metres."""
    if not (found := loaded.clip.source and loaded.clip.source.retargeting):
        joints, soles, *_ = simulated(read_deepmimic(file).as_clip().poses)
        points = dict(zip(body.NAMES, joints.swapaxes(0, 1), strict=True))
        toes = soles[:, :, 2:].mean(2).swapaxes(0, 1)
        return points | {f"{side}_toe": x for side, x in zip(body.SIDES, toes, strict=True)}
    frames = best_cycle(found.clip)[0] if loaded.clip.loops else slice(None)
    paths = found.scale * found.source.positions @ found.rotation.as_matrix().T
    times = np.linspace(0, found.clip.seconds, len(paths))
    paths += np.outer(times, found.velocity)[:, None]
    return {role: resampled(paths[:, i], times)[frames] for role, i in found.joints.items()}


def planted_frames(points: dict[str, np.ndarray]) -> np.ndarray:
    """`[frame, foot]`: whether the file's foot is planted."""
    bottom = np.min([path[:, 2] for path in points.values()], axis=0)[:, None]
    planted = np.zeros((len(bottom), 2), bool)
    for part in (x for x in ("foot", "toe") if {f"left_{x}", f"right_{x}"} <= points.keys()):
        paths = np.stack([points[f"{side}_{part}"] for side in body.SIDES], axis=1)
        is_slow = RATE * np.linalg.norm(np.diff(paths, axis=0), axis=-1) < 0.15
        floor = ndimage.minimum_filter1d(paths[..., 2].min(1), RATE + 1)[:, None]
        is_low = (paths[..., 2] < floor + 0.03) & (paths[..., 2] < bottom + 0.15)
        planted[1:-1] |= is_low[1:-1] & is_slow[1:] & is_slow[:-1]
    return planted


def measures(file: Path) -> list[float]:
    """The numbers of `COLUMNS` for one clip."""
    start = time.process_time()
    loaded = load(ClipSettings(path=str(file)))
    seconds, poses = time.process_time() - start, loaded.clip.poses
    points, (joints, soles, sink, overlap) = source_points(file, loaded), simulated(poses)
    offsets = (points["left_thigh"] + points["right_thigh"]) / 2 - joints[:, 0]
    offsets[:, :2] = offsets[:, :2].mean(0)
    errors = [
        max(
            np.linalg.norm(points[body.NAMES[x]] - offsets - joints[:, x], axis=1).mean()
            for x in ends
        )
        for ends in (body.HANDS, body.FEET)
    ]
    planted = planted_frames(points)
    speeds = RATE * np.linalg.norm(np.gradient(soles[..., :2], axis=0), axis=-1).min(-1)
    hover, slide = (
        x[planted].mean() if planted.any() else np.nan for x in (soles[..., 2].min(-1), speeds)
    )
    change = np.abs(np.diff(poses[:, body.ANGLES], axis=0)).max()
    centimetres = 100 * np.array([*errors, planted.any(1).mean(), hover, slide, sink, overlap])
    return [loaded.clip.seconds, seconds, change, *centimetres]


def main(folders: list[str]) -> None:
    files = itertools.chain(*(sorted(Path(folder).iterdir()) for folder in folders))
    print("|", " | ".join(COLUMNS), "|\n|" + " --- |" * len(COLUMNS))
    forms, rows = (".1f", ".1f", ".2f", ".1f", ".1f", ".0f", ".1f", ".1f", ".1f", ".1f"), []

    def show(name: str, row: list[float]) -> None:
        print(f"| {name} |", " | ".join(map(format, row, forms)), "|", flush=True)

    for file in (x for x in files if x.suffix.lower() in CLIP_SUFFIXES):
        try:
            rows.append(measures(file))
            show(file.name, rows[-1])
        except UsageError as error:
            print(f"| {file.name} | refused{str(error).removeprefix(str(file)):.150} |")
    if rows:
        show(f"Median of {len(rows)}", np.nanmedian(rows, axis=0))
        show("Largest", np.nanmax(rows, axis=0))


if __name__ == "__main__":
    main(sys.argv[1:])
