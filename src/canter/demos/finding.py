"""Resolves a `demos` setting to a table, .demo files or a Minari dataset, and reads them."""

import dataclasses
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np

from canter.core.errors import UsageError, import_extra, suggest
from canter.core.recording import Recording
from canter.demos.minari_files import data_folder, read_dataset
from canter.demos.tables.settings import DataSettings
from canter.demos.tables.sources import is_table
from canter.experience.demonstrations import DemoSettings

if TYPE_CHECKING:
    from canter.demos.tables.reading import TableRecording

AnyRecording: TypeAlias = "Recording | TableRecording"

_MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def is_dataset_id(name: str, folder: Path) -> bool:
    """Whether `name` has the form of a Minari id, and is not an existing path in `folder`."""
    return bool(_MINARI_ID.fullmatch(name)) and not (folder / name).exists()


def locate(name: str) -> Path:
    """The path for `name`: the dataset's folder if it is a Minari id, and else `name` itself."""
    if not is_dataset_id(name, Path.cwd()):
        return Path(name)
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari/datasets"), name)


def holds_demonstrations(name: str) -> bool:
    """Whether `name` is a table, a .demo file, a folder of .demo files, or a Minari dataset."""
    path = locate(name)
    return is_table(path) or is_demo(path) or bool(data_folder(path) or _demo_files(path))


def has_rewards(name: str, reward_column: object) -> bool:
    """Whether the data called `name` has rewards. Of a table, only its `data.reward` is asked."""
    if data := data_folder(locate(name)):
        return read_dataset(data, name, until_reward=True).has_rewards
    if is_demo(path := locate(name)) or _demo_files(path):
        return read_recording(DemoSettings(demos=name, interleaved=False)).has_rewards
    return reward_column is not None


def is_demo(path: Path) -> bool:
    return path.suffix.lower() == ".demo" and not path.is_dir()


def read_recording(
    settings: DemoSettings, *, presumed: bool | None = None, data: DataSettings | None = None
) -> AnyRecording:
    """Read the demonstrations that `settings.demos` names, joining the files of a folder.

    `presumed` is whether uncompressed images are taken to be interleaved, where neither
    `settings.interleaved` nor the images themselves say. `data` says what the columns of a table
    mean.
    """
    name = str(settings.demos)
    path = locate(name)
    try:
        if is_table(path):
            return import_extra("canter.demos.tables.reading", "demos").read_table(path, data)
        if folder := data_folder(path):
            return read_dataset(folder, name)
        if path.is_file() and (folder := data_folder(path.parent)):
            raise UsageError(f"{path} is part of a Minari dataset. Name its folder, {folder}.")
        if not (files := [path] if path.is_file() else _demo_files(path)):
            raise UsageError(_why_none(name, path))
        reader, shift = import_extra("canter.unity.demo", "demos"), settings.action_shift
        order = {"interleaved": settings.interleaved, "presumed": presumed}
        parts = reader.with_common_dtypes([reader.read_demo(x, shift, **order) for x in files])
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or name}: {error.strerror}") from None
    return _joined(name, parts)


def _demo_files(folder: Path) -> list[Path]:
    """The .demo files in `folder`, except hidden ones such as macOS adds to archives."""
    return sorted(file for file in folder.glob("[!.]*") if is_demo(file))


def _why_none(name: str, path: Path) -> str:
    if path.is_dir():
        return f"{path} holds no .demo file and no Minari dataset. Record one, or name its folder."
    if path != Path(name):
        return (
            f"'{name}' is neither a path nor a Minari dataset on this machine. "
            f"If it is a public one, fetch it with `minari download {name}`."
        )
    others = [file.name for file in _demo_files(path.parent)]
    return f"{path} does not exist.{' ' + suggest(path.name, others) if others else ''}"


def _joined(label: str, parts: list[Recording]) -> Recording:
    """Concatenate recordings, each starting a new episode. Their spaces must be equal."""
    first = parts[0]
    for other in parts[1:]:
        for half in ("observation_space", "action_space"):
            if getattr(first, half) != getattr(other, half):
                sides = "".join(f"\n  {x.label}: {getattr(x, half)}" for x in (first, other))
                raise UsageError(f"the files in {label} differ in their spaces.{sides}")
    if len(parts) == 1:
        return first
    width = max(0 if part.mask is None else part.mask.shape[1] for part in parts)
    masks = [np.ones((len(x.first), width), bool) if x.mask is None else x.mask for x in parts]
    names = ("observation", "action", "reward", "first", "terminal")
    columns = ({name: getattr(part, name) for name in names} for part in parts)
    joined = jax.tree.map(lambda *pieces: np.concatenate(pieces), *columns)
    mask = np.concatenate(masks) if width else None
    return dataclasses.replace(first, label=label, mask=mask, **joined)
