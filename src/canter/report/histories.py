"""What a report reads of each run: its settings, its spaces and its metrics."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from canter.agent.file import FORMAT, AgentMetadata
from canter.config.paths import absolute, map_paths, relative
from canter.core.behaviour import Behaviour
from canter.core.errors import UsageError
from canter.runs.folder import RunFolder
from canter.runs.metrics import Row, read_rows
from canter.runs.seed_folder import SeedFolder
from canter.runs.yaml_files import read_yaml


class Series(NamedTuple):
    """One metric, in the rows that have it."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    @property
    def lately(self) -> float:
        """Its mean over the last tenth of those."""
        return float(self.values[-max(len(self.values) // 10, 1) :].mean())


@dataclass(frozen=True)
class History:
    name: str
    folder: RunFolder
    settings: dict[str, Any]
    """By dotted key. Paths start from the same folder as all runs' names."""
    behaviour: Behaviour | None
    """None until it has saved an agent."""
    metrics: dict[str, Series]

    def last(self, name: str) -> float | None:
        return float(self.metrics[name].values[-1]) if name in self.metrics else None


def read_histories(paths: Sequence[Path]) -> list[History]:
    """A path is a run, with all its behaviours, or a folder with runs at any depth."""
    if not paths:
        raise UsageError("there is no run to report on. Name at least one.")
    found = ([*_runs_in(path)] or [RunFolder.existing(path)] for path in paths)
    folders = {each.path.resolve(): each for runs in found for each in runs}
    try:
        base = Path(os.path.commonpath([path.parent for path in folders]))
    except ValueError:  # They are on different drives.
        base = Path()
    base = base.parent if all(path.name.startswith("seed-") for path in folders) else base
    return [_history(folder, base) for folder in folders.values()]


def _runs_in(path: Path) -> Iterator[RunFolder]:
    if (parent := SeedFolder(path)).exists:
        seeds = list(parent.runs.values())
        # One that waits for its turn has nothing to show, and its settings are not yet resolved.
        begun = [run for run in seeds if any(read_rows(run.path))]
        for run in begun or seeds[:1]:
            yield from _runs_in(run.path)
    elif (run := RunFolder(path)).config.exists() and run.is_run():
        yield RunFolder.existing(path)
        yield from run.others.values()
    else:
        for below in sorted(x for x in path.glob("[!.]*") if x.is_dir()):
            if not path.resolve().is_relative_to(below.resolve()):  # A link may lead back up.
                yield from _runs_in(below)


def _history(folder: RunFolder, base: Path) -> History:
    path, card = folder.path.resolve(), _card(folder)

    def from_base(file: Path, start: Path) -> str:
        return relative(Path(absolute(file, start)), base)

    if not isinstance(values := read_yaml(folder.config)[0], dict):
        raise UsageError(f"{folder.config} holds no settings. Mend it, or leave that run out.")
    settings = dict(_flattened(map_paths(values, from_base, path)))
    if card:  # A composed run has the settings of its first parent.
        settings["learner.kind"] = card.provenance.learner
    name = (path.relative_to(base) if path.is_relative_to(base) else path).as_posix()
    behaviour = card.behaviour if card else None
    return History(name, folder, settings, behaviour, _columns(list(read_rows(path))))


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _card(folder: RunFolder) -> AgentMetadata | None:
    try:
        return AgentMetadata.model_validate(FORMAT.read(folder.agent, wanted=lambda name: False)[1])
    except (UsageError, ValidationError):
        return None


def _columns(rows: list[Row]) -> dict[str, Series]:
    def column(name: str) -> np.ndarray:
        cells = [row.get(name) for row in rows]
        return np.array([x if isinstance(x, int | float) else np.nan for x in cells], float)

    columns = {name: column(name) for name in set(itertools.chain.from_iterable(rows))}
    steps, seconds = column("step"), np.nan_to_num(column("seconds"))
    return {
        name: Series(steps[is_there], seconds[is_there], values[is_there])
        for name, values in sorted(columns.items())
        if (is_there := np.isfinite(values)).any()
    }
