"""Starting or resuming one run, from its settings to its result."""

import functools
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from canter.agent.agent import Agent
from canter.agent.file import read_agent
from canter.collect.jax import JaxCollector
from canter.commands.continuation import hand_over
from canter.config.layers import SettingLayers
from canter.config.resolve import provisional_settings
from canter.core.errors import UsageError, for_caller
from canter.core.ranks import rank, rank_count
from canter.core.system.runtime import configure_jax
from canter.envs.cameras import choose_opengl
from canter.envs.multiagent.opening import is_scene
from canter.runs.folder import RunFolder
from canter.runs.replacement import finish_replacement
from canter.runs.seed_folder import SeedFolder
from canter.trackers.kinds import find_tracker
from canter.trackers.tracker import Tracker
from canter.training.agreement import check_same_machines
from canter.training.build.environments import find_factory
from canter.training.build.parts import build_parts
from canter.training.build.threads import run_threads
from canter.training.build.warm_start import is_imported
from canter.training.display import Display
from canter.training.executors.base import Executor
from canter.training.executors.fused import FusedExecutor
from canter.training.executors.sequential import SequentialExecutor
from canter.training.job import JobOptions
from canter.training.job_builder import JobBuilder, read_warm_start
from canter.training.reports import Callback
from canter.training.resume_checks import check_env_is_named, check_same_learner
from canter.training.run import run
from canter.training.run_writer import COMPOSED, read_config
from canter.training.scene_jobs import SceneJobs
from canter.training.snapshot import Snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    """The arguments of a run that no settings file holds."""

    env: object = None
    """A factory or an environment, in place of `env.id`."""
    callback: Callback | None = None
    progress: bool = True
    eval_env: object = None
    """A factory or an environment, in place of `evaluation.env.id`."""
    track: str | None = None
    """The tracker to send the run to. It is no setting, so that no file can turn it on."""
    is_command: bool = False
    """Whether the caller is the command line, so that seeds may train in other processes."""

    def __post_init__(self) -> None:
        if self.track is not None:
            find_tracker(self.track)
        if not (self.callback is None or callable(self.callback)):
            kind = type(self.callback).__name__
            raise UsageError(f"`callback` should be a function of a Report, not a {kind}.")

    def builder(self, stack: ExitStack, snapshots: Mapping[str, Snapshot]) -> JobBuilder:
        """A builder of jobs with this caller's display, callback and tracker."""
        display = stack.enter_context(Display(quiet=not self.progress or rank() > 0))
        tracker = stack.enter_context(Tracker(self.track)) if self.track and rank() == 0 else None
        return JobBuilder(stack, display, self.callback, snapshots, tracker)


def train_run(
    layers: SettingLayers,
    folder: RunFolder | None,
    caller: Caller,
    *,
    resumes: bool = False,
    force: bool = False,
    until_first_update: bool = False,
    snapshots: Mapping[str, Snapshot] | None = None,
) -> Agent:
    """Train the run that `layers` describe, and return its result.

    Args:
        resumes: Continue the run in `folder`. `layers` are then its settings, with any changes.
        force: Replace a run that is already in `folder`.
        until_first_update: Stop after the first update, as a check that the settings can train.
        snapshots: Continue a run that has no folder. `layers` are its settings, with any changes.

    Raises:
        KeyboardInterrupt: Once training has begun, its attribute `agent` is the latest agent.
    """
    snapshots = snapshots or {}
    manifest = folder.checkpoints.newest_body() if folder and resumes else {}
    manifest = next((each.checkpoint.body for each in snapshots.values()), manifest)
    with ExitStack() as stack, layers.locating():
        stack.enter_context(run_threads(layers, manifest))
        configure_jax()
        if rank_count() > 1:
            check_same_machines(folder.path if folder else None)
        builder = caller.builder(stack, snapshots)
        if until_first_update:
            builder.first_update.actions.append(builder.first_update.stop_jobs)
        executor = open_run(builder, layers, caller, folder, resumes=resumes, force=force)
        try:
            run(executor, builder.interrupts)
        except KeyboardInterrupt as interrupt:
            if executor.jobs and all(job.trainer.is_sound for job in executor.jobs):
                vars(interrupt)["agent"] = hand_over(executor.jobs, caller.env, caller.eval_env)
            raise
        return hand_over(executor.jobs, caller.env, caller.eval_env)


def open_run(
    builder: JobBuilder,
    layers: SettingLayers,
    caller: Caller,
    folder: RunFolder | None,
    *,
    resumes: bool,
    force: bool = False,
    shows_progress: bool = True,
) -> Executor:
    """Open the run's environments, and return the executor for that kind of environment."""
    stack, stored = builder.stack, folder if resumes else None
    if stored and rank() == 0:
        stack.enter_context(stored.locked())
    snapshot = next(iter(builder.snapshots.values()), None)
    has_begun = snapshot or (stored and stored.checkpoints.steps())
    # Another run's settings file has these, and they are true of that run alone.
    if not (stored or snapshot) and layers.get("env.placement"):
        layers.add({"env.placement": None}, "")
    for key in ("learner.schedule_start", "learner.critic_schedule_start"):
        if not has_begun and layers.get(key) and not layers.is_from_caller(key):
            layers.add({key: 0}, "")
    load_plugins(layers)
    if stored:
        _check_can_go_on(stored, layers, caller.env)
    if snapshot:
        check_same_learner(layers, snapshot.layers())
    warm, inherited = (None, {}) if has_begun else read_warm_start(layers)
    settings = provisional_settings(layers, inherited)
    if folder and not stored:
        if rank() == 0:
            finish_replacement(folder.path)
        _check_holds_no_seeds(folder)
        folder.check_free(force=force)
    factory = find_factory(settings, caller.env, stack)
    if factory and factory.is_object and not (has_begun or layers.get("evaluation")):
        log.info(
            f"{factory.label} is one object, so the run has no evaluation and no best agent. For "
            "those, pass a second object as eval_env=, or train from a function that builds one."
        )
    if factory and is_scene(factory):
        flags = {"resumes": resumes, "force": force}
        return SceneJobs(
            builder, layers, factory, inherited, folder, caller.eval_env, **flags
        ).executor
    build = functools.partial(build_parts, layers, factory, inherited, stack, caller.eval_env)
    options = JobOptions(shows_progress=shows_progress)
    if snapshot:
        job = builder.continued_job(layers, build, options, snapshot)
    elif stored:
        job = builder.resumed_job(layers, build, options, stored)
    else:
        job = builder.new_job(build(), options, warm, folder, force=force)
    return (FusedExecutor if isinstance(job.collector, JaxCollector) else SequentialExecutor)([job])


def _check_holds_no_seeds(folder: RunFolder) -> None:
    if SeedFolder(folder.path).exists:
        fix = for_caller(command="Give --seeds, or another folder.", python="Choose another one.")
        raise UsageError(f"{folder.path} holds several seeds. {fix}")


def _check_can_go_on(folder: RunFolder, layers: SettingLayers, given: object) -> None:
    if folder.root != folder.path:
        raise UsageError(f"{folder.path} is one behaviour of a run. Resume {folder.root}.")
    if is_imported(folder.checkpoints.newest_body()):
        fix = for_caller(
            command=f"`canter train ENV --from {folder.path}`",
            python=f"canter.train(env, warm_start={str(folder.path)!r})",
        )
        raise UsageError(f"{folder.path} was imported, without its episodes. Go on with {fix}.")
    if folder.checkpoints.steps():
        check_same_learner(layers, read_config(folder))
    elif folder.agent.exists() and read_agent(folder.agent)[1].learner == COMPOSED:
        fix = for_caller(
            command="Compose again with more --updates, or train a new run --from it.",
            python="Compose again with more updates=, or train a new run with warm_start=.",
        )
        raise UsageError(f"{folder.path} was composed, and has no training to continue. {fix}")
    check_env_is_named(folder, layers, given)


def load_plugins(layers: SettingLayers) -> None:
    """Run the settings' plugins. OpenGL is chosen first, since a plugin may import MuJoCo."""
    if layers.get("evaluation.video"):
        choose_opengl()
    layers.load_plugins()
