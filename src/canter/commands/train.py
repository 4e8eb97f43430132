"""Starting a run, and resuming one."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from canter.agent.agent import Agent
from canter.agent.file import read_agent
from canter.config.layers import SettingLayers, Values
from canter.config.targets import add_target
from canter.core.errors import UsageError, for_caller, setting_hint
from canter.core.ranks import rank, rank_count
from canter.core.system.runtime import configure_jax
from canter.envs.cameras import choose_opengl
from canter.envs.multiagent.opening import is_scene
from canter.learners.kinds import is_offline
from canter.runs.folder import RunFolder
from canter.runs.replacement import finish_replacement
from canter.runs.seed_folder import SeedFolder
from canter.training.agreement import check_same_machines
from canter.training.build.parts import assemble, find_factory
from canter.training.build.threads import run_threads
from canter.training.display import Display
from canter.training.launch import Launcher, check_same_learner, read_warm_start
from canter.training.loop import Loop
from canter.training.reports import Callback
from canter.training.run_writer import COMPOSED, read_config
from canter.training.scene_runs import SceneRun

PathLike = str | os.PathLike[str]


def train(
    target: Any,
    algo: str | None = None,
    steps: float | str | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    *,
    envs: int | None = None,
    warm_start: PathLike | None = None,
    force: bool = False,
    progress: bool = True,
) -> Agent:
    """Train an agent, and return the run's result.

    That is whichever of the best evaluated agent and the latest one plays better in fresh episodes
    at the end. Without evaluations, under self-play and with lessons, it is the latest.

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

    Raises:
        UsageError: The request cannot work. Nothing has been changed.
        RunError: The run failed. What could be saved has been.
    """
    layers = SettingLayers()
    given = add_target(layers, target)
    layers.add({} if settings is None else settings, "settings")
    named: Values = {"learner.kind": algo, "steps": steps, "seed": seed, "env.count": envs}
    layers.add_given(named | {"warm_start": warm_start})
    folder = None if out is None else Path(out)
    return start_run(layers, given, folder, force=force, callback=callback, progress=progress)


def resume(
    run: PathLike,
    env: Any = None,
    *,
    steps: float | str | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Agent:
    """Continue a run from its newest whole checkpoint, and return its result as `train` does.

    Args:
        run: The run folder.
        env: The factory or environment, for a run that began from one that has no name.
        steps: A new total for the whole run. Schedules stretch over it.
        settings: Changes that alter no stored shape, such as rates and intervals.
        callback: As for `train`.
        progress: Show progress on standard error.
    """
    finish_replacement(Path(run))
    folder = RunFolder.existing(Path(run))
    layers = read_config(folder)
    stored_name = layers.get("env.id")
    given = None if env is None else add_target(layers, env)
    if layers.get("env.id") is None:
        layers.add_given({"env.id": stored_name})
    layers.add({} if settings is None else settings, "settings")
    layers.add_given({"steps": steps})
    return resume_run(folder, layers, given, callback=callback, progress=progress)


def start_run(
    layers: SettingLayers,
    given: Any,
    out: Path | None,
    *,
    force: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
    until_first_update: bool = False,
) -> Agent:
    """Train the run that `layers` describes, or only `until_first_update`, to try its settings."""
    with ExitStack() as stack, layers.locating():
        stack.enter_context(run_threads(layers, {}))
        launcher = _launcher(stack, out, callback, progress=progress)
        if until_first_update:
            launcher.first_update.actions.append(launcher.stop)
        if layers.get("env.placement"):  # From another run's settings file.
            layers.add({"env.placement": None}, "")
        load_plugins(layers)
        warm, inherited = read_warm_start(layers)
        folder = RunFolder(out) if out else None
        layers.provisional(inherited)
        if folder:
            if rank() == 0:
                finish_replacement(folder.path)
            _check_holds_no_seeds(folder)
            folder.check_free(force=force)
        source = find_factory(layers, given, inherited, stack)
        if source and is_scene(source):
            return SceneRun(launcher, layers, source, inherited, folder).start(force=force)
        parts = assemble(layers, source, inherited, stack)
        return launcher.begin(parts, warm, folder, force=force).run()


def resume_run(
    folder: RunFolder,
    layers: SettingLayers,
    given: Any,
    *,
    callback: Callback | None = None,
    progress: bool = True,
) -> Agent:
    """`layers` is the run's own settings file, with any changes on top."""
    with ExitStack() as stack, layers.locating():
        stack.enter_context(run_threads(layers, folder.checkpoints.newest_body()))
        run = resumed(
            _launcher(stack, folder.path, callback, progress=progress), folder, layers, given
        )
        return run.resume() if isinstance(run, SceneRun) else run.run()


def resumed(
    launcher: Launcher, folder: RunFolder, layers: SettingLayers, given: Any
) -> Loop | SceneRun:
    """Ready to go on, or to begin if it has no checkpoint yet."""
    stack = launcher.stack
    if rank() == 0:
        stack.enter_context(folder.locked())
    load_plugins(layers)
    _check_can_go_on(folder, layers, given)
    inherited = {} if folder.checkpoints.steps() else read_warm_start(layers)[1]
    source = find_factory(layers, given, inherited, stack)
    if source and is_scene(source):
        return SceneRun(launcher, layers, source, inherited, folder)
    return launcher.take_up(layers, lambda: assemble(layers, source, inherited, stack), folder)


def _launcher(
    stack: ExitStack, out: Path | None, callback: Callback | None, *, progress: bool
) -> Launcher:
    configure_jax()
    if rank_count() > 1:
        check_same_machines(out)
    return Launcher(stack, stack.enter_context(Display(quiet=not progress or rank() > 0)), callback)


def _check_holds_no_seeds(folder: RunFolder) -> None:
    if SeedFolder(folder.path).exists:
        fix = for_caller(command="Give --seeds, or another folder.", python="Choose another one.")
        raise UsageError(f"{folder.path} holds several seeds. {fix}")


def _check_can_go_on(folder: RunFolder, layers: SettingLayers, given: Any) -> None:
    if folder.root != folder.path:
        raise UsageError(f"{folder.path} is one behaviour of a run. Resume {folder.root}.")
    if folder.checkpoints.steps():
        check_same_learner(layers, folder)
    elif folder.agent.exists() and read_agent(folder.agent)[1].learner == COMPOSED:
        fix = for_caller(
            command="Compose again with more --updates, or train a new run --from it.",
            python="Compose again with more updates=, or train a new run with warm_start=.",
        )
        raise UsageError(f"{folder.path} was composed, and has no training to continue. {fix}")
    is_named = given is not None or layers.get("env.id") is not None
    if not (is_named or is_offline(layers.resolve().learner.kind)):
        raise UsageError(
            f"{folder.path} began from a Python object. Pass it again, as in "
            "canter.resume(run, env=make), or name a factory with "
            f"{setting_hint('env.id', 'file.py:make')}."
        )


def load_plugins(layers: SettingLayers) -> None:
    if layers.get("evaluation.video"):
        choose_opengl()
    layers.load_plugins()
