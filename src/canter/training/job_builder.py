"""Building a job from its parts: a new job, or one that goes on from a checkpoint."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from canter.collect.base import Collector
from canter.collect.dataset import DatasetCollector
from canter.collect.host import HostCollector
from canter.collect.jax import JaxCollector
from canter.collect.multiagent.collector import MultiAgentCollector
from canter.config.file import config_text
from canter.config.layers import SettingLayers
from canter.config.paths import table_copies
from canter.config.presets import check_preset_fits
from canter.core.errors import SettingError, setting_hint
from canter.core.ranks import gather, rank, rank_count
from canter.core.settings import Values
from canter.core.tensors import Tensors
from canter.distributed.layouts import DeviceLayout
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.base import BehaviourInfo
from canter.learners.kinds import is_offline
from canter.runs.checkpoints import Checkpoint
from canter.runs.folder import RunFolder, folder_name
from canter.trackers.tracker import Tracker
from canter.training.agreement import (
    AgreedInterrupts,
    agreed_checkpoint,
    check_same_run,
    check_shared,
)
from canter.training.build.announcement import announce
from canter.training.build.demonstrations import report_changes
from canter.training.build.parts import JobParts
from canter.training.build.threads import report_threads
from canter.training.build.warm_start import WarmStart
from canter.training.counters import Counters
from canter.training.display import Display
from canter.training.hooks.first_update import FirstUpdateHook
from canter.training.hooks.order import job_hooks
from canter.training.interrupts import Interrupts
from canter.training.job import Job, JobOptions
from canter.training.reports import Callback
from canter.training.resume_checks import check_changes
from canter.training.resumed_rates import start_given_rates
from canter.training.run_writer import Manifest, read_config
from canter.training.snapshot import Snapshot
from canter.training.staging import StagedRun
from canter.unity.settings import PREFIX as UNITY

log = logging.getLogger(__name__)


@dataclass
class JobBuilder:
    """Builds the jobs of one run, and holds what they share. `stack` closes whatever they open."""

    stack: ExitStack
    display: Display
    callback: Callback | None = None
    snapshots: Mapping[str, Snapshot] = field(default_factory=dict)
    """By behaviour, the jobs to go on from if a run without a folder is resumed."""
    tracker: Tracker | None = None
    first_update: FirstUpdateHook = field(default_factory=FirstUpdateHook)
    _staged: StagedRun | None = None

    @functools.cached_property
    def interrupts(self) -> Interrupts:
        """The run's `Interrupts`. Signals are deferred from the first access, once a run exists."""
        return self.stack.enter_context(AgreedInterrupts() if rank_count() > 1 else Interrupts())

    def new_job(
        self,
        parts: JobParts,
        options: JobOptions,
        warm: WarmStart | None,
        folder: RunFolder | None,
        *,
        force: bool = False,
    ) -> Job:
        """A job at step 0. With `force`, it replaces a run in `folder` after its first update."""
        if not folder:
            _check_needs_no_folder(parts)
        job = self._started(parts, options, warm)
        job.interrupts = self.interrupts
        if not folder:
            return job
        config = config_text(parts.settings, folder.path)
        if rank() == 0:
            self.stack.enter_context(folder.locked())
            folder.check_free(force=force)  # Again: another process may have been quicker.
        if self._staged and self._staged.is_committed:  # A behaviour has appeared late.
            self._staged = None
        if not self._staged and gather(rank() == 0 and folder.holds_run)[0]:
            self._staged = StagedRun(folder.path, self.stack)
            self.first_update.actions.append(self._staged.commit)
        if self._staged:
            self._staged.add(job, folder)
            folder = self._staged.replacement.staged(folder)
        if rank() == 0:
            folder.begin()
            folder.write_config(config, table_copies(parts.settings.model_dump()))
        return self._writing_to(job, folder)

    def resumed_job(
        self,
        layers: SettingLayers,
        build_parts: Callable[[], JobParts],
        options: JobOptions,
        folder: RunFolder,
    ) -> Job:
        """The job of the newest checkpoint in `folder`, which the caller has locked.

        `layers` are the folder's settings, with any changes on top.
        """
        if checkpoint := agreed_checkpoint(folder.checkpoints, rank()):
            job = self._restored(layers, read_config(folder), build_parts, options, checkpoint)
            checkpoint.tensors.clear()  # They keep the file mapped, which Windows cannot delete.
        else:  # The run was killed before its first checkpoint, so it has nothing to lose.
            parts = build_parts()
            warm = read_warm_start(layers, parts.env_info.behaviour.name)[0]
            job = self._started(parts, options, warm)
        config, job.interrupts = config_text(job.settings, folder.path), self.interrupts
        if rank() == 0:
            folder.write_config(config, table_copies(job.settings.model_dump()))
            folder.checkpoints.set_aside_after(job.counters.step)
        return self._writing_to(job, folder)

    def continued_job(
        self,
        layers: SettingLayers,
        build_parts: Callable[[], JobParts],
        options: JobOptions,
        snapshot: Snapshot,
    ) -> Job:
        """Like `resumed_job`, for a run that has a `snapshot` in place of a folder."""
        job = self._restored(layers, snapshot.layers(), build_parts, options, snapshot.checkpoint)
        _check_needs_no_folder(job.parts)
        job.interrupts, job.best, job.rows = self.interrupts, snapshot.best, list(snapshot.rows)
        return job

    def _started(self, parts: JobParts, options: JobOptions, warm: WarmStart | None) -> Job:
        if warm:
            pipeline = warm.apply(parts.pipeline, parts.settings.learner.kind)
            parts = dataclasses.replace(parts, pipeline=pipeline)
        else:
            parts.pipeline.learner.check_inherited(())
        # Unity sends masks with all discrete actions, so there only one that forbids counts.
        is_unity = str(parts.settings.env.id).startswith(UNITY)
        counters = Counters(trained_with_masks=parts.env_info.behaviour.masked and not is_unity)
        job = self._job(parts, options, counters, None)
        job.trainer.start()
        job.collector.start(job.trainer.policy, job.current_starts)
        announce(parts)
        return job

    def _restored(
        self,
        layers: SettingLayers,
        stored: SettingLayers,
        build_parts: Callable[[], JobParts],
        options: JobOptions,
        checkpoint: Checkpoint,
    ) -> Job:
        """The job of `checkpoint`. `layers` are the `stored` settings, with any changes on top."""
        check_changes(layers, manifest := Manifest.model_validate(checkpoint.body), stored)
        start_given_rates(layers, stored, checkpoint.step)
        parts = _built_again(build_parts)
        trained, found = manifest.agent.behaviour, parts.env_info.behaviour
        conflict = manifest.agent.template().conflict_with(found)
        if conflict or trained.masked != found.masked:
            problem = conflict or "action masks have appeared or gone since then."
            raise SettingError("env.id", problem)
        announce(parts, is_resumed=True)
        log.info(f"Resuming from step {checkpoint.step:,}.")
        report_threads(manifest.threads, parts)
        report_changes(manifest.demonstrations, parts.demonstrations.checksums, parts.settings)
        job = self._job(parts, options, manifest.counters, tensors := checkpoint.tensors)
        if manifest.layout == (layout := DeviceLayout.of(parts.shards)):
            job.trainer.restore(tensors)
            lost = "episodes"
            reason = job.collector.restore(tensors, job.trainer.policy, job.current_starts)
        else:
            job.trainer.restore_without_tape(tensors, checkpoint.step)
            job.collector.restart(tensors, job.trainer.policy, job.current_starts)
            lost = "episodes and the replay" if parts.settings.replay else "episodes"
            reason = f"it ran on {manifest.layout}, and now has {layout}"
        if reason:
            log.warning(f"The learner resumes exactly, but {lost} restart: {reason}.")
        if job.is_finished:
            label = parts.env_info.label
            log.info(f"{label} has reached its end. Give it more steps to train it further.")
        return job

    def _job(
        self, parts: JobParts, options: JobOptions, counters: Counters, checkpoint: Tensors | None
    ) -> Job:
        check_same_run(parts)
        hooks = job_hooks(
            parts, options, self.display, self.callback, self.first_update, self.tracker
        )
        collector = _collector_for(parts, options)
        job = Job(parts, options, collector, counters, hooks, is_resumed=checkpoint is not None)
        for hook in hooks:
            hook.set_up(job, checkpoint)
        return job

    def _writing_to(self, job: Job, folder: RunFolder) -> Job:
        check_shared(folder)
        self.stack.enter_context(closing(job.open_writer(folder)))
        return job


def read_warm_start(layers: SettingLayers, behaviour: str = "") -> tuple[WarmStart | None, Values]:
    """Return the agent that `warm_start` names, and the default settings inherited from it.

    Without that setting, the result is `(None, {})`. If the named run has no behaviour called
    `behaviour`, its first behaviour is used.
    """
    path = layers.get("warm_start")
    if not isinstance(path, str):
        return None, {}
    own = RunFolder(Path(path)).others.get(folder_name(behaviour))
    warm = WarmStart.read(own.path if own else Path(path))
    # An agent trained offline goes online, unless `cloning.demos` is set.
    is_done = is_offline(warm.learner) and not layers.get("cloning.demos")
    kind = layers.get("learner.kind") or (warm.online_learner if is_done else warm.learner)
    inherited = warm.defaults(str(kind), layers)
    with layers.locating():
        check_preset_fits(layers, inherited)
    return warm, inherited


def _check_needs_no_folder(parts: JobParts) -> None:
    if parts.video_recorder:
        raise SettingError("evaluation.video", "clips go into the run folder. Give one as `out`.")


def _collector_for(parts: JobParts, options: JobOptions) -> Collector:
    """The collector that suits the job's kind of environment."""
    envs, settings, policy = parts.envs, parts.settings, parts.pipeline.policy
    if envs is None:
        return DatasetCollector()
    if isinstance(envs, JaxEnvs):
        return JaxCollector(envs, settings.seed, policy.memory.size, parts.shards)
    restore = settings.env.restore
    if not isinstance(envs, BehaviourInfo):
        return HostCollector(envs, settings.seed, policy.memory.size, replay_actions=restore)
    assert options.runner
    return MultiAgentCollector(
        options.runner,
        envs,
        policy,
        settings.seed,
        copies=settings.env.count,
        mates=parts.pipeline.learner.mates,
        self_play=settings.self_play,
        stores_scene=options.stores_scene,
        replay_actions=restore,
    )


def _built_again(build_parts: Callable[[], JobParts]) -> JobParts:
    """Build a resumed job's parts, with advice if the replay's demonstrations are gone."""
    try:
        return build_parts()
    except SettingError as error:
        if error.key == "replay.demos":
            hint = setting_hint("replay.demos", None)
            error.problem += f" The checkpoint has the replay, so add {hint}."
        raise
