"""Opening a job's environments, which is the one step of building that differs by kind."""

import dataclasses
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import gymnasium
import jax

from canter.config.env_traits import EnvTraits
from canter.config.layers import SettingLayers
from canter.config.resolve import may_use_hindsight, resolve
from canter.config.settings import Settings
from canter.config.validation import asks_for_hindsight
from canter.core.behaviour import Behaviour
from canter.core.errors import CanterError, SettingError
from canter.core.goals import ACHIEVED, DESIRED, Goals, check_has_goals
from canter.core.ranks import rank_count
from canter.core.settings import Values
from canter.core.system.runtime import configure_jax
from canter.curricula.base import Curriculum
from canter.demos.finding import AnyRecording
from canter.demos.fitting import behaviour_of
from canter.envs.checks.instances import check_instances
from canter.envs.describe import describe, has_mask_entry
from canter.envs.env_info import EnvInfo
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.vector import with_goal_rules
from canter.envs.kinds import attribute_of, lane_spaces
from canter.envs.multiagent.base import BehaviourInfo
from canter.envs.opening import Envs, open_envs
from canter.evaluation.scores import evaluation_lanes
from canter.learners.kinds import LEARNERS, is_offline
from canter.training.build.curriculum import open_curriculum
from canter.training.build.demonstrations import held_out_split
from canter.training.build.findings import (
    checked_factory,
    take_over_normalizers,
    with_offsets,
)
from canter.training.build.placement import check_divides, devices_of


class OpenedEnv(NamedTuple):
    """The result of opening an environment of any kind."""

    env_info: EnvInfo
    traits: EnvTraits
    """The environment's traits, now including those that are known only once it is open."""
    envs: Envs | BehaviourInfo | None = None
    """For an offline run, these are the environments to evaluate in, if it names any."""
    factory: EnvFactory | None = None
    """Builds further single-agent instances, for evaluation and video."""
    curriculum: Curriculum | None = None


def find_factory(settings: Settings, given: object, stack: ExitStack) -> EnvFactory | None:
    """Return the factory of the run's environment, or None for an offline run that names none.

    `settings` may be provisional. `given` is an environment or a function from Python, which takes
    the place of `env.id`. If the settings name a single device, that device is JAX's default until
    `stack` closes.
    """
    configure_jax()
    if len(devices := devices_of(settings)) == 1 and devices != jax.devices():
        stack.enter_context(jax.default_device(devices[0]))
    if is_offline(settings.learner.kind) and given is None and settings.env.id is None:
        return None
    factory = EnvFactory.find(settings.env, given)
    factory = dataclasses.replace(factory, placement=settings.env.placement or "unchecked")
    stack.callback(factory.configuration.restore)
    stack.callback(close_all, [] if factory.is_object else factory.spare)
    return factory


def scene_traits(factory: EnvFactory) -> EnvTraits:
    """Return the traits of a multi-agent environment that are known before it is opened."""
    return EnvTraits(is_object=factory.is_object, is_unity=factory.is_unity, is_multiagent=True)


def single_agent_traits(
    layers: SettingLayers, factory: EnvFactory | None, inherited: Values
) -> EnvTraits:
    """Return the traits of a single-agent environment that are known before it is opened.

    Raises a `SettingError` if the user asks for hindsight and the environment has no goals.
    """
    if factory is None:
        return EnvTraits(is_dataset=True)
    goal_behaviour = None
    try:
        if may_use_hindsight(layers, inherited):
            goal_behaviour = _goal_behaviour(factory)
    except CanterError:
        raise
    except ValueError as error:
        if asks_for_hindsight(layers):
            raise SettingError(
                "hindsight",
                f"{factory.label} has no goals: {error}. Hindsight needs a Dict observation with "
                f"{ACHIEVED} and {DESIRED}, and a compute_reward method. Remove this setting.",
            ) from None
    return EnvTraits(is_object=factory.is_object, goal_behaviour=goal_behaviour)


def open_single_agent(
    layers: SettingLayers,
    settings: Settings,
    factory: EnvFactory,
    traits: EnvTraits,
    inherited: Values,
    stack: ExitStack,
) -> OpenedEnv:
    """Test the instances, and open this rank's share of the training environments."""
    factory = checked_factory(layers, settings, factory)
    if (most := factory.max_instances) is not None:  # Fewer than `settings` ask for may be usable.
        is_limited = factory.placement != "alone"  # Otherwise `layers` hold the limit already.
        traits = dataclasses.replace(traits, max_instances=most if is_limited else None)
        settings = resolve(layers, traits, inherited)
        if is_limited:
            _check_instance_limit(settings, factory.label, most)
    curriculum, episode_starts = None, None
    if settings.curriculum:
        curriculum, episode_starts = open_curriculum(settings, factory, stack)
    info = settings.hindsight.info if settings.hindsight and settings.relabels else None
    training = dataclasses.replace(factory, info=info, episode_starts=episode_starts)
    check_divides("env.count", settings.env.count, rank_count())
    envs = stack.enter_context(closing(open_envs(training, settings.env.count // rank_count())))
    take_over_normalizers(layers, envs.env_info)
    count = envs.lanes * rank_count()
    if layers.get("env.count") is not None and count != settings.env.count:
        problem = f"is a vector of {envs.lanes} environments, and sets its own count."
        raise SettingError("env.count", f"{factory.label} {problem}")
    traits = dataclasses.replace(traits, count=count, inputs=envs.env_info.inputs)
    return OpenedEnv(envs.env_info, traits, envs, factory, curriculum)


def open_for_offline(
    layers: SettingLayers,
    settings: Settings,
    factory: EnvFactory,
    traits: EnvTraits,
    stack: ExitStack,
) -> OpenedEnv:
    """Open the environment that an offline run takes its spaces from, and evaluates in."""
    most = 1 if factory.is_object else settings.env.count
    factory = check_instances(factory, most, may_use_processes=False)
    factory = with_offsets(layers, settings, factory)
    lanes = evaluation_lanes(settings.evaluation.episodes, min(most, factory.max_instances or most))
    envs = stack.enter_context(closing(open_envs(factory, lanes)))
    take_over_normalizers(layers, envs.env_info)
    traits = dataclasses.replace(traits, inputs=envs.env_info.inputs)
    return OpenedEnv(envs.env_info, traits, envs, factory)


def describe_dataset(settings: Settings, recording: AnyRecording, traits: EnvTraits) -> OpenedEnv:
    """Take the spaces from the demonstrations, for an offline run that names no environment."""
    behaviour = behaviour_of(recording, settings.env)
    inputs = {k: x for k, x in recording.inputs.items() if k in behaviour.observation.leaves}
    env_info = EnvInfo(behaviour, Path(recording.label).name)
    split = held_out_split(recording, settings)
    can_estimate = (
        bool(split and split.held_steps) and recording.has_rewards and not recording.pays_alike
    )
    return OpenedEnv(
        env_info, dataclasses.replace(traits, inputs=inputs, can_estimate=can_estimate)
    )


def check_suits_one_agent(settings: Settings) -> None:
    """Raise a `SettingError` for a setting that needs a multi-agent environment."""
    where = "in a PettingZoo environment or in Unity, and this has a single agent."
    if settings.self_play:
        raise SettingError("self_play", f"it needs two teams, {where} Remove this.")
    if LEARNERS[kind := settings.learner.kind].reads_groups:
        raise SettingError("learner.kind", f"{kind} needs groups of agents, {where} Use ppo.")


def _check_instance_limit(settings: Settings, label: str, most: int) -> None:
    count, evaluation = settings.env.count, settings.evaluation
    beside = evaluation_lanes(evaluation.episodes, count) + bool(evaluation.video)
    if (needed := count + beside * bool(evaluation.every and not evaluation.has_own_env)) > most:
        raise SettingError(
            "env.count",
            f"{label} can run {most} at a time, and training and evaluation would need "
            f"{needed}. Lower this or evaluation.episodes, or set evaluation.every to 0.",
        )


def _goal_behaviour(factory: EnvFactory) -> Behaviour:
    """Return a goal environment's spaces, or raise a `ValueError` that says what it lacks."""
    env = factory.peek()
    with blamed_on(factory.label):
        observation, action = lane_spaces(env)
    check_has_goals(observation.spaces if isinstance(observation, gymnasium.spaces.Dict) else {})
    if (
        attribute_of(
            with_goal_rules(env) if isinstance(env, gymnasium.vector.VectorEnv) else env,
            "compute_reward",
        )
        is None
    ):
        raise ValueError("it has no compute_reward method")
    behaviour = describe(observation, action, factory.settings, masked=has_mask_entry(observation))
    Goals.of(behaviour.observation)
    return behaviour
