"""Several seeds of one run: starting them, resuming them and summing them up."""

import contextlib
import copy
import logging
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax

from canter.agent.file import read_agent
from canter.agent.result import run_outcome
from canter.core.errors import RunError, SettingError, UsageError
from canter.core.machine import core_count
from canter.envs.compiled import CompiledEnvs
from canter.envs.scenes import is_scene
from canter.runs.folder import RunFolder
from canter.runs.replacement import finish_replacement, replacing_run
from canter.runs.seed_folder import SeedFolder
from canter.training.archive import Manifest, read_config
from canter.training.assembly import assemble, find_source
from canter.training.cohort import Cohort
from canter.training.config_file import draft_text
from canter.training.display import Display
from canter.training.draft import Draft, Values
from canter.training.launch import Launcher, check_changes, check_same_learner, read_warm_start
from canter.training.loop import Loop
from canter.training.placement import devices_of, shards_for
from canter.training.scene_runs import SceneRun
from canter.training.side_by_side import run_side_by_side
from canter.training.start import load_plugins, resumed, start_run
from canter.training.threads import run_threads
from canter.training.warm_start import WarmStart
from canter.unity.settings import PREFIX as UNITY

log = logging.getLogger(__name__)


def start_seeds(draft: Draft, count: int, out: Path, *, force: bool) -> dict[str, Any]:
    """From the draft's own seed upwards. Gives the summary.

    Every seed's settings are written first, so starting them is the same as resuming them.
    """
    with run_threads(draft, {}):
        parent, at_once = SeedFolder(out), _processes_for(draft)
        first = draft.provisional(read_warm_start(draft)[1]).seed
        seeds = list(range(first, first + count))
        finish_replacement(out)
        parent.check_free(seeds, force=force)
        if (warm := draft.get("warm_start")) and Path(warm).is_relative_to(out.resolve()):
            raise UsageError(
                f"every seed starts from {warm}, so it cannot be in {out}. Choose another --out."
            )
        with RunFolder(out).locked():
            _write_seeds(parent, draft, seeds, on_one_device=not at_once)
            return _train(parent, at_once)


def _write_seeds(
    parent: SeedFolder, draft: Draft, seeds: list[int], *, on_one_device: bool
) -> None:
    """Write each seed's settings. Older runs give way only if these settings prove to train."""
    runs = {seed: parent.run(seed) for seed in seeds} | (parent.runs if parent.exists else {})
    old = [run for run in runs.values() if run.holds_run]
    with ExitStack() as locks:
        for run in old:
            locks.enter_context(run.locked())
        if old:
            _try_first_update(draft, on_one_device=on_one_device)
        with replacing_run(parent.path) as replacement:
            for seed in seeds:
                (staged := replacement.staged(runs[seed])).begin()
                staged.write_config(draft_text(draft.values | {"seed": seed}, runs[seed].path))
            SeedFolder(replacement.staging).write(seeds)


def _try_first_update(draft: Draft, *, on_one_device: bool) -> None:
    """Train the first seed until its first update, writing nothing, to show that it can."""
    trial = copy.deepcopy(draft)
    trial.add({"evaluation.every": 0, "evaluation.video": None}, "")
    with ExitStack() as stack:
        if on_one_device:
            _use_one_device(trial, stack)
        start_run(trial, None, None, progress=False, until_first_update=True)


def resume_seeds(parent: SeedFolder, changes: Draft) -> dict[str, Any]:
    """The `changes` are checked for every seed, and stored for every seed, before any trains."""
    with RunFolder(parent.path).locked():
        runs = [RunFolder.existing(run.path) for run in parent.runs.values()]
        folders = [folder for run in runs for folder in (run, *run.others.values())]
        drafts = {folder.path: changes.over(folder.config) for folder in folders}
        first = drafts[runs[0].path]
        with run_threads(first, runs[0].checkpoints.newest_body()):
            for folder in folders:
                _check_seed_changes(folder, drafts[folder.path])
            texts = {path: draft_text(draft.values, path) for path, draft in drafts.items()}
            at_once = _processes_for(first, runs[0])
            for folder in folders:
                with folder.locked():
                    folder.write_config(texts[folder.path])
            return _train(parent, at_once)


def _check_seed_changes(run: RunFolder, draft: Draft) -> None:
    if body := run.checkpoints.newest_body():
        with draft.locating():
            load_plugins(draft)
            check_same_learner(draft, run)
            check_changes(draft, Manifest.model_validate(body), run)


def _processes_for(draft: Draft, resumed_run: RunFolder | None = None) -> int:
    """How many seeds can run side by side, or 0 if one compiled program can train them all.

    The run is assembled once to find out, which also finds any mistake before it costs anything.
    """
    with ExitStack() as stack, draft.locating():
        launcher = Launcher(stack, stack.enter_context(Display(quiet=True)))
        load_plugins(draft)
        warm, inherited = _warm_start(draft)
        source = find_source(draft, None, inherited, stack)
        if str(draft.get("env.id")).startswith(UNITY):  # Its players would ask for the same ports.
            return 1
        if source and is_scene(source):
            SceneRun(launcher, draft, source, inherited, None)
            return core_count()
        with ExitStack() as alone:
            _use_one_device(draft, alone)
            parts = assemble(draft, source, inherited, stack)
        if resumed_run and resumed_run.agent.exists():
            stored = read_agent(resumed_run.agent)[0]
            if conflict := stored.conflict_with(parts.task.behaviour):
                raise SettingError("env.id", conflict)
        if warm:
            warm.apply(parts.pipeline, parts.settings.learner.kind)
        if isinstance(parts.envs, CompiledEnvs):
            return 0
        shards_for(parts.settings, splits_lanes=parts.envs is not None)
        return 1 if source and source.max_instances else core_count()


def _warm_start(draft: Draft) -> tuple[WarmStart | None, Values]:
    has_begun = draft.file and RunFolder(draft.file.parent).checkpoints.steps()
    return (None, {}) if has_begun else read_warm_start(draft)


def _use_one_device(draft: Draft, stack: ExitStack) -> None:
    stack.enter_context(jax.default_device(devices_of(draft.provisional(_warm_start(draft)[1]))[0]))


def _train(parent: SeedFolder, at_once: int) -> dict[str, Any]:
    runs = {run.path.name: RunFolder.existing(run.path) for run in parent.runs.values()}
    try:
        if at_once:
            resume = [sys.executable, "-m", "canter", "resume"]
            commands = {name: [*resume, str(run.path)] for name, run in runs.items()}
            failed = run_side_by_side(commands, at_once)
        else:
            failed = _train_together(runs)
    finally:
        summary = _summary(parent)
        with contextlib.suppress(RunError):
            parent.write(list(parent.runs), **summary)
    if failed:
        raise RunError(
            f"{', '.join(failed)} failed, as said above. Once the cause is mended, continue with: "
            f"canter resume {parent.path}"
        )
    return summary


def _train_together(runs: dict[str, RunFolder]) -> list[str]:
    with ExitStack() as stack:
        launcher = Launcher(stack, stack.enter_context(Display()))
        loops: dict[str, Loop] = {}
        for name, run in runs.items():
            draft = read_config(run)
            with draft.locating():
                _use_one_device(draft, stack)
                loop = resumed(launcher, run, draft, None)
            assert isinstance(loop, Loop)
            loops[name] = loop
        first, *others = loops.values()
        for name, loop in zip(list(loops)[1:], others, strict=True):
            if loop.settings.model_copy(update={"seed": first.settings.seed}) != first.settings:
                raise UsageError(
                    f"the settings of {name} differ from the first seed's, so one program cannot "
                    "train both. Give all the same with --set, or resume each in its own folder."
                )
            loop.evaluator, loop.display = first.evaluator, Display(quiet=True)
        log.info(f"One program trains all {len(loops)} seeds. The progress is the first one's.")
        return Cohort(loops).run()


def _summary(parent: SeedFolder) -> dict[str, Any]:
    """A seed has a score if its result was evaluated, as it is when the seed ends."""
    runs = {}
    for run in parent.runs.values():
        with contextlib.suppress(UsageError):
            runs[run.path.name] = run_outcome(run)
    scores = [run["score"] for run in runs.values() if run["score"] is not None]
    spread = {"mean": statistics.fmean(scores), "std": statistics.pstdev(scores)} if scores else {}
    return {"runs": runs, **spread}
