"""What a report reads of each run: its settings, its spaces and its metrics."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from canter.agent.file import FORMAT, AgentMetadata
from canter.config.paths import absolute, map_paths, relative
from canter.core.behaviour import Behaviour
from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.runs.folder import RunFolder
from canter.runs.metrics import Row, read_rows
from canter.runs.seed_folder import SeedFolder
from canter.runs.yaml_files import read_yaml


class Series(NamedTuple):
    """The finite values of one metric, with the step and the time of each."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    @property
    def recent_mean(self) -> float:
        """The mean of the last tenth of the values."""
        return float(self.values[-max(len(self.values) // 10, 1) :].mean())


@dataclass(frozen=True)
class RunHistory:
    """The settings, spaces and metrics of one run, or of one behaviour of a run."""

    name: str
    folder: RunFolder
    settings: Values
    """Settings by dotted key. File paths are relative to the folder that `name` is relative to."""
    behaviour: Behaviour | None
    """None until the run has saved an agent."""
    metrics: dict[str, Series]

    def last(self, name: str) -> float | None:
        """The latest value of the metric `name`, or None if the run has none."""
        return float(self.metrics[name].values[-1]) if name in self.metrics else None


def read_histories(paths: Sequence[Path]) -> list[RunHistory]:
    """Read every run in `paths`. Each path is a run, or a folder with runs at any depth."""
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
        # A seed that has not started has nothing to show, and its settings are not yet resolved.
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


def _history(folder: RunFolder, base: Path) -> RunHistory:
    path, metadata = folder.path.resolve(), _agent_metadata(folder)

    def from_base(file: Path, start: Path) -> str:
        return relative(Path(absolute(file, start)), base)

    if not isinstance(values := read_yaml(folder.config)[0], dict):
        raise UsageError(f"{folder.config} holds no settings. Mend it, or leave that run out.")
    settings = dict(_flattened(map_paths(values, from_base, path)))
    if metadata:  # A composed run has the settings of its first parent.
        settings["learner.kind"] = metadata.provenance.learner
    name = (path.relative_to(base) if path.is_relative_to(base) else path).as_posix()
    behaviour = metadata.behaviour if metadata else None
    return RunHistory(name, folder, settings, behaviour, _columns(list(read_rows(path))))


def _flattened(section: Values, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _agent_metadata(folder: RunFolder) -> AgentMetadata | None:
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
