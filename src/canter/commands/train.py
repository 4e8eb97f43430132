"""`canter.train` and `canter.resume`."""

import numbers
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload

from canter.agent.agent import Agent
from canter.commands.continuation import Continuation
from canter.commands.seeds import resume_seeds, start_seeds
from canter.commands.start import Caller, train_run
from canter.config.layers import SettingLayers
from canter.config.offline import choose_learner_for_data
from canter.config.targets import add_target
from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.core.system.notebooks import is_interactive
from canter.runs.folder import RunFolder
from canter.runs.replacement import finish_replacement
from canter.runs.seed_folder import SeedFolder
from canter.training.reports import Callback
from canter.training.run_writer import read_config

PathLike = str | os.PathLike[str]
T = TypeVar("T")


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
    eval_env: object = None,
    envs: int | None = None,
    warm_start: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    track: str | None = None,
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
    eval_env: object = None,
    envs: int | None = None,
    warm_start: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    track: str | None = None,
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
    eval_env: object = None,
    envs: int | None = None,
    warm_start: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
    track: str | None = None,
    seeds: int | None = None,
) -> Agent | list[Agent]:
    """Train an agent, and return the run's result.

    The result is whichever of the best evaluated agent and the latest one plays better in fresh
    episodes at the end. Without evaluations, under self-play and with lessons, it is the latest.

    Args:
        target: A Gymnasium id, `file.py:make`, a YAML settings file, a function or class that
            builds an environment, an environment, or data to learn from, such as a table.
        algo: The learner. By default `ppo`, or for a goal environment one with hindsight. For data,
            `iql` if it has rewards, and otherwise `bc`.
        steps: The run's total decisions. By default it ends when an evaluation reaches the
            environment's reward threshold, or at one million.
        seed: All randomness derives from it. 0 unless the settings name another.
        out: The run folder. Without one, nothing is written.
        settings: Nested like the YAML file, over which it takes precedence.
        callback: Called with a `Report` for each row of metrics. It can log, or stop the run.
        eval_env: The environment that evaluations play, if it is not the `target`: an object, a
            function or an id. For a variant with other arguments, set `evaluation.env`.
        envs: How many environments are stepped side by side.
        warm_start: A run or an agent file whose weights to start from.
        force: Replace a run that is already in `out`, once the new one has done its first update.
        progress: Show progress on standard error.
        track: `wandb` or `mlflow`, to send the settings, metrics, videos and result there.
        seeds: Train this many runs, from `seed` upwards and into `out/seed-K`, and return a list
            of their results. The callback gets every seed's rows, and `Report.seed` says whose.

    Raises:
        UsageError: The request cannot work. Nothing has been changed.
        RunError: The run failed. What could be saved has been.
        KeyboardInterrupt: After Ctrl-C in a script. Once training has begun, its attribute `agent`
            is the latest agent, or with `seeds` a list. In a notebook or at a prompt, that is
            returned instead.
    """
    if isinstance(warm_start, Agent):
        raise UsageError(
            "`warm_start` is a run folder or an agent file. Write the agent with agent.save(path), "
            "or go on with its run by canter.resume(agent)."
        )
    layers = SettingLayers()
    given = add_target(layers, target)
    layers.add({} if settings is None else settings, "settings")
    named: Values = {"learner.kind": algo, "steps": steps, "seed": seed, "env.count": envs}
    layers.add_given(named | {"warm_start": warm_start})
    choose_learner_for_data(layers)
    caller = Caller(given, callback, progress, _add_eval_env(layers, eval_env), track)
    folder = None if out is None else Path(out)
    if seeds is None:
        run = RunFolder(folder) if folder else None
        return _until_interrupted(lambda: train_run(layers, run, caller, force=force))
    if isinstance(seeds, bool) or not isinstance(seeds, numbers.Integral) or seeds < 1:
        raise UsageError(f"`seeds` is how many runs to train, such as 3, and not {seeds!r}.")
    return _until_interrupted(lambda: start_seeds(layers, int(seeds), folder, caller, force=force))


def resume(
    run: PathLike | Agent,
    env: object = None,
    *,
    eval_env: object = None,
    steps: float | str | None = None,
    settings: Mapping[str, object] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    track: str | None = None,
) -> Any:
    """Continue a run from its newest whole checkpoint, and return its result as `train` does.

    That is an `Agent`, or for a folder of several seeds a list of them.

    Args:
        run: The run folder, or the agent that `train` or `resume` returned. The agent's run goes
            on from its last step: in its folder if it has one, and otherwise in memory.
        env: The factory or environment, for a folder whose run began from one that has no name.
        eval_env: The same for the environment that evaluations play.
        steps: A new total for the whole run. Schedules stretch over it.
        settings: Changes that alter no stored shape, such as rates and intervals.
        callback: As for `train`.
        progress: Show progress on standard error.
        track: As for `train`. A run that was tracked before goes on in the same tracked run.
    """
    if isinstance(run, Agent):
        earlier = Continuation.of(run)
    elif isinstance(run, str | os.PathLike):
        earlier = Continuation(None, None, RunFolder(Path(run)))
    else:
        raise UsageError(f"give a run folder or one Agent, not a {type(run).__name__}.")
    folder, seeds = earlier.folder, None
    if folder:
        finish_replacement(folder.path)
        seeds = parent if (parent := SeedFolder(folder.path)).exists else None
        layers = SettingLayers() if seeds else read_config(RunFolder.existing(folder.path))
    else:
        layers = next(iter(earlier.snapshots.values())).layers()
    stored_ids = layers.get("env.id"), layers.get("evaluation.env.id")
    layers.add({} if settings is None else settings, "settings")
    layers.add_given({"steps": steps})
    # What the agent remembers gives way to an environment that the changed settings name.
    given = earlier.env if layers.get("env.id") == stored_ids[0] else None
    held_out = earlier.eval_env if layers.get("evaluation.env.id") == stored_ids[1] else None
    caller = Caller(
        given if env is None else _add_env_again(layers, env),
        callback,
        progress,
        held_out if eval_env is None else _add_eval_env(layers, eval_env),
        track,
    )
    if seeds:
        return _until_interrupted(lambda: resume_seeds(seeds, layers, caller))
    return _until_interrupted(
        lambda: train_run(layers, folder, caller, resumes=True, snapshots=earlier.snapshots)
    )


def _until_interrupted(training: Callable[[], T]) -> T:
    """Return `training()`. In a notebook or at a prompt, Ctrl-C returns the agent so far instead.

    In a script it stays an exception, or nothing could stop a loop over several runs.
    """
    try:
        return training()
    except KeyboardInterrupt as interrupt:
        if not (is_interactive() and (agent := vars(interrupt).get("agent"))):
            raise
        what = (
            "These are the agents so far, each of"
            if isinstance(agent, list)
            else "This is the agent so far,"
        )
        print(f"Interrupted. {what} which canter.resume takes.", file=sys.stderr)
        return agent


def _add_env_again(layers: SettingLayers, env: object) -> object:
    """Like `add_target`, but an object that has no name leaves the stored `env.id` in place."""
    given = add_target(named := SettingLayers(), env)
    if named.get("env.id") is not None or given is None:
        add_target(layers, env)
    return given


def _add_eval_env(layers: SettingLayers, eval_env: object) -> object:
    """Add the settings that `eval_env` stands for, and return it unless they hold all of it."""
    if eval_env is None:
        return None
    given = add_target(named := SettingLayers(), eval_env)
    if named.file or named.values.keys() != {"env"}:
        raise UsageError(
            f"`eval_env` should be an environment, a factory or an id, not {eval_env}."
        )
    # An object's `id` is null, which tells a later resume that the object is needed again.
    layers.add({"evaluation.env": named.values["env"]}, "eval_env")
    if not layers.get("evaluation.env.kwargs"):  # Training's would override its own arguments.
        layers.add({"evaluation.env.kwargs": None}, "eval_env")
    if layers.get("evaluation.every") == 0 and not layers.is_from_caller("evaluation.every"):
        layers.add({"evaluation.every": "auto"}, "eval_env")  # The run had nothing to play so far.
    return given
