"""Loads a clip from a BVH or DeepMimic file."""

import dataclasses
import functools
import logging
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from canter.core.errors import SettingError, UsageError
from canter.core.settings import Values, validated
from canter.motion.clips.bvh import read_bvh
from canter.motion.clips.clip import Clip
from canter.motion.clips.deepmimic import read_deepmimic
from canter.motion.clips.files import check_length
from canter.motion.clips.finishing import NEAR, best_cycle, closed, grounded
from canter.motion.clips.gait import generated_walk
from canter.motion.clips.retargeting import Retargeting, retarget
from canter.motion.clips.settings import ClipSettings
from canter.tasks import CLIP_SUFFIXES

log = logging.getLogger(__name__)

_SHORT_SECONDS = 1
_FOR_BVH = ("up", "facing", "scale", "t_pose", "joints")


class LoadedClip(NamedTuple):
    """A clip, with a description of the file that it came from."""

    clip: Clip
    facts: Values
    """The file's format and length, and how its skeleton was read, for `canter inspect`."""
    retargeting: Retargeting | None = None
    """None for a DeepMimic clip, which is of the humanoid already."""


def load_clip(path: str | os.PathLike[str], **settings: object) -> Clip:
    """Load a BVH or DeepMimic file as a `Clip`. `settings` are the fields of `ClipSettings`."""
    return load(validated(ClipSettings, settings | {"path": path}, "clip")).clip


def as_clips(given: object, key: str) -> list[Clip]:
    """Load the value of a `clips` setting: a `Clip`, a path, `ClipSettings` values, or a list.

    For None, the list holds the generated walk. Errors name the setting as `key`.
    """
    if given is None:
        return [generated_walk()]
    if not (clips := list(given) if isinstance(given, list | tuple) else [given]):
        raise SettingError(key, "the list is empty. Name a clip, or leave this out for a walk.")
    return [x if isinstance(x, Clip) else load(validated(ClipSettings, x, key)).clip for x in clips]


def load(settings: ClipSettings) -> LoadedClip:
    """Load a clip. The result is cached, since training, evaluation and videos each need it."""
    file = Path(settings.path).expanduser().absolute()
    if file.suffix.lower() not in CLIP_SUFFIXES:
        raise UsageError(f"{file} is not a clip: those are .bvh files, or DeepMimic's .txt.")
    status = file.stat() if file.exists() else None
    return _load(file, status and (status.st_mtime_ns, status.st_size), settings.model_dump_json())


@functools.lru_cache(maxsize=64)
def _load(file: Path, version: object, dumped: str) -> LoadedClip:
    settings = ClipSettings.model_validate_json(dumped)
    loaded = (_from_bvh if file.suffix.lower() == ".bvh" else _from_deepmimic)(file, settings)
    clip = grounded(loaded.clip)
    if settings.loop is None and not clip.loops and clip.seconds < _SHORT_SECONDS:
        log.warning(
            f"{file.name} lasts {clip.seconds:.1f} s and does not seem to loop, so every episode "
            "will be as short. If it is one cycle, give it `loop: true`."
        )
    return loaded._replace(clip=clip.towards(*settings.goal) if settings.goal else clip)


def _from_bvh(file: Path, settings: ClipSettings) -> LoadedClip:
    motion = read_bvh(file)
    count = len(motion.values)
    facts = {"format": "bvh", "frames": count, "seconds": (count - 1) * motion.frame_seconds}
    motion = dataclasses.replace(motion, values=_chosen(motion.values, settings))
    check_length(file, (len(motion.values) - 1) * motion.frame_seconds)
    found = retarget(motion.animation(), settings)
    return LoadedClip(_looped(found.clip, settings.loop), facts | {"skeleton": found.facts}, found)


def _from_deepmimic(file: Path, settings: ClipSettings) -> LoadedClip:
    if given := [name for name in _FOR_BVH if getattr(settings, name) not in (None, {})]:
        raise UsageError(f"{file} is already of the humanoid, and `{given[0]}` is only for BVH.")
    rows = read_deepmimic(file)
    facts = {"format": "deepmimic", "frames": len(rows.values), "seconds": float(rows.times[-1])}
    rows = rows._replace(values=_chosen(rows.values, settings))
    check_length(file, rows.times[-1])
    clip, loop = rows.as_clip(), settings.loop
    if rows.loops and not settings.frames and loop is not False:
        return LoadedClip(closed(clip), facts)
    return LoadedClip(_looped(clip, loop if rows.loops else bool(loop)), facts)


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
