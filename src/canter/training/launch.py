"""Making the loop of one behaviour: a new one, or one that goes on from a checkpoint."""

import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from canter.config.file import config_text
from canter.config.layers import SettingLayers, Values
from canter.config.settings import Settings
from canter.config.validation import DEFAULT_LEARNER
from canter.core.errors import SettingError, for_caller, setting_hint
from canter.core.ranks import gather, rank, rank_count, wait_for_all
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.base import BehaviourInfo
from canter.learners.kinds import is_offline
from canter.runs.checkpoints import Checkpoint
from canter.runs.folder import RunFolder, folder_name
from canter.runs.replacement import Replacement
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
from canter.training.compiled_engine import CompiledEngine
from canter.training.counters import Counters
from canter.training.display import Display
from canter.training.engine import Engine
from canter.training.first_update import FirstUpdate
from canter.training.host_engine import HostEngine
from canter.training.interrupts import Interrupts
from canter.training.loop import Loop
from canter.training.offline import OfflineEngine
from canter.training.reports import Callback
from canter.training.run_writer import Manifest, RankWriter, RunWriter, fixed_settings, read_config
from canter.training.scene_engine import SceneEngine
from canter.unity.settings import PREFIX as UNITY

log = logging.getLogger(__name__)

OpenArchive = Callable[[RunFolder, Settings, dict[str, int], int], RunWriter]


@dataclass
class Launcher:
    """What the loops of one run share. `stack` closes whatever they open."""

    stack: ExitStack
    display: Display
    callback: Callback | None = None
    open_archive: OpenArchive = RunWriter
    first_update: FirstUpdate = field(default_factory=FirstUpdate)
    _replacement: Replacement | None = None
    """While the new run is written in a hidden folder, because an older run is in its place."""
    _loops: list[Loop] = field(default_factory=list)
    _staged: list[tuple[Loop, JobParts, RunFolder]] = field(default_factory=list)

    @functools.cached_property
    def interrupts(self) -> Interrupts:
        """Signals are held back from its first use on, which is when there is a run to lose."""
        return self.stack.enter_context(AgreedInterrupts() if rank_count() > 1 else Interrupts())

    def begin(
        self, parts: JobParts, warm: WarmStart | None, folder: RunFolder | None, *, force: bool
    ) -> Loop:
        if parts.video_recorder and not folder:
            raise SettingError(
                "evaluation.video", "clips go into the run folder. Give one as `out`."
            )
        engine = _new_engine(parts, warm)
        if not folder:
            return self._loop(parts, engine, None, None, self.interrupts)
        config, interrupts = config_text(parts.settings, folder.path), self.interrupts
        if rank() == 0:
            self.stack.enter_context(folder.locked())
            folder.check_free(force=force)  # Again: another process may have been quicker.
        if not self._replacement and gather(rank() == 0 and folder.holds_run)[0]:
            self._replacement = Replacement(folder.path)
            self.stack.callback(self._keep_old_run)
            self.first_update.actions.append(self._replace_old_run)
        place = self._replacement.staged(folder) if self._replacement else folder
        if rank() == 0:
            place.begin()
            place.write_config(config)
        loop = self._loop(parts, engine, None, place, interrupts)
        if self._replacement:
            loop.is_staged = True
            self._staged.append((loop, parts, folder))
        return loop

    def stop(self) -> None:
        """End the run after the current iteration."""
        for loop in self._loops:
            loop.is_stopping = True

    def _replace_old_run(self) -> None:
        replacement, self._replacement = self._replacement, None
        assert replacement
        for loop, *_ in self._staged:
            assert loop.archive
            loop.archive.close()  # Windows cannot move a file that is open.
        if rank() == 0:
            replacement.commit()
        wait_for_all()
        for loop, parts, folder in self._staged:
            loop.archive, loop.is_staged = self._archive(parts, folder, loop.ledger), False

    def _keep_old_run(self) -> None:
        """At the exit, if the new run has not taken the old one's place."""
        if self._replacement and rank() == 0:
            self._replacement.discard()
            log.warning(
                f"The new run ended before its first update, so {self._replacement.path} still "
                "holds the old one."
            )

    def take_up(
        self, layers: SettingLayers, assemble: Callable[[], JobParts], folder: RunFolder
    ) -> Loop:
        """The caller has locked the `folder`. `layers` is its settings, with any changes."""
        checkpoint, ledger = agreed_checkpoint(folder.checkpoints, rank()), None
        if checkpoint:
            manifest = Manifest.model_validate(checkpoint.body)
            check_changes(layers, manifest, folder)
            parts = _assembled_again(assemble)
            engine, ledger = _restored_engine(parts, checkpoint, manifest), manifest.ledger
            checkpoint.tensors.clear()  # They keep the file mapped, which Windows cannot delete.
        else:  # It was killed before its first checkpoint, so it has nothing to lose.
            parts = assemble()
            engine = _new_engine(parts, read_warm_start(layers, parts.env_info.behaviour.name)[0])
        config, interrupts = config_text(parts.settings, folder.path), self.interrupts
        if rank() == 0:
            folder.write_config(config)
            folder.checkpoints.set_aside_after(ledger.step if ledger else 0)
        loop = self._loop(parts, engine, ledger, folder, interrupts)
        if loop.is_finished:
            log.info(
                f"{parts.env_info.label} has reached its end. "
                "Give it more steps to train it further."
            )
        return loop

    def _loop(
        self,
        parts: JobParts,
        engine: Engine,
        stored: Counters | None,
        folder: RunFolder | None,
        interrupts: Interrupts,
    ) -> Loop:
        # Unity sends masks for all discrete actions, so the director looks for one that forbids.
        is_unity = str(parts.settings.env.id).startswith(UNITY)
        ledger = stored or Counters(
            trained_with_masks=parts.env_info.behaviour.masked and not is_unity
        )
        if isinstance(engine, HostEngine):
            engine.watch_for_masks(ledger)
        self.first_update.ledgers.append(ledger)
        archive = self._archive(parts, folder, ledger) if folder else None
        helpers = (
            parts.evaluator,
            parts.video_recorder,
            archive,
            self.display,
            interrupts,
            self.callback,
        )
        loop = Loop(
            parts.settings,
            parts.env_info,
            engine,
            ledger,
            *helpers,
            self.first_update,
            stored is None,
        )
        self._loops.append(loop)
        return loop

    def _archive(self, parts: JobParts, folder: RunFolder, ledger: Counters) -> RunWriter:
        check_shared(folder)
        open_archive = RankWriter if rank() else self.open_archive
        archive = open_archive(folder, parts.settings, parts.shown.checksums, ledger.reported_step)
        return self.stack.enter_context(closing(archive))


def read_warm_start(layers: SettingLayers, behaviour: str = "") -> tuple[WarmStart | None, Values]:
    """With the settings that it hands down. A run's first behaviour serves for any it lacks."""
    path = layers.get("warm_start")
    if not isinstance(path, str):
        return None, {}
    own = RunFolder(Path(path)).others.get(folder_name(behaviour))
    warm = WarmStart.read(own.path if own else Path(path))
    # A clone goes on to learn by playing, unless there is more for it to clone.
    is_done = is_offline(warm.learner) and not layers.get("cloning.demos")
    kind = layers.get("learner.kind") or (DEFAULT_LEARNER if is_done else warm.learner)
    return warm, warm.defaults(str(kind))


def _engine_for(parts: JobParts) -> Engine:
    check_same_run(parts)
    if parts.envs is None:
        return OfflineEngine(parts)
    if isinstance(parts.envs, BehaviourInfo):
        return SceneEngine(parts)
    return (CompiledEngine if isinstance(parts.envs, JaxEnvs) else HostEngine)(parts)


def _new_engine(parts: JobParts, warm: WarmStart | None) -> Engine:
    pipeline = warm.apply(parts.pipeline, parts.settings.learner.kind) if warm else parts.pipeline
    if not warm:
        pipeline.learner.check_inherited(())
    engine = _engine_for(dataclasses.replace(parts, pipeline=pipeline))
    engine.start()
    announce(parts)
    return engine


def _assembled_again(assemble: Callable[[], JobParts]) -> JobParts:
    try:
        return assemble()
    except SettingError as error:
        if error.key == "replay.demos":
            hint = setting_hint("replay.demos", None)
            error.problem += f" The checkpoint has the replay, so add {hint}."
        raise


def _restored_engine(parts: JobParts, checkpoint: Checkpoint, manifest: Manifest) -> Engine:
    trained, found = manifest.agent.behaviour, parts.env_info.behaviour
    conflict = manifest.agent.template().conflict_with(found)
    if conflict or trained.masked != found.masked:
        raise SettingError("env.id", conflict or "action masks have appeared or gone since then.")
    announce(parts)
    log.info(f"Resuming from step {checkpoint.step:,}.")
    report_threads(manifest.threads, parts)
    report_changes(manifest.demonstrations, parts.shown.checksums, parts.settings)
    engine = _engine_for(parts)
    if restarts := engine.restore(checkpoint.tensors, manifest.layout, checkpoint.step):
        log.warning(f"The learner resumes exactly, but {restarts}.")
    return engine


def check_same_learner(layers: SettingLayers, folder: RunFolder) -> None:
    """Before validation, to which another learner's settings would look like many mistakes."""
    stored = {"learner.kind": read_config(folder).get("learner.kind")}
    _refuse_changed(stored, {"learner.kind": layers.get("learner.kind")})


def _refuse_changed(stored: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key, before in stored.items():
        if now.get(key, before) != before:
            raise SettingError(
                key,
                f"this cannot change on resume, because the stored run was made with "
                f"{json.dumps(before)}. To change it, start a new run, perhaps with "
                f"{for_caller(command='--from', python='warm_start=')}.",
            )


def check_changes(layers: SettingLayers, manifest: Manifest, folder: RunFolder) -> None:
    settings = layers.resolve()
    if manifest.fixed["rewards"] != list(settings.streams):
        raise SettingError(
            "rewards",
            f"the stored run has a value head for each of {', '.join(manifest.fixed['rewards'])}, "
            "so no stream can come or go. Beside others, extrinsic goes at weight 0: give it a "
            "tiny one instead.",
        )
    _refuse_changed(manifest.fixed, fixed_settings(settings))
    if settings.total_steps < manifest.ledger.step and settings.steps != read_config(folder).get(
        "steps"
    ):
        raise SettingError(
            "steps", f"this is the run's total, and it has taken {manifest.ledger.step:,} already."
        )
