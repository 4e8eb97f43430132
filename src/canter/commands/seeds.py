"""Several seeds of one run: starting them, resuming them and summarising their scores."""

import contextlib
import copy
import dataclasses
import logging
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import jax

from canter.agent.agent import Agent
from canter.agent.result import run_outcome
from canter.commands.continuation import hand_over
from canter.commands.processes import run_side_by_side
from canter.commands.start import Caller, load_plugins, open_run, train_run
from canter.config.file import layers_text
from canter.config.layers import SettingLayers
from canter.config.paths import table_copies
from canter.config.resolve import provisional_settings
from canter.core.errors import RunError, UsageError, resume_hint
from canter.core.ranks import rank_count
from canter.core.settings import Values
from canter.core.system.machine import core_count
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.opening import is_scene
from canter.runs.folder import RunFolder
from canter.runs.replacement import finish_replacement, replacing_run
from canter.runs.seed_folder import SeedFolder
from canter.training.build.environments import find_factory
from canter.training.build.parts import build_parts
from canter.training.build.placement import devices_of, shards_for
from canter.training.build.threads import run_threads
from canter.training.build.warm_start import WarmStart
from canter.training.display import Display
from canter.training.executors.fused import FusedExecutor
from canter.training.job import Job
from canter.training.job_builder import JobBuilder, read_warm_start
from canter.training.resume_checks import (
    check_changes,
    check_env_is_named,
    check_fits_stored_agent,
    check_same_learner,
)
from canter.training.resumed_rates import start_given_rates
from canter.training.run import run
from canter.training.run_writer import Manifest, read_config
from canter.training.scene_jobs import SceneJobs
from canter.unity.settings import PREFIX as UNITY

log = logging.getLogger(__name__)


_FUSED = 0
"""The process count which means that one compiled program trains all seeds."""


class SeedsError(RunError):
    """Some seeds have failed. `results` has each seed's agent, or None for a seed that failed."""

    def __init__(self, message: str, results: Sequence[Agent | None] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


def start_seeds(
    layers: SettingLayers, count: int, out: Path | None, caller: Caller, *, force: bool
) -> list[Agent]:
    """Train `count` seeds, counting up from the `seed` setting, and return their result agents.

    For the command line, the seeds may train in separate processes, in which case the results are
    only in `out` and the returned list is empty.
    """
    with run_threads(layers, {}):
        processes = _processes_for(layers, caller)
        first = provisional_settings(layers, read_warm_start(layers)[1]).seed
        seeds = list(range(first, first + count))
        if out is None:
            runs = [(_with(layers, {"seed": seed}), None) for seed in seeds]
            return _train_here(runs, caller, is_fused=processes == _FUSED)
        finish_replacement(out)
        (parent := SeedFolder(out)).check_free(seeds, force=force)
        if (warm := layers.get("warm_start")) and Path(warm).is_relative_to(out.resolve()):
            raise UsageError(
                f"every seed starts from {warm}, so it cannot be in {out}. Choose another folder."
            )
        with RunFolder(out).locked():
            # Every seed's settings are written first, so starting them is the same as resuming.
            _write_seeds(parent, layers, seeds, caller, is_fused=processes == _FUSED)
            return _train_stored(parent, processes, caller)


def resume_seeds(parent: SeedFolder, changes: SettingLayers, caller: Caller) -> list[Agent]:
    """Continue all seeds. The `changes` are checked and stored for every seed before any trains."""
    with RunFolder(parent.path).locked():
        runs = [RunFolder.existing(run.path) for run in parent.runs.values()]
        folders = [folder for run in runs for folder in (run, *run.others.values())]
        changed = {folder.path: changes.over(folder.config) for folder in folders}
        first = changed[runs[0].path]
        with run_threads(first, runs[0].checkpoints.newest_body()):
            for folder in folders:
                _check_seed_changes(folder, changed[folder.path])
            texts = {path: layers_text(layers.values, path) for path, layers in changed.items()}
            processes = _processes_for(first, caller, runs[0])
            for folder in folders:
                with folder.locked():
                    folder.write_config(
                        texts[folder.path], table_copies(changed[folder.path].values)
                    )
            return _train_stored(parent, processes, caller)


def _write_seeds(
    parent: SeedFolder, layers: SettingLayers, seeds: list[int], caller: Caller, *, is_fused: bool
) -> None:
    """Write each seed's `config.yaml`, replacing any older runs in `parent`.

    Older runs are replaced only after a trial run of the new settings has reached its first update.
    """
    runs = {seed: parent.run(seed) for seed in seeds} | (parent.runs if parent.exists else {})
    old = [run for run in runs.values() if run.holds_run]
    with ExitStack() as stack:
        for folder in old:
            stack.enter_context(folder.locked())
        if old:
            trial = _with(
                layers, {"evaluation": {"every": 0, "video": None, "patience": None, "env": None}}
            )
            if is_fused:
                _use_one_device(trial, stack)
            train_run(trial, None, Caller(caller.env, progress=False), until_first_update=True)
        with replacing_run(parent.path) as replacement:
            for seed in seeds:
                (staged := replacement.staged(runs[seed])).begin()
                text = layers_text(layers.values | {"seed": seed}, runs[seed].path)
                staged.write_config(text, table_copies(layers.values))
            SeedFolder(replacement.staging).write(seeds)


def _with(layers: SettingLayers, values: Values) -> SettingLayers:
    """A copy of `layers` with these settings on top."""
    layers = copy.deepcopy(layers)
    layers.add(values, "")
    return layers


def _check_seed_changes(run: RunFolder, layers: SettingLayers) -> None:
    if body := run.checkpoints.newest_body():
        with layers.locating():
            load_plugins(layers)
            check_same_learner(layers, stored := read_config(run))
            check_changes(layers, manifest := Manifest.model_validate(body), stored)
            start_given_rates(layers, stored, manifest.counters.step)


def _processes_for(
    layers: SettingLayers, caller: Caller, resumed_run: RunFolder | None = None
) -> int:
    """Return how many seeds can train in parallel processes, or `_FUSED` for a JAX environment.

    The run is built once to find out, which also reports mistakes in the settings before training.
    """
    if rank_count() > 1:
        raise UsageError("a distributed run trains one seed. Start a run for each seed.")
    with ExitStack() as stack, layers.locating():
        builder = JobBuilder(stack, stack.enter_context(Display(quiet=True)))
        load_plugins(layers)
        if resumed_run:
            check_env_is_named(resumed_run, layers, caller.env)
        warm, inherited = _warm_start(layers)
        factory = find_factory(provisional_settings(layers, inherited), caller.env, stack)
        if str(layers.get("env.id")).startswith(UNITY):  # Its players would ask for the same ports.
            return 1
        if factory and is_scene(factory):
            SceneJobs(builder, layers, factory, inherited, None, caller.eval_env).check(resumed_run)
            return core_count()
        with ExitStack() as alone:
            _use_one_device(layers, alone)
            parts = build_parts(layers, factory, inherited, stack, caller.eval_env)
        if resumed_run and resumed_run.agent.exists():
            check_fits_stored_agent(resumed_run, parts.env_info.behaviour)
        if warm:
            warm.apply(parts.pipeline, parts.settings.learner.kind)
        if isinstance(parts.envs, JaxEnvs):
            return _FUSED
        shards_for(parts.settings, splits_lanes=parts.envs is not None)
        return 1 if factory and factory.max_instances else core_count()


def _warm_start(layers: SettingLayers) -> tuple[WarmStart | None, Values]:
    has_begun = layers.file and RunFolder(layers.file.parent).checkpoints.steps()
    return (None, {}) if has_begun else read_warm_start(layers)


def _use_one_device(layers: SettingLayers, stack: ExitStack) -> None:
    stack.enter_context(
        jax.default_device(devices_of(provisional_settings(layers, _warm_start(layers)[1]))[0])
    )


def _train_stored(parent: SeedFolder, processes: int, caller: Caller) -> list[Agent]:
    """Resume every seed in `parent`, and write their summary even if training fails.

    Returns the result agents, or an empty list if the seeds trained in separate processes.
    """
    folders = [RunFolder.existing(run.path) for run in parent.runs.values()]
    try:
        # A new process would lack the caller's callback, objects and registered environments.
        if not caller.is_command or processes == _FUSED:
            runs = [(read_config(folder), folder) for folder in folders]
            return _train_here(runs, caller, is_fused=processes == _FUSED)
        resume = ["resume", *(["--track", caller.track] if caller.track else [])]
        commands = {folder.path.name: [*resume, str(folder.path)] for folder in folders}
        _raise_for_failed(run_side_by_side(commands, processes), folders[0], [])
        return []
    finally:
        with contextlib.suppress(RunError):
            parent.write(list(parent.runs), **summarise(parent))


def _train_here(
    runs: Sequence[tuple[SettingLayers, RunFolder | None]], caller: Caller, *, is_fused: bool
) -> list[Agent]:
    """Train the seeds in this process: all at once if they are fused, and otherwise in turn."""
    results: list[Agent | None] = _train_fused(runs, caller) if is_fused else []
    try:
        for layers, folder in runs[len(results) :]:
            results.append(_train_one(layers, folder, caller))
    except KeyboardInterrupt as interrupt:
        if agents := list(filter(None, [*results, vars(interrupt).get("agent")])):
            vars(interrupt)["agent"] = agents
        raise
    failed = [f"seed-{x.get('seed')}" for (x, _), y in zip(runs, results, strict=True) if not y]
    _raise_for_failed(failed, runs[0][1], results)
    return list(filter(None, results))


def _train_one(layers: SettingLayers, folder: RunFolder | None, caller: Caller) -> Agent | None:
    """Train one seed and return its result, or warn and return None if it fails."""
    try:
        return train_run(layers, folder, caller, resumes=folder is not None)
    except RunError as error:
        log.warning(f"seed-{layers.get('seed')} has failed: {error}")
        return None


def _train_fused(
    runs: Sequence[tuple[SettingLayers, RunFolder | None]], caller: Caller
) -> list[Agent | None]:
    """Train the seeds with one program. Returns each one's result, or None if it has failed."""
    with ExitStack() as stack:
        builder = caller.builder(stack, {})
        jobs: list[Job] = []
        for layers, folder in runs:
            with layers.locating():
                _use_one_device(layers, stack)
                flags = {"resumes": folder is not None, "shows_progress": not jobs}
                jobs += open_run(builder, layers, caller, folder, **flags).jobs
        first, *others = jobs
        for job in others:
            if _shared_by_seeds(job) != _shared_by_seeds(first):
                raise UsageError(
                    f"the settings of seed-{job.settings.seed} differ from the first seed's, so "
                    "one program cannot train both. Give all the same with --set, or resume each "
                    "in its own folder."
                )
            # One evaluator for all seeds compiles only once.
            job.parts = dataclasses.replace(job.parts, evaluator=first.parts.evaluator)
        log.info(f"One program trains all {len(jobs)} seeds. The progress is the first one's.")
        try:
            run(FusedExecutor(jobs, are_seeds=True), builder.interrupts)
        except KeyboardInterrupt as interrupt:
            sound = (job for job in jobs if job.trainer.is_sound)
            vars(interrupt)["agent"] = [hand_over([x], caller.env, caller.eval_env) for x in sound]
            raise
        return [job.result and hand_over([job], caller.env, caller.eval_env) for job in jobs]


def _shared_by_seeds(job: Job) -> Values:
    """The settings in which fused seeds must agree. A new rate may have begun at any step."""
    starts = {"schedule_start", "critic_schedule_start"}
    return job.settings.model_dump(exclude={"seed": True, "learner": starts})


def _raise_for_failed(
    names: list[str], some_seed: RunFolder | None, results: list[Agent | None]
) -> None:
    if not names:
        return
    advice = "This error's `results` hold the agents of the other seeds."
    if some_seed:
        advice = f"Once the cause is mended, continue with: {resume_hint(some_seed.path.parent)}"
    raise SeedsError(f"{', '.join(names)} failed, as said above. {advice}", results)


def summarise(parent: SeedFolder) -> Values:
    """Return a dict with each seed's `RunOutcome` under `runs`, and their scores' `mean` and `std`.

    Seeds without a readable agent are left out. If no seed has a score, so are `mean` and `std`.
    """
    runs = {}
    for folder in parent.runs.values():
        with contextlib.suppress(UsageError):
            runs[folder.path.name] = run_outcome(folder)
    scores = [run["score"] for run in runs.values() if run["score"] is not None]
    spread = {"mean": statistics.fmean(scores), "std": statistics.pstdev(scores)} if scores else {}
    return {"runs": runs, **spread}
