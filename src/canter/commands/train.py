"""`canter.train` and `canter.resume`."""

import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

from canter.agent.agent import Agent
from canter.commands.seeds import resume_seeds, start_seeds
from canter.commands.start import Caller, train_run
from canter.config.layers import SettingLayers
from canter.config.targets import add_target
from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.runs.folder import RunFolder
from canter.runs.replacement import finish_replacement
from canter.runs.seed_folder import SeedFolder
from canter.training.reports import Callback
from canter.training.run_writer import read_config

PathLike = str | os.PathLike[str]


@overload
def train(
    target: object,
    algo: str | None = None,
    steps: float | str | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    callback: Callback | None = None,
    *,
    envs: int | None = None,
    warm_start: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    seeds: None = None,
) -> Agent: ...
@overload
def train(
    target: object,
    algo: str | None = None,
    steps: float | str | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    callback: Callback | None = None,
    *,
    envs: int | None = None,
    warm_start: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    seeds: int,
) -> list[Agent]: ...
def train(
    target: object,
    algo: str | None = None,
    steps: float | str | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    callback: Callback | None = None,
    *,
    envs: int | None = None,
    warm_start: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    seeds: int | None = None,
) -> Agent | list[Agent]:
    """Train an agent, and return the run's result.

    The result is whichever of the best evaluated agent and the latest one plays better in fresh
    episodes at the end. Without evaluations, under self-play and with lessons, it is the latest.

    Args:
        target: A Gymnasium id, `file.py:make`, a YAML settings file, a function or class that
            builds an environment, an environment, or demonstrations to clone.
        algo: The learner. By default `ppo`, or for a goal environment one with hindsight.
        steps: The run's total decisions. By default it ends when an evaluation reaches the
            environment's reward threshold, or at one million.
        seed: All randomness derives from it. 0 unless the settings name another.
        out: The run folder. Without one, nothing is written.
        settings: Nested like the YAML file, over which it takes precedence.
        callback: Called with a `Report` for each row of metrics. It can log, or stop the run.
        envs: How many environments are stepped side by side.
        warm_start: A run or an agent file whose weights to start from.
        force: Replace a run that is already in `out`, once the new one has done its first update.
        progress: Show progress on standard error.
        seeds: Train this many runs, from `seed` upwards and into `out/seed-K`, and return a list
            of their results. The callback gets every seed's rows, and `Report.seed` says whose.

    Raises:
        UsageError: The request cannot work. Nothing has been changed.
        RunError: The run failed. What could be saved has been.
    """
    layers = SettingLayers()
    given = add_target(layers, target)
    layers.add({} if settings is None else settings, "settings")
    named: Values = {"learner.kind": algo, "steps": steps, "seed": seed, "env.count": envs}
    layers.add_given(named | {"warm_start": warm_start})
    folder, caller = None if out is None else Path(out), Caller(given, callback, progress)
    if seeds is None:
        return train_run(layers, RunFolder(folder) if folder else None, caller, force=force)
    if isinstance(seeds, bool) or not isinstance(seeds, numbers.Integral) or seeds < 1:
        raise UsageError(f"`seeds` is how many runs to train, such as 3, and not {seeds!r}.")
    return start_seeds(layers, int(seeds), folder, caller, force=force)


def resume(
    run: PathLike,
    env: object = None,
    *,
    steps: float | str | None = None,
    settings: Mapping[str, object] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Any:
    """Continue a run from its newest whole checkpoint, and return its result as `train` does.

    That is an `Agent`, or for a folder of several seeds a list of them.

    Args:
        run: The run folder.
        env: The factory or environment, for a run that began from one that has no name.
        steps: A new total for the whole run. Schedules stretch over it.
        settings: Changes that alter no stored shape, such as rates and intervals.
        callback: As for `train`.
        progress: Show progress on standard error.
    """
    finish_replacement(path := Path(run))
    has_seeds = SeedFolder(path).exists
    layers = SettingLayers() if has_seeds else read_config(RunFolder.existing(path))
    given = None
    if env is not None:
        given = add_target(named := SettingLayers(), env)
        if named.get("env.id") is not None or given is None:  # An object leaves the stored name.
            add_target(layers, env)
    layers.add({} if settings is None else settings, "settings")
    layers.add_given({"steps": steps})
    caller = Caller(given, callback, progress)
    if has_seeds:
        return resume_seeds(SeedFolder(path), layers, caller)
    return train_run(layers, RunFolder(path), caller, resumes=True)
