"""Assembling a run's parts from its settings."""

import dataclasses
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from canter.config.env_defaults import (
    checked_factory,
    room_for_instances,
    store_game_placement,
    take_over_normalizers,
    with_offsets,
)
from canter.config.goal_defaults import goal_defaults
from canter.config.layers import SettingLayers, Values
from canter.config.settings import Settings
from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.ranks import rank_count
from canter.core.recording import Recording
from canter.core.settings import merge
from canter.core.system.runtime import configure_jax
from canter.demos.fitting import behaviour_of
from canter.distributed.shards import Shards
from canter.envs.checks.instances import check_instances
from canter.envs.env_info import EnvInfo
from canter.envs.errors import close_all
from canter.envs.factory import EnvFactory
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.base import BehaviourInfo
from canter.envs.opening import Envs, open_envs
from canter.evaluation.scores import Scorer, evaluation_lanes
from canter.evaluation.video import VideoRecorder
from canter.experience.tape import row_bytes
from canter.learners.kinds import LEARNERS, is_offline
from canter.training.build.demonstrations import DemoData, fit_recordings, read_recordings
from canter.training.build.evaluators import open_evaluator, open_video_recorder
from canter.training.build.memory import DEFAULT_BUDGET, check_memory
from canter.training.build.placement import acting_device, check_divides, devices_of, shards_for
from canter.training.coach import Coach, open_curriculum
from canter.training.pipeline import Pipeline, problem_of
from canter.training.stage import Stage


@dataclass(frozen=True)
class JobParts:
    settings: Settings
    """Complete: with the defaults that depend on the environment."""
    env_info: EnvInfo
    envs: Envs | BehaviourInfo | None
    """Those that it trains in, of which cloning alone has none. They are this rank's."""
    shards: Shards
    evaluator: Scorer | None
    pipeline: Pipeline
    shown: DemoData
    video_recorder: VideoRecorder | None
    coach: Coach | None = None
    stage: Stage | None = None

    @property
    def actor(self) -> Any:
        """The device that acts, if it is not the learner's."""
        if self.envs is None or isinstance(self.envs, JaxEnvs):
            return None
        return acting_device(self.settings, self.pipeline.policy, self.shards)


def find_factory(
    layers: SettingLayers, given: Any, defaults: Values, stack: ExitStack
) -> EnvFactory | None:
    """None for cloning with no environment. Until `stack` closes, a named device is JAX's own."""
    configure_jax()
    settings = layers.provisional(defaults)
    if len(devices := devices_of(settings)) == 1 and devices != jax.devices():
        stack.enter_context(jax.default_device(devices[0]))
    if is_offline(settings.learner.kind) and given is None and settings.env.id is None:
        return None
    factory = EnvFactory.find(settings.env, given)
    factory = dataclasses.replace(factory, placement=settings.env.placement or "unchecked")
    stack.callback(factory.configuration.restore)
    stack.callback(close_all, [] if factory.is_object else factory.spare)
    return factory


def assemble_role(
    layers: SettingLayers, role: BehaviourInfo, stage: Stage, defaults: Values
) -> JobParts:
    """A learner for one behaviour of a scene."""
    settings = layers.resolve(defaults)
    store_game_placement(layers, stage.scene, settings.env.count)
    recordings = read_recordings(settings)
    if LEARNERS[settings.learner.kind].reads_groups and role.group_size > 1:
        defaults = merge({"learner": {"group_size": role.group_size}}, defaults)
    defaults = merge({"network": {"inputs": role.inputs}}, defaults)
    settings = _fitted(layers, defaults, role.env_info.behaviour)
    shards = shards_for(settings, splits_lanes=False)
    _check_replay(settings, role.lanes)
    check_memory(settings, role.env_info, role, shards)
    pipeline = Pipeline.create(settings, role.env_info.behaviour).with_lanes(role.lanes)
    shown = fit_recordings(recordings, settings, role.env_info)
    return JobParts(settings, role.env_info, role, shards, None, pipeline, shown, None, stage=stage)


def assemble(
    layers: SettingLayers, factory: EnvFactory | None, defaults: Values, stack: ExitStack
) -> JobParts:
    """Open the environments, which `stack` then closes, and build a learner that fits them."""
    settings = layers.provisional(defaults)
    _check_needs_no_scene(settings)
    recordings = read_recordings(settings)
    if factory is None or is_offline(settings.learner.kind):
        return _offline(layers, factory, defaults, recordings, stack)
    defaults = merge(goal_defaults(layers, defaults, factory), defaults)
    if factory.is_object:
        # An object may be a robot or hold a connection, so it is copied only on request.
        defaults = merge(defaults, {"env": {"count": 1}, "evaluation": {"every": 0}})
        if layers.get("evaluation"):
            defaults["evaluation"] = {}
    factory = checked_factory(layers, defaults, factory)
    defaults = merge(room_for_instances(layers, defaults, factory), defaults)
    settings = layers.resolve(defaults)
    curriculum, episode_starts = None, None
    if settings.curriculum:
        curriculum, episode_starts = open_curriculum(settings, factory, stack)
    info = settings.hindsight.info if settings.hindsight and settings.relabels else None
    training = dataclasses.replace(factory, info=info, episode_starts=episode_starts)
    check_divides("env.count", settings.env.count, rank_count())
    envs = stack.enter_context(closing(open_envs(training, settings.env.count // rank_count())))
    take_over_normalizers(layers, envs.env_info)
    lanes = envs.lanes * rank_count()
    if layers.get("env.count") is not None and lanes != settings.env.count:
        problem = (
            f"{factory.label} is a vector of {envs.lanes} environments, and sets its own count."
        )
        raise SettingError("env.count", problem)
    settings = _fitted(layers, merge(defaults, {"env": {"count": lanes}}), envs.env_info.behaviour)
    shards = shards_for(settings)
    _check_replay(settings, lanes)
    check_memory(settings, envs.env_info, envs, shards)
    pipeline = Pipeline.create(settings, envs.env_info.behaviour, envs.env_info.info)
    shown = fit_recordings(recordings, settings, envs.env_info)
    evaluator = open_evaluator(settings, factory, envs, stack)
    coach = Coach(curriculum, settings) if curriculum else None
    return JobParts(
        settings,
        envs.env_info,
        envs,
        shards,
        evaluator,
        pipeline,
        shown,
        open_video_recorder(settings, factory, stack),
        coach,
    )


def _check_needs_no_scene(settings: Settings) -> None:
    where = "in a PettingZoo environment or in Unity, and this has a single agent."
    if settings.self_play:
        raise SettingError("self_play", f"it needs two teams, {where} Remove this.")
    if LEARNERS[kind := settings.learner.kind].reads_groups:
        raise SettingError("learner.kind", f"{kind} needs groups of agents, {where} Use ppo.")


def _offline(
    layers: SettingLayers,
    factory: EnvFactory | None,
    defaults: Values,
    recordings: dict[str, Recording],
    stack: ExitStack,
) -> JobParts:
    """An environment, if one is named, gives the spaces and the evaluations."""
    settings, recording = layers.resolve(defaults), recordings["cloning"]
    envs = None
    if factory is None:
        env_info = EnvInfo(behaviour_of(recording, settings.env), Path(recording.label).name)
        inputs = {
            name: x
            for name, x in recording.inputs.items()
            if name in env_info.behaviour.observation.leaves
        }
        said = {"env": env_info.behaviour.env_settings, "network": {"inputs": inputs}}
        defaults = merge(said, defaults, {"evaluation": {"every": 0}})
    else:
        most = 1 if factory.is_object else settings.env.count
        factory = check_instances(factory, most, may_use_processes=False)
        factory = with_offsets(layers, settings, factory)
        lanes = evaluation_lanes(
            settings.evaluation.episodes, min(most, factory.max_instances or most)
        )
        envs = stack.enter_context(closing(open_envs(factory, lanes)))
        env_info = envs.env_info
        take_over_normalizers(layers, env_info)
        if factory.is_object and not layers.get("evaluation"):
            defaults = merge(defaults, {"evaluation": {"every": 0}})
    settings = _fitted(layers, defaults, env_info.behaviour)
    if settings.evaluation.every and not envs:
        raise SettingError("evaluation.every", "there is no environment to play. Give env.id.")
    shards = shards_for(settings, splits_lanes=False)
    check_memory(settings, env_info, None, shards)
    pipeline = Pipeline.create(settings, env_info.behaviour)
    shown = fit_recordings(recordings, settings, env_info)
    evaluator = open_evaluator(settings, factory, envs, stack) if factory and envs else None
    video_recorder = open_video_recorder(settings, factory, stack)
    return JobParts(settings, env_info, None, shards, evaluator, pipeline, shown, video_recorder)


def _fitted(layers: SettingLayers, defaults: Values, behaviour: Behaviour) -> Settings:
    """With the defaults that depend on the spaces, the network and the number of lanes."""
    settings = layers.resolve(defaults)
    fitted = LEARNERS[settings.learner.kind].defaults_for(problem_of(settings, behaviour))
    if "inputs" in defaults.get("network", {}):  # A warm start's weights read them as they are.
        fitted.get("network", {}).pop("inputs", None)
    if settings.cloning and settings.relabels:
        fitted["cloning"] = {"q_filter": True}
    if settings.cloning and settings.replay:
        # Until it has met a reward, a replay learner follows an untrained critic. With fewer
        # steps of cloning than of its own, it would undo them.
        fitted = merge(fitted, {"cloning": {"updates": 2.0}})
    fitted = merge(fitted, _room_for_sequences(layers, layers.resolve(merge(fitted, defaults))))
    settings = layers.resolve(merge(fitted, defaults))
    if not settings.replay:
        return settings
    layout = Pipeline.create(settings, behaviour, blank=True).row_layout
    size = min(settings.replay.size, DEFAULT_BUDGET // row_bytes(layout))
    return layers.resolve(merge(fitted, {"replay": {"size": size}}, defaults))


def _room_for_sequences(layers: SettingLayers, settings: Settings) -> Values:
    """Defaults under which a training window is as long as `network.sequence` says."""
    if not settings.network.memory:
        return {}
    learner, sequence = settings.learner, settings.network.sequence
    reads_rollouts = not (settings.replay or is_offline(learner.kind))
    windows_in = {"batch": 4, "rollout": 1} if reads_rollouts else {"batch": 4}
    for name in (name for name in windows_in if layers.get(f"learner.{name}") is not None):
        if (limit := getattr(learner, name)) < sequence and layers.get("network.sequence"):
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
