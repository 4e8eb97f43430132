"""What a report reads of each run: its settings, its spaces and its metrics."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from canter.agent.agent import Agent
from canter.agent.file import FORMAT, AgentMetadata
from canter.collect.multiagent.collector import LANE_COUNT
from canter.commands.continuation import Continuation
from canter.config.paths import absolute, map_paths, relative
from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.runs.folder import RunFolder
from canter.runs.metrics import read_rows
from canter.runs.seed_folder import SeedFolder
from canter.runs.yaml_files import read_yaml
from canter.training.diagnosis.history import History, series_by_name
from canter.training.snapshot import Snapshot


@dataclass(frozen=True)
class RunHistory(History):
    """The `History` of a run, with the run's name and its folder if it has one.

    File paths in its settings are relative to the folder that `name` is relative to.
    """

    name: str
    folder: RunFolder | None


def read_histories(runs: Sequence[Path | Agent]) -> list[RunHistory]:
    """Read every run in `runs`: run folders, folders of them at any depth, and trained agents."""
    if not runs:
        raise UsageError("there is no run to report on. Name at least one.")
    paths = [run for run in runs if isinstance(run, Path)]
    in_memory: list[RunHistory] = []
    for number, agent in enumerate((run for run in runs if isinstance(run, Agent)), 1):
        if (end := Continuation.of(agent)).folder:
            paths.append(end.folder.path)
        for name, snapshot in end.snapshots.items():
            label = f"agent {number}" + f", {name}" * (len(end.snapshots) > 1)
            in_memory.append(_of_snapshot(snapshot, label))
    return (_in_folders(paths) if paths else []) + in_memory


def _of_snapshot(snapshot: Snapshot, name: str) -> RunHistory:
    settings, checkpoint = dict(_flattened(snapshot.layers().values)), snapshot.checkpoint
    behaviour = AgentMetadata.model_validate(checkpoint.body["agent"]).behaviour
    is_scene = LANE_COUNT in checkpoint.tensors
    return RunHistory(settings, behaviour, series_by_name(snapshot.rows), is_scene, name, None)


def _in_folders(paths: Sequence[Path]) -> list[RunHistory]:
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
    metrics = series_by_name(list(read_rows(path)))
    return RunHistory(settings, behaviour, metrics, _is_scene(folder), name, folder)


def _is_scene(folder: RunFolder) -> bool:
    """Whether the run's checkpoint is that of a scene. No setting says so."""
    try:
        checkpoint = folder.checkpoints.newest(lambda name: name == LANE_COUNT)
    except (UsageError, OSError):  # The run may be replacing it.
        return False
    return bool(checkpoint and checkpoint.tensors)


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
