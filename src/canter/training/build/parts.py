"""Building a job's parts: its environments, final settings, learner and evaluator."""

import dataclasses
import logging
from contextlib import ExitStack
from dataclasses import dataclass

import jax

from canter.config.env_traits import EnvTraits
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.config.settings import Settings
from canter.core.errors import SettingError
from canter.core.settings import Values
from canter.curricula.base import Curriculum
from canter.demos.finding import AnyRecording
from canter.distributed.shards import Shards
from canter.envs.env_info import EnvInfo
from canter.envs.factory import EnvFactory
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.base import BehaviourInfo, MultiAgentEnv
from canter.envs.opening import Envs
from canter.evaluation.estimates import Estimator
from canter.evaluation.scores import Evaluator
from canter.evaluation.video import VideoRecorder
from canter.experience.tape import row_bytes
from canter.learners.kinds import LEARNERS, is_offline
from canter.training.build.demonstrations import DemoData, fit_recordings, read_recordings
from canter.training.build.environments import (
    OpenedEnv,
    check_suits_one_agent,
    describe_dataset,
    open_for_offline,
    open_single_agent,
    single_agent_traits,
)
from canter.training.build.evaluators import (
    estimator_for,
    evaluation_factory,
    evaluation_info,
    open_evaluator,
    open_video_recorder,
)
from canter.training.build.findings import store_game_placement
from canter.training.build.memory import check_memory
from canter.training.build.placement import acting_device, shards_for
from canter.training.pipeline import Pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobParts:
    """Everything that is needed to train one behaviour with one seed, before any step is taken."""

    settings: Settings
    """The final settings, with the defaults that depend on the environment."""
    env_info: EnvInfo
    evaluation_info: EnvInfo
    """The same for the environment that evaluations play, which `evaluation.env` may change."""
    envs: Envs | BehaviourInfo | None
    """This rank's training environments, or one behaviour of a scene. None for an offline run."""
    shards: Shards
    evaluator: Evaluator | None
    estimator: Estimator | None
    """What evaluates a run that has no environment, if it is evaluated."""
    pipeline: Pipeline
    """The learner's pipeline, with newly initialised weights."""
    demonstrations: DemoData
    video_recorder: VideoRecorder | None
    curriculum: Curriculum | None
    """None if the run has no curriculum. Also None in a scene, whose jobs share one curriculum."""

    @property
    def actor(self) -> jax.Device | None:
        """The device on which the policy acts, or None if that is the learner's device."""
        if self.envs is None or isinstance(self.envs, JaxEnvs):
            return None
        return acting_device(self.settings, self.pipeline.policy, self.shards)


def build_parts(
    layers: SettingLayers,
    factory: EnvFactory | None,
    inherited: Values,
    stack: ExitStack,
    eval_env: object = None,
) -> JobParts:
    """Build the parts of a single-agent or offline job. `stack` closes whatever is opened.

    The results of testing the environment, such as `env.placement`, are added to `layers`, so that
    the run stores them. `eval_env` is an environment or a function from Python to evaluate in.
    """
    traits = single_agent_traits(layers, factory, inherited)
    settings = resolve(layers, traits, inherited)
    check_suits_one_agent(settings)
    recordings = read_recordings(settings)
    if LEARNERS[kind := settings.learner.kind].needs_rewards:
        _check_has_rewards(recordings["cloning"], kind)
        traits = dataclasses.replace(traits, data_steps=int((~recordings["cloning"].first).sum()))
    if factory is None:
        opened = describe_dataset(settings, recordings["cloning"], traits)
    elif is_offline(settings.learner.kind):
        opened = open_for_offline(layers, settings, factory, traits, stack)
    else:
        opened = open_single_agent(layers, settings, factory, traits, inherited, stack)
    return _build(layers, opened, inherited, recordings, stack, eval_env)


def build_behaviour_parts(
    layers: SettingLayers,
    scene: MultiAgentEnv,
    behaviour: BehaviourInfo,
    traits: EnvTraits,
    inherited: Values,
) -> JobParts:
    """Build the parts of the job that trains one behaviour of an open scene.

    The parts have no evaluator, because all behaviours are evaluated in one further scene.
    """
    settings = resolve(layers, traits, inherited)
    store_game_placement(layers, scene, settings.env.count)
    traits = dataclasses.replace(
        traits, inputs=behaviour.inputs, agents=behaviour.lanes, group_size=behaviour.group_size
    )
    opened = OpenedEnv(behaviour.env_info, traits, behaviour)
    recordings = read_recordings(settings, behaviour.interleaved)
    return _build(layers, opened, inherited, recordings, ExitStack())


def _build(
    layers: SettingLayers,
    opened: OpenedEnv,
    inherited: Values,
    recordings: dict[str, AnyRecording],
    stack: ExitStack,
    eval_env: object = None,
) -> JobParts:
    """Resolve the final settings for an open environment of any kind, and build the job's parts."""
    env_info, behaviour = opened.env_info, opened.env_info.behaviour

    def tape_row_bytes(settings: Settings) -> int:
        return row_bytes(Pipeline.create(settings, behaviour, blank=True).row_layout)

    traits = dataclasses.replace(
        opened.traits, behaviour=behaviour, max_steps=env_info.max_steps, row_bytes=tape_row_bytes
    )
    settings = resolve(layers, traits, inherited)
    envs = None if is_offline(settings.learner.kind) else opened.envs
    shards = shards_for(settings, splits_lanes=traits.count is not None)
    if envs:
        _check_replay_holds_windows(settings, traits.count or envs.lanes)
    check_memory(settings, env_info, envs, shards)
    pipeline = Pipeline.create(settings, behaviour, env_info.info)
    demonstrations = fit_recordings(recordings, settings, env_info)
    evaluator = video_recorder = None
    if isinstance(opened.envs, BehaviourInfo):
        pipeline = pipeline.with_lanes(opened.envs.lanes)
    else:
        factory = opened.factory and evaluation_factory(settings, opened.factory, eval_env, stack)
        if factory and opened.envs:
            evaluator = open_evaluator(settings, factory, opened.envs, pipeline.policy, stack)
        video_recorder = open_video_recorder(settings, factory, stack)
    return JobParts(
        settings,
        env_info,
        evaluation_info(settings, env_info, evaluator),
        envs,
        shards,
        evaluator,
        None if opened.envs else estimator_for(settings, demonstrations, traits),
        pipeline,
        demonstrations,
        video_recorder,
        opened.curriculum,
    )


def _check_has_rewards(recording: AnyRecording, kind: str) -> None:
    if not recording.has_rewards:
        raise SettingError(
            "learner.kind",
            f"{kind} learns from rewards, and {recording.label} has none but zeros. For a table, "
            "name their column as data.reward. To imitate the data, use bc.",
        )
    if recording.pays_alike:
        log.warning(
            f"Every step of {recording.label} has the same reward, and no episode terminates, so "
            f"nothing tells good actions from bad. {kind} will only clone it, and its return "
            "cannot be estimated. If episodes did end in failure, name that column as "
            "data.termination."
        )


def _check_replay_holds_windows(settings: Settings, lanes: int) -> None:
    if replay := settings.replay:
        window = replay.n_step + sum(settings.network.window) + settings.env.frame_stack - 1
        if replay.size < (least := lanes * window):
            problem = f"each agent needs a window of {window} rows. Raise it to {least:,}."
            raise SettingError("replay.size", problem)
