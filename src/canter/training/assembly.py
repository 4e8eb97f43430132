"""Assembling a run's parts from its settings."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from canter.agent.evaluation import Evaluator, Scorer, evaluation_lanes
from canter.agent.filming import Filmer
from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, UsageError
from canter.core.ranks import rank, rank_count
from canter.core.recording import Recording
from canter.core.runtime import configure_jax
from canter.core.settings import merge
from canter.demos.fitting import behaviour_of
from canter.envs.compiled import CompiledEnvs
from canter.envs.group import close_all
from canter.envs.host import Task
from canter.envs.instances import check_instances
from canter.envs.opening import Envs, open_envs
from canter.envs.scene import Role
from canter.envs.source import Source
from canter.envs.workers import WorkerEnvs
from canter.experience.tape import row_bytes
from canter.learners.kinds import LEARNERS, is_offline
from canter.training.coach import Coach, open_curriculum
from canter.training.demonstrations import Shown, fit_recordings, read_recordings
from canter.training.draft import Draft, Values
from canter.training.env_defaults import (
    checked_source,
    room_for_instances,
    store_game_placement,
    take_over_normalizers,
    with_offsets,
)
from canter.training.goal_defaults import goal_defaults
from canter.training.memory import DEFAULT_BUDGET, check_memory
from canter.training.pipeline import Pipeline, problem_of
from canter.training.placement import acting_device, check_divides, devices_of, shards_for
from canter.training.settings import Settings
from canter.training.shards import Shards
from canter.training.stage import Stage

_EVALUATION_PROCESSES = 4
"""The most that evaluation starts, where each instance needs a process of its own."""


@dataclass(frozen=True)
class Parts:
    settings: Settings
    """Complete: with the defaults that depend on the environment."""
    task: Task
    envs: Envs | Role | None
    """Those that it trains in, of which cloning alone has none. They are this rank's."""
    shards: Shards
    evaluator: Scorer | None
    pipeline: Pipeline
    shown: Shown
    filmer: Filmer | None
    coach: Coach | None = None
    stage: Stage | None = None

    @property
    def actor(self) -> Any:
        """The device that acts, if it is not the learner's."""
        if self.envs is None or isinstance(self.envs, CompiledEnvs):
            return None
        return acting_device(self.settings, self.pipeline.policy, self.shards)


def find_source(draft: Draft, given: Any, defaults: Values, stack: ExitStack) -> Source | None:
    """None for cloning with no environment. Until `stack` closes, a named device is JAX's own."""
    configure_jax()
    settings = draft.provisional(defaults)
    if len(devices := devices_of(settings)) == 1 and devices != jax.devices():
        stack.enter_context(jax.default_device(devices[0]))
    if is_offline(settings.learner.kind) and given is None and settings.env.id is None:
        return None
    source = Source.find(settings.env, given)
    source = dataclasses.replace(source, placement=settings.env.placement or "unchecked")
    stack.callback(source.configuration.restore)
    stack.callback(close_all, [] if source.is_object else source.spare)
    return source


def assemble_role(draft: Draft, role: Role, stage: Stage, defaults: Values) -> Parts:
    """A learner for one behaviour of a scene."""
    settings = draft.resolve(defaults)
    store_game_placement(draft, stage.scene, settings.env.count)
    recordings = read_recordings(settings)
    if LEARNERS[settings.learner.kind].reads_groups and role.group_size > 1:
        defaults = merge({"learner": {"group_size": role.group_size}}, defaults)
    defaults = merge({"network": {"inputs": role.inputs}}, defaults)
    settings = _fitted(draft, defaults, role.task.behaviour)
    shards = shards_for(settings, splits_lanes=False)
    _check_replay(settings, role.lanes)
    check_memory(settings, role.task, role, shards)
    pipeline = Pipeline.create(settings, role.task.behaviour).with_lanes(role.lanes)
    shown = fit_recordings(recordings, settings, role.task)
    return Parts(settings, role.task, role, shards, None, pipeline, shown, None, stage=stage)


def assemble(draft: Draft, source: Source | None, defaults: Values, stack: ExitStack) -> Parts:
    """Open the environments, which `stack` then closes, and build a learner that fits them."""
    settings = draft.provisional(defaults)
    _check_needs_no_scene(settings)
    recordings = read_recordings(settings)
    if source is None or is_offline(settings.learner.kind):
        return _offline(draft, source, defaults, recordings, stack)
    defaults = merge(goal_defaults(draft, defaults, source), defaults)
    if source.is_object:
        # An object may be a robot or hold a connection, so it is copied only on request.
        defaults = merge(defaults, {"env": {"count": 1}, "evaluation": {"every": 0}})
        if draft.get("evaluation"):
            defaults["evaluation"] = {}
    source = checked_source(draft, defaults, source)
    defaults = merge(room_for_instances(draft, defaults, source), defaults)
    settings = draft.resolve(defaults)
    curriculum, openings = None, None
    if settings.curriculum:
        curriculum, openings = open_curriculum(settings, source, stack)
    info = settings.hindsight.info if settings.hindsight and settings.relabels else None
    training = dataclasses.replace(source, info=info, openings=openings)
    check_divides("env.count", settings.env.count, rank_count())
    envs = stack.enter_context(closing(open_envs(training, settings.env.count // rank_count())))
    take_over_normalizers(draft, envs.task)
    lanes = envs.lanes * rank_count()
    if draft.get("env.count") is not None and lanes != settings.env.count:
        problem = (
            f"{source.label} is a vector of {envs.lanes} environments, and sets its own count."
        )
        raise SettingError("env.count", problem)
    settings = _fitted(draft, merge(defaults, {"env": {"count": lanes}}), envs.task.behaviour)
    shards = shards_for(settings)
    _check_replay(settings, lanes)
    check_memory(settings, envs.task, envs, shards)
    pipeline = Pipeline.create(settings, envs.task.behaviour, envs.task.info)
    shown = fit_recordings(recordings, settings, envs.task)
    evaluator = _evaluator(settings, source, envs, stack) if _evaluates(settings) else None
    coach = Coach(curriculum, settings) if curriculum else None
    return Parts(
        settings,
        envs.task,
        envs,
        shards,
        evaluator,
        pipeline,
        shown,
        _filmer(settings, source, stack),
        coach,
    )


def _check_needs_no_scene(settings: Settings) -> None:
    where = "in a PettingZoo environment or in Unity, and this has a single agent."
    if settings.self_play:
        raise SettingError("self_play", f"it needs two teams, {where} Remove this.")
    if LEARNERS[kind := settings.learner.kind].reads_groups:
        raise SettingError("learner.kind", f"{kind} needs groups of agents, {where} Use ppo.")


def _evaluates(settings: Settings) -> bool:
    return bool(settings.evaluation.every) and rank() == 0


def _evaluator(settings: Settings, source: Source, envs: Envs, stack: ExitStack) -> Evaluator:
    """In instances of its own, placed as `envs` are."""
    most = (
        min(envs.lanes, _EVALUATION_PROCESSES) if source.placement == "own process" else envs.lanes
    )
    lanes = evaluation_lanes(settings.evaluation.episodes, most)
    workers = envs.workers if isinstance(envs, WorkerEnvs) else 0
    placed = source.with_settings(workers=workers)
    own = stack.enter_context(closing(open_envs(placed, lanes, fresh=True)))
    return Evaluator(own, settings.evaluation.max_steps, _unshortened(placed, lanes, stack))


def _unshortened(source: Source, lanes: int, stack: ExitStack) -> Callable[[], Envs]:
    """A function that opens environments without `env.max_steps`, for comparing agents."""
    whole = dataclasses.replace(source.with_settings(max_steps=None), spare=[])
    return lambda: stack.enter_context(closing(open_envs(whole, lanes, fresh=True)))


def _filmer(settings: Settings, source: Source | None, stack: ExitStack) -> Filmer | None:
    if not (evaluation := settings.evaluation).video or rank():
        return None
    if not (evaluation.every and source):
        raise SettingError("evaluation.video", "it films evaluations, and this run has none.")
    try:
        return Filmer.open(source, evaluation.max_steps, stack, Path(f"clip.{evaluation.video}"))
    except UsageError as error:
        raise SettingError("evaluation.video", str(error)) from None


def _offline(
    draft: Draft,
    source: Source | None,
    defaults: Values,
    recordings: dict[str, Recording],
    stack: ExitStack,
) -> Parts:
    """An environment, if one is named, gives the spaces and the evaluations."""
    settings, recording = draft.resolve(defaults), recordings["cloning"]
    evaluator = None
    if source is None:
        task = Task(behaviour_of(recording, settings.env), Path(recording.label).name)
        inputs = {
            name: x
            for name, x in recording.inputs.items()
            if name in task.behaviour.observation.leaves
        }
        said = {"env": task.behaviour.env_settings, "network": {"inputs": inputs}}
        defaults = merge(said, defaults, {"evaluation": {"every": 0}})
    else:
        most = 1 if source.is_object else settings.env.count
        source = check_instances(source, most, may_use_processes=False)
        source = with_offsets(draft, settings, source)
        lanes = evaluation_lanes(
            settings.evaluation.episodes, min(most, source.max_instances or most)
        )
        envs = stack.enter_context(closing(open_envs(source, lanes)))
        unshortened = _unshortened(source, lanes, stack)
        task, evaluator = envs.task, Evaluator(envs, settings.evaluation.max_steps, unshortened)
        take_over_normalizers(draft, task)
        if source.is_object and not draft.get("evaluation"):
            defaults = merge(defaults, {"evaluation": {"every": 0}})
    settings = _fitted(draft, defaults, task.behaviour)
    if settings.evaluation.every and not evaluator:
        raise SettingError("evaluation.every", "there is no environment to play. Give env.id.")
    shards = shards_for(settings, splits_lanes=False)
    check_memory(settings, task, None, shards)
    pipeline = Pipeline.create(settings, task.behaviour)
    shown = fit_recordings(recordings, settings, task)
    evaluator = evaluator if _evaluates(settings) else None
    filmer = _filmer(settings, source, stack)
    return Parts(settings, task, None, shards, evaluator, pipeline, shown, filmer)


def _fitted(draft: Draft, defaults: Values, behaviour: Behaviour) -> Settings:
    """With the defaults that depend on the spaces, the network and the number of lanes."""
    settings = draft.resolve(defaults)
    fitted = LEARNERS[settings.learner.kind].defaults_for(problem_of(settings, behaviour))
    if "inputs" in defaults.get("network", {}):  # A warm start's weights read them as they are.
        fitted.get("network", {}).pop("inputs", None)
    if settings.cloning and settings.relabels:
        fitted["cloning"] = {"q_filter": True}
    if settings.cloning and settings.replay:
        # Until it has met a reward, a replay learner follows an untrained critic. With fewer
        # steps of cloning than of its own, it would undo them.
        fitted = merge(fitted, {"cloning": {"updates": 2.0}})
    fitted = merge(fitted, _room_for_sequences(draft, draft.resolve(merge(fitted, defaults))))
    settings = draft.resolve(merge(fitted, defaults))
    if not settings.replay:
        return settings
    layout = Pipeline.create(settings, behaviour, blank=True).row_layout
    size = min(settings.replay.size, DEFAULT_BUDGET // row_bytes(layout))
    return draft.resolve(merge(fitted, {"replay": {"size": size}}, defaults))


def _room_for_sequences(draft: Draft, settings: Settings) -> Values:
    """Defaults under which a training window is as long as `network.sequence` says."""
    if not settings.network.memory:
        return {}
    learner, sequence = settings.learner, settings.network.sequence
    reads_rollouts = not (settings.replay or is_offline(learner.kind))
    windows_in = {"batch": 4, "rollout": 1} if reads_rollouts else {"batch": 4}
    for name in (name for name in windows_in if draft.get(f"learner.{name}") is not None):
        if (limit := getattr(learner, name)) < sequence and draft.get("network.sequence"):
            problem = f"a window cannot be longer than learner.{name}, {limit}. Change either."
            raise SettingError("network.sequence", problem)
        sequence = min(sequence, limit)
    sizes = {name: max(getattr(learner, name), n * sequence) for name, n in windows_in.items()}
    return {"network": {"sequence": sequence}, "learner": sizes}


def _check_replay(settings: Settings, lanes: int) -> None:
    if replay := settings.replay:
        window = replay.n_step + sum(settings.network.window) + settings.env.frame_stack - 1
        if replay.size < (least := lanes * window):
            problem = f"each agent needs a window of {window} rows. Raise it to {least:,}."
            raise SettingError("replay.size", problem)
