"""From a file and its settings to a clip."""

import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.core.errors import SettingError, UsageError
from canter.core.settings import validated
from canter.motion.clips.bvh import read_bvh
from canter.motion.clips.clip import Clip
from canter.motion.clips.deepmimic import read_deepmimic
from canter.motion.clips.files import check_length
from canter.motion.clips.finishing import NEAR, best_cycle, closed, grounded
from canter.motion.clips.gait import generated_walk
from canter.motion.clips.retargeting import retarget
from canter.motion.settings import ClipSettings
from canter.tasks import CLIP_SUFFIXES

log = logging.getLogger(__name__)

_SHORT_SECONDS = 1
_FOR_BVH = ("up", "facing", "scale", "t_pose", "joints")


class Loaded(NamedTuple):
    clip: Clip
    facts: dict[str, Any]
    """What the file holds, and how it was understood."""


def load_clip(path: str | os.PathLike[str], **settings: Any) -> Clip:
    """A BVH or DeepMimic file as a motion of the humanoid. `settings` are those of a clip."""
    return load(validated(ClipSettings, settings | {"path": path}, "clip")).clip


def as_clips(given: Any, key: str) -> list[Clip]:
    """One or a list of clips, paths and sections. None stands for the generated walk."""
    if given is None:
        return [generated_walk()]
    if not (clips := list(given) if isinstance(given, list | tuple) else [given]):
        raise SettingError(key, "the list is empty. Name a clip, or leave this out for a walk.")
    return [x if isinstance(x, Clip) else load(validated(ClipSettings, x, key)).clip for x in clips]


def load(settings: ClipSettings) -> Loaded:
    """Training, evaluation and filming each ask for it, and it is read once."""
    file = Path(settings.path).expanduser().absolute()
    if file.suffix.lower() not in CLIP_SUFFIXES:
        raise UsageError(f"{file} is not a clip: those are .bvh files, or DeepMimic's .txt.")
    status = file.stat() if file.exists() else None
    return _load(file, status and (status.st_mtime_ns, status.st_size), settings.model_dump_json())


@functools.lru_cache(maxsize=64)
def _load(file: Path, version: Any, dumped: str) -> Loaded:
    settings = ClipSettings.model_validate_json(dumped)
    clip, facts = (_from_bvh if file.suffix.lower() == ".bvh" else _from_deepmimic)(file, settings)
    clip = grounded(clip)
    if settings.loop is None and not clip.loops and clip.seconds < _SHORT_SECONDS:
        log.warning(
            f"{file.name} lasts {clip.seconds:.1f} s and does not seem to loop, so every episode "
            "will be as short. If it is one cycle, give it `loop: true`."
        )
    return Loaded(clip.towards(*settings.goal) if settings.goal else clip, facts)


def _from_bvh(file: Path, settings: ClipSettings) -> Loaded:
    take = read_bvh(file)
    count = len(take.values)
    facts = {"format": "bvh", "frames": count, "seconds": (count - 1) * take.frame_seconds}
    take = dataclasses.replace(take, values=_chosen(take.values, settings))
    check_length(file, (len(take.values) - 1) * take.frame_seconds)
    clip, skeleton = retarget(take, settings)
    return Loaded(_looped(clip, settings.loop), facts | {"skeleton": skeleton})


def _from_deepmimic(file: Path, settings: ClipSettings) -> Loaded:
    if given := [name for name in _FOR_BVH if getattr(settings, name) not in (None, {})]:
        raise UsageError(f"{file} is already of the humanoid, and `{given[0]}` is only for BVH.")
    rows = read_deepmimic(file)
    facts = {"format": "deepmimic", "frames": len(rows.values), "seconds": float(rows.times[-1])}
    rows = rows._replace(values=_chosen(rows.values, settings))
    check_length(file, rows.times[-1])
    clip, loop = rows.as_clip(), settings.loop
    if rows.loops and not settings.frames and loop is not False:
        return Loaded(closed(clip), facts)
    return Loaded(_looped(clip, loop if rows.loops else bool(loop)), facts)


def _chosen(values: np.ndarray, settings: ClipSettings) -> np.ndarray:
    first, last = settings.frames or (0, len(values) - 1)
    if not first < last < len(values):
        raise UsageError(
            f"{settings.path} has the frames 0 to {len(values) - 1}, so `frames` cannot be "
            f"[{first}, {last}]."
        )
    return values[first : last + 1]


def _looped(clip: Clip, wanted: bool | None) -> Clip:
    frames, gap = best_cycle(clip)
    is_loop = gap < NEAR if wanted is None else wanted
    return closed(Clip(clip.poses[frames])).turned(0) if is_loop else clip
