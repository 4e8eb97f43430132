"""Loads a clip from a BVH, glTF, FBX or DeepMimic file."""

import functools
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from canter.core.errors import SettingError, UsageError
from canter.core.settings import Values, validated
from canter.motion.clips.clip import Clip
from canter.motion.clips.clip_source import ClipSource
from canter.motion.clips.gait import generated_walk
from canter.motion.clips.settings import ClipSettings
from canter.motion.reading.bvh import read_bvh_animation
from canter.motion.reading.deepmimic import read_deepmimic
from canter.motion.reading.fbx import read_fbx
from canter.motion.reading.files import check_length, frame_range
from canter.motion.reading.gltf import read_gltf
from canter.motion.retargeting.finishing import (
    NEAR,
    best_cycle,
    closed,
    closed_evenly,
    grounded,
    levelled,
)
from canter.motion.retargeting.retarget import retarget
from canter.tasks import CLIP_SUFFIXES

log = logging.getLogger(__name__)

_SHORT_SECONDS = 1
_FOR_SKELETONS = ("up", "facing", "scale", "t_pose", "joints")
_FOR_SCENES = ("animation", "character")
_READERS = {
    ".bvh": ("bvh", read_bvh_animation),
    ".glb": ("gltf", read_gltf),
    ".gltf": ("gltf", read_gltf),
    ".fbx": ("fbx", read_fbx),
}
"""By suffix: the format's name, and its reader. Any other clip is DeepMimic's."""


class LoadedClip(NamedTuple):
    """A clip, with a description of the file that it came from."""

    clip: Clip
    facts: Values
    """The file's format and length, and how its skeleton was read, for `canter inspect`."""


def load_clip(path: str | os.PathLike[str], **settings: object) -> Clip:
    """Load a motion file as a `Clip`. `settings` are the fields of `ClipSettings`."""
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
        kinds = ", ".join(_READERS)
        raise UsageError(f"{file} is not a clip: those are {kinds} files, or DeepMimic's .txt.")
    status = file.stat() if file.exists() else None
    return _load(file, status and (status.st_mtime_ns, status.st_size), settings.model_dump_json())


@functools.lru_cache(maxsize=64)
def _load(file: Path, version: object, dumped: str) -> LoadedClip:
    settings = ClipSettings.model_validate_json(dumped)
    loaded = (_from_skeleton if file.suffix.lower() in _READERS else _from_deepmimic)(
        file, settings
    )
    clip = grounded(loaded.clip) if loaded.clip.source else levelled(loaded.clip)
    if settings.loop is None and not clip.loops and clip.seconds < _SHORT_SECONDS:
        log.warning(
            f"{file.name} lasts {clip.seconds:.1f} s and does not seem to loop, so every episode "
            "will be as short. If it is one cycle, give it `loop: true`."
        )
    return loaded._replace(clip=clip.towards(*settings.goal) if settings.goal else clip)


def _from_skeleton(file: Path, settings: ClipSettings) -> LoadedClip:
    format, read = _READERS[file.suffix.lower()]
    if format == "bvh":
        _refuse(settings, _FOR_SCENES, f"{file} holds one animation of one character")
    motion = read(file, settings)
    count = motion.file_frames or len(motion.positions)
    facts: Values = {"format": format} | ({"animation": motion.name} if motion.name else {})
    facts |= {"frames": count, "seconds": (count - 1) * motion.frame_seconds}
    found = retarget(motion, settings)
    clip, first = _looped(found.clip, settings.loop)
    clip = replace(clip, source=ClipSource.of(found, clip, first))
    return LoadedClip(clip, facts | {"skeleton": found.facts})


def _from_deepmimic(file: Path, settings: ClipSettings) -> LoadedClip:
    _refuse(settings, _FOR_SKELETONS + _FOR_SCENES, f"{file} is one clip, of the humanoid already")
    rows = read_deepmimic(file)
    facts = {"format": "deepmimic", "frames": len(rows.values), "seconds": float(rows.times[-1])}
    rows = rows._replace(values=rows.values[frame_range(file, len(rows.values), settings)])
    check_length(file, rows.times[-1])
    clip, loop = rows.as_clip(), settings.loop
    if rows.loops and not settings.frames and loop is not False:
        return LoadedClip(closed_evenly(clip), facts)
    return LoadedClip(_looped(clip, loop if rows.loops else bool(loop))[0], facts)


def _refuse(settings: ClipSettings, names: tuple[str, ...], reason: str) -> None:
    if given := [name for name in names if getattr(settings, name) not in (None, {})]:
        raise UsageError(f"{reason}, so `{given[0]}` does not apply. Leave it out.")


def _looped(clip: Clip, wanted: bool | None) -> tuple[Clip, int]:
    """The best cycle if one is `wanted` or else all of `clip`, and the frame where it starts."""
    frames, gap = best_cycle(clip)
    is_loop = gap < NEAR if wanted is None else wanted
    return (closed(Clip(clip.poses[frames])).turned(0), frames.start) if is_loop else (clip, 0)
