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
from canter.commands.processes import run_side_by_side
from canter.commands.train import load_plugins, resumed, start_run
from canter.config.file import layers_text
from canter.config.layers import SettingLayers, Values
from canter.core.errors import RunError, SettingError, UsageError
from canter.core.system.machine import core_count
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.opening import is_scene
from canter.runs.folder import RunFolder
from canter.runs.replacement import finish_replacement, replacing_run
from canter.runs.seed_folder import SeedFolder
from canter.training.build.parts import assemble, find_factory
from canter.training.build.placement import devices_of, shards_for
from canter.training.build.threads import run_threads
from canter.training.build.warm_start import WarmStart
from canter.training.cohort import Cohort
from canter.training.display import Display
from canter.training.launch import Launcher, check_changes, check_same_learner, read_warm_start
from canter.training.loop import Loop
from canter.training.run_writer import Manifest, read_config
from canter.training.scene_runs import SceneRun
from canter.unity.settings import PREFIX as UNITY

log = logging.getLogger(__name__)


def start_seeds(layers: SettingLayers, count: int, out: Path, *, force: bool) -> dict[str, Any]:
    """From the draft's own seed upwards. Gives the summary.

    Every seed's settings are written first, so starting them is the same as resuming them.
    """
    with run_threads(layers, {}):
        parent, at_once = SeedFolder(out), _processes_for(layers)
        first = layers.provisional(read_warm_start(layers)[1]).seed
        seeds = list(range(first, first + count))
        finish_replacement(out)
        parent.check_free(seeds, force=force)
        if (warm := layers.get("warm_start")) and Path(warm).is_relative_to(out.resolve()):
            raise UsageError(
                f"every seed starts from {warm}, so it cannot be in {out}. Choose another --out."
            )
        with RunFolder(out).locked():
            _write_seeds(parent, layers, seeds, on_one_device=not at_once)
            return _train(parent, at_once)


def _write_seeds(
    parent: SeedFolder, layers: SettingLayers, seeds: list[int], *, on_one_device: bool
) -> None:
    """Write each seed's settings. Older runs give way only if these settings prove to train."""
    runs = {seed: parent.run(seed) for seed in seeds} | (parent.runs if parent.exists else {})
    old = [run for run in runs.values() if run.holds_run]
    with ExitStack() as locks:
        for run in old:
            locks.enter_context(run.locked())
        if old:
            _try_first_update(layers, on_one_device=on_one_device)
        with replacing_run(parent.path) as replacement:
            for seed in seeds:
                (staged := replacement.staged(runs[seed])).begin()
                staged.write_config(layers_text(layers.values | {"seed": seed}, runs[seed].path))
            SeedFolder(replacement.staging).write(seeds)


def _try_first_update(layers: SettingLayers, *, on_one_device: bool) -> None:
    """Train the first seed until its first update, writing nothing, to show that it can."""
    trial = copy.deepcopy(layers)
    trial.add({"evaluation.every": 0, "evaluation.video": None}, "")
    with ExitStack() as stack:
        if on_one_device:
            _use_one_device(trial, stack)
        start_run(trial, None, None, progress=False, until_first_update=True)


def resume_seeds(parent: SeedFolder, changes: SettingLayers) -> dict[str, Any]:
    """The `changes` are checked for every seed, and stored for every seed, before any trains."""
    with RunFolder(parent.path).locked():
        runs = [RunFolder.existing(run.path) for run in parent.runs.values()]
        folders = [folder for run in runs for folder in (run, *run.others.values())]
        drafts = {folder.path: changes.over(folder.config) for folder in folders}
        first = drafts[runs[0].path]
        with run_threads(first, runs[0].checkpoints.newest_body()):
            for folder in folders:
                _check_seed_changes(folder, drafts[folder.path])
            texts = {path: layers_text(layers.values, path) for path, layers in drafts.items()}
            at_once = _processes_for(first, runs[0])
            for folder in folders:
                with folder.locked():
                    folder.write_config(texts[folder.path])
            return _train(parent, at_once)


def _check_seed_changes(run: RunFolder, layers: SettingLayers) -> None:
    if body := run.checkpoints.newest_body():
        with layers.locating():
            load_plugins(layers)
            check_same_learner(layers, run)
            check_changes(layers, Manifest.model_validate(body), run)


def _processes_for(layers: SettingLayers, resumed_run: RunFolder | None = None) -> int:
    """How many seeds can run side by side, or 0 if one compiled program can train them all.

    The run is assembled once to find out, which also finds any mistake before it costs anything.
    """
    with ExitStack() as stack, layers.locating():
        launcher = Launcher(stack, stack.enter_context(Display(quiet=True)))
        load_plugins(layers)
        warm, inherited = _warm_start(layers)
        source = find_factory(layers, None, inherited, stack)
        if str(layers.get("env.id")).startswith(UNITY):  # Its players would ask for the same ports.
            return 1
        if source and is_scene(source):
            SceneRun(launcher, layers, source, inherited, None)
            return core_count()
        with ExitStack() as alone:
            _use_one_device(layers, alone)
            parts = assemble(layers, source, inherited, stack)
        if resumed_run and resumed_run.agent.exists():
            stored = read_agent(resumed_run.agent)[0]
            if conflict := stored.conflict_with(parts.env_info.behaviour):
                raise SettingError("env.id", conflict)
        if warm:
            warm.apply(parts.pipeline, parts.settings.learner.kind)
        if isinstance(parts.envs, JaxEnvs):
            return 0
        shards_for(parts.settings, splits_lanes=parts.envs is not None)
        return 1 if source and source.max_instances else core_count()


def _warm_start(layers: SettingLayers) -> tuple[WarmStart | None, Values]:
    has_begun = layers.file and RunFolder(layers.file.parent).checkpoints.steps()
    return (None, {}) if has_begun else read_warm_start(layers)


def _use_one_device(layers: SettingLayers, stack: ExitStack) -> None:
    stack.enter_context(
        jax.default_device(devices_of(layers.provisional(_warm_start(layers)[1]))[0])
    )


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
            layers = read_config(run)
            with layers.locating():
                _use_one_device(layers, stack)
                loop = resumed(launcher, run, layers, None)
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
