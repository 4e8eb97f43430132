"""Starting a run, and resuming one."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from canter.agent.agent import Agent
from canter.agent.file import read_agent
from canter.core.errors import SettingError, UsageError
from canter.runs.checkpoints import Checkpoint
from canter.runs.folder import RunFolder
from canter.training.archive import COMPOSED, Archive, Manifest, fixed_settings, read_config
from canter.training.assembly import Parts, announce, assemble
from canter.training.config_file import config_text
from canter.training.display import Display
from canter.training.draft import Draft, Values
from canter.training.engines import Engine, engine_for
from canter.training.interrupts import Interrupts
from canter.training.ledger import Ledger
from canter.training.loop import Loop
from canter.training.reports import Callback
from canter.training.settings import OPTIONAL_SECTIONS, Settings
from canter.training.targets import add_target
from canter.training.warm_start import WarmStart

log = logging.getLogger(__name__)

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
    """Train an agent, and return it.

    Args:
        target: A Gymnasium id, `file.py:make`, a YAML settings file, a function or class that
            builds an environment, or an environment.
        algo: The learner. By default `ppo`, or for a goal environment one with hindsight.
        steps: The run's total decisions. By default it ends when an evaluation reaches the
            environment's reward threshold, or at one million.
        seed: All randomness derives from it. 0 unless the settings name another.
        out: The run folder. Without one, nothing is written.
        settings: Nested like the YAML file, over which it takes precedence.
        callback: Called with a `Report` for each row of metrics. It can log, or stop the run.
        envs: How many environments are stepped side by side.
        warm_start: A run or an agent file whose weights to start from.
        force: Replace a run that is already in `out`.
        progress: Show progress on standard error.

    Raises:
        UsageError: The request cannot work. Nothing has been changed.
        RunError: The run failed. What could be saved has been.
    """
    draft = Draft()
    given = add_target(draft, target)
    draft.add({} if settings is None else settings, "settings")
    named: Values = {"learner.kind": algo, "steps": steps, "seed": seed, "env.count": envs}
    draft.add_given(named | {"warm_start": warm_start})
    folder = None if out is None else Path(out)
    return start_run(draft, given, folder, force=force, callback=callback, progress=progress)


def resume(
    run: PathLike,
    env: Any = None,
    *,
    steps: float | str | None = None,
    settings: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = True,
) -> Agent:
    """Continue a run from its newest whole checkpoint, and return its agent.

    Args:
        run: The run folder.
        env: The factory or environment, for a run that began from one that has no name.
        steps: A new total for the whole run. Schedules stretch over it.
        settings: Changes that alter no stored shape, such as rates and intervals.
        callback: As for `train`.
        progress: Show progress on standard error.
    """
    folder = RunFolder.existing(Path(run))
    draft = read_config(folder)
    stored_name = draft.get("env.id")
    given = None if env is None else add_target(draft, env)
    if draft.get("env.id") is None:
        draft.add_given({"env.id": stored_name})
    draft.add({} if settings is None else settings, "settings")
    draft.add_given({"steps": steps})
    return resume_run(folder, draft, given, callback=callback, progress=progress)


def start_run(
    draft: Draft,
    given: Any,
    out: Path | None,
    *,
    force: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
) -> Agent:
    """Check everything first, so that a mistake never costs the run that `force` would replace."""
    with ExitStack() as stack, draft.locating():
        display = stack.enter_context(Display(quiet=not progress))
        draft.load_plugins()
        warm, inherited = _read_warm_start(draft)
        folder = RunFolder(out) if out else None
        draft.provisional(inherited)
        if folder:
            folder.check_free(force=force)
        parts = assemble(draft, given, inherited, stack)
        engine = _new_engine(parts, warm)
        config = folder and config_text(parts.settings, folder.path)
        interrupts = stack.enter_context(Interrupts())
        if folder and config:
            stack.enter_context(folder.locked())
            folder.check_free(force=force)  # Again: another process may have been quicker.
            folder.begin()
            folder.write_config(config)
        loop = _loop(parts, engine, Ledger(), folder, display, interrupts, callback, stack)
        return loop.run(is_new=True)


def resume_run(
    folder: RunFolder,
    draft: Draft,
    given: Any,
    *,
    callback: Callback | None = None,
    progress: bool = True,
) -> Agent:
    """`draft` is the run's own settings file, with any changes on top."""
    with ExitStack() as stack, draft.locating():
        display = stack.enter_context(Display(quiet=not progress))
        stack.enter_context(folder.locked())
        draft.load_plugins()
        checkpoint = folder.checkpoints.newest()
        if (
            not checkpoint
            and folder.agent.exists()
            and read_agent(folder.agent)[1].learner == COMPOSED
        ):
            raise UsageError(
                f"{folder.path} was made by `canter compose`, and has no training to continue. "
                "Compose again with more --updates, or train a new run --from it."
            )
        if checkpoint:
            manifest = Manifest.model_validate(checkpoint.body)
            _check_changes(draft, manifest, folder)
        if given is None and draft.get("env.id") is None:
            raise UsageError(
                f"{folder.path} began from a Python object. Pass it again, as in "
                "canter.resume(run, env=make), or name a factory with --set env.id=file.py:make."
            )
        parts = assemble(draft, given, {}, stack)
        if checkpoint:
            engine, ledger = _restored_engine(parts, checkpoint, manifest), manifest.ledger
            checkpoint.tensors.clear()  # They keep the file mapped, which Windows cannot delete.
        else:  # It was killed before its first checkpoint, so it has nothing to lose.
            engine, ledger = _new_engine(parts, _read_warm_start(draft)[0]), Ledger()
        config = config_text(parts.settings, folder.path)
        interrupts = stack.enter_context(Interrupts())
        folder.write_config(config)
        folder.checkpoints.set_aside_after(ledger.step)
        loop = _loop(parts, engine, ledger, folder, display, interrupts, callback, stack)
        if loop.is_finished:
            log.info("The run has reached its end. Give a larger --steps to train it further.")
        return loop.run(is_new=checkpoint is None)


def _loop(
    parts: Parts,
    engine: Engine,
    ledger: Ledger,
    folder: RunFolder | None,
    display: Display,
    interrupts: Interrupts,
    callback: Callback | None,
    stack: ExitStack,
) -> Loop:
    archive = None
    if folder:
        archive = stack.enter_context(
            closing(Archive(folder, parts.settings, ledger.reported_step))
        )
    task = parts.envs.task
    return Loop(
        parts.settings,
        task,
        engine,
        ledger,
        parts.evaluator,
        archive,
        display,
        interrupts,
        callback,
    )


def _read_warm_start(draft: Draft) -> tuple[WarmStart | None, Values]:
    path = draft.get("warm_start")
    if not isinstance(path, str):
        return None, {}
    warm = WarmStart.read(Path(path))
    return warm, warm.defaults(str(draft.get("learner.kind") or warm.learner))


def _new_engine(parts: Parts, warm: WarmStart | None) -> Engine:
    pipeline = warm.apply(parts.pipeline, parts.settings.learner.kind) if warm else parts.pipeline
    engine = engine_for(parts.settings, pipeline, parts.envs, parts.coach)
    engine.start()
    announce(parts)
    return engine


def _restored_engine(parts: Parts, checkpoint: Checkpoint, manifest: Manifest) -> Engine:
    trained, found = manifest.agent.behaviour, parts.envs.task.behaviour
    conflict = manifest.agent.template().conflict_with(found)
    if conflict or trained.masked != found.masked:
        raise SettingError("env.id", conflict or "action masks have appeared or gone since then.")
    announce(parts)
    log.info(f"Resuming from step {checkpoint.step:,}.")
    engine = engine_for(parts.settings, parts.pipeline, parts.envs, parts.coach)
    if reason := engine.restore(checkpoint.tensors):
        log.warning(f"The learner resumes exactly, but episodes restart: {reason}.")
    return engine


def _check_changes(draft: Draft, manifest: Manifest, folder: RunFolder) -> None:
    def refuse_changed(now: Mapping[str, Any]) -> None:
        for key, before in manifest.fixed.items():
            if now.get(key, before) != before:
                raise SettingError(
                    key,
                    f"this cannot change on resume, because the stored run was made with "
                    f"{json.dumps(before)}. To change it, start a new run, perhaps with --from.",
                )

    # Before validation, to which another learner's settings would look like many mistakes.
    refuse_changed({"learner.kind": draft.get("learner.kind")})
    settings: Settings = draft.resolve()
    refuse_changed({name: getattr(settings, name) and name for name in OPTIONAL_SECTIONS})
    refuse_changed(fixed_settings(settings))
    if settings.total_steps < manifest.ledger.step and settings.steps != read_config(folder).get(
        "steps"
    ):
        raise SettingError(
            "steps", f"this is the run's total, and it has taken {manifest.ledger.step:,} already."
        )
