"""Opening the evaluator and the video recorder that a run uses while it trains."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

from canter.config.env_traits import EnvTraits
from canter.config.settings import Settings
from canter.core.errors import SettingError, UsageError, setting_hint
from canter.core.ranks import gather, rank
from canter.envs.checks.instances import check_instances
from canter.envs.env_info import EnvInfo
from canter.envs.errors import close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.workers import WorkerEnvs
from canter.envs.kinds import is_env_object
from canter.envs.opening import Envs, open_envs
from canter.evaluation.estimates import Estimator
from canter.evaluation.play import EpisodeRunner
from canter.evaluation.runners import episode_runner
from canter.evaluation.scores import Evaluator, evaluation_lanes
from canter.evaluation.video import RenderOptions, VideoRecorder, check_renders
from canter.learners.kinds import is_offline
from canter.networks.policy import Policy
from canter.training.build.demonstrations import DemoData

log = logging.getLogger(__name__)

_MOST_PROCESSES = 4
"""The most workers that evaluation starts when each instance needs a process of its own."""


def evaluation_factory(
    settings: Settings, training: EnvFactory, given: object, stack: ExitStack
) -> EnvFactory:
    """Return the factory of the environment that evaluations play: `training`, unless it differs.

    `given` is an environment or a function from Python, which takes the place of
    `evaluation.env.id`.
    """
    evaluation = settings.evaluation
    if evaluation.patience and not evaluation.every:
        problem = "it counts evaluations, and this run has none. Set evaluation.every."
        raise SettingError("evaluation.patience", problem)
    if evaluation.env and not evaluation.every:
        log.warning("The held-out environment is not played, since evaluation.every is 0.")
    if not (evaluation.env and evaluation.every):
        return training
    env = evaluation.applied_to(training.settings)
    if not evaluation.has_own_env:
        given = training.given
    elif given is None and env.id is None:
        raise SettingError(
            "evaluation.env",
            "the run was evaluated in a Python object. Pass it again as `eval_env`, or name a "
            f"factory with {setting_hint('evaluation.env.id', 'file.py:make')}.",
        )
    elif is_env_object(given) and _innermost(given) is _innermost(training.given):
        raise UsageError(
            "`eval_env` is the training environment itself, whose episodes evaluations would "
            "break off. Build a second one."
        )
    if env.kwargs and is_env_object(given):
        problem = "the environment is already built. Pass a second one as `eval_env`."
        raise SettingError("evaluation.env.kwargs", problem)
    with blaming_evaluation_env():
        factory = EnvFactory.find(env, given)
    stack.callback(factory.configuration.restore)
    stack.callback(close_all, [] if factory.is_object else factory.spare)
    is_apart = training.placement == "own process" and not factory.is_object
    return dataclasses.replace(factory, placement="own process") if is_apart else factory


def _innermost(env: object) -> object:
    return getattr(env, "unwrapped", env)


def open_evaluator(
    settings: Settings, factory: EnvFactory, envs: Envs, policy: Policy, stack: ExitStack
) -> Evaluator | None:
    """Return the run's evaluator, or None if the run or this rank does not evaluate.

    `factory` is from `evaluation_factory`, and `envs` are the environments that the run has opened.
    An offline run does not train in them, so its evaluator plays there, unless `evaluation.env` is
    set. Any other evaluator gets new instances, placed as `envs` are.
    """
    evaluation = settings.evaluation
    if not evaluation.every or rank():
        return None
    lanes, is_second_object = envs.lanes, factory.is_object and evaluation.has_own_env
    if evaluation.env or not is_offline(settings.learner.kind):
        most = min(lanes, _MOST_PROCESSES) if factory.placement == "own process" else lanes
        lanes = evaluation_lanes(evaluation.episodes, most)
        workers = envs.workers if isinstance(envs, WorkerEnvs) and not envs.as_batches else 0
        with blaming_evaluation_env() if evaluation.env else nullcontext():
            if evaluation.has_own_env:
                (factory, lanes), workers = _checked(factory, lanes), 0
            factory = factory.with_settings(workers=workers)
            opened = open_envs(factory, lanes, fresh=not is_second_object)
        envs = stack.enter_context(closing(opened))
        if conflict := policy.conflict_with(envs.env_info.behaviour, acting_only=True):
            raise SettingError("evaluation.env", f"the agent could not play it: {conflict}")

    def open_without_step_limit() -> EpisodeRunner:
        whole = dataclasses.replace(factory.with_settings(max_steps=None), spare=[])
        return episode_runner(stack.enter_context(closing(open_envs(whole, lanes, fresh=True))))

    return Evaluator(episode_runner(envs), settings.evaluation.max_steps, open_without_step_limit)


def estimator_for(settings: Settings, data: DemoData, traits: EnvTraits) -> Estimator | None:
    """Return the estimator of a run that has no environment, or None if it does not evaluate."""
    if not settings.evaluation.every:
        return None
    if settings.evaluation.env or not traits.can_estimate:
        raise SettingError(
            "evaluation.env" if settings.evaluation.env else "evaluation.every",
            "there is no environment to play. Give env.id. Without one, evaluations are "
            "estimates, which need rewards in the data and a learner.held_out above 0. The rewards "
            "must vary, or some episodes terminate.",
        )
    return Estimator(data.tapes["cloning"], settings.rewards["extrinsic"].gamma)


def _checked(factory: EnvFactory, lanes: int) -> tuple[EnvFactory, int]:
    """Test an environment that only evaluation plays. Returns its factory and its lanes."""
    if factory.is_object:
        return factory, 1
    if factory.placement == "unchecked":
        factory = check_instances(factory.with_settings(workers=0), lanes, may_use_processes=False)
    return factory, min(lanes, factory.max_instances or lanes)


def evaluation_info(settings: Settings, training: EnvInfo, evaluator: Evaluator | None) -> EnvInfo:
    """Return `training` with the limits and the threshold of the environment of evaluations."""
    if not settings.evaluation.env:
        return training
    info = (evaluator and evaluator.runner.env_info) or training
    facts = {name: getattr(info, name) for name in ("max_steps", "own_limit", "reward_threshold")}
    return dataclasses.replace(training, **gather(facts)[0])  # Only rank 0 has an evaluator.


@contextmanager
def blaming_evaluation_env() -> Iterator[None]:
    """In this block, a `SettingError` for a key of `env` names that key of `evaluation.env`."""
    try:
        yield
    except SettingError as error:
        key = f"evaluation.{error.key}" if error.key.startswith("env.") else error.key
        raise SettingError(key, error.problem) from None


def open_video_recorder(
    settings: Settings, factory: EnvFactory | None, stack: ExitStack
) -> VideoRecorder | None:
    """Return the recorder for `evaluation.video`, or None if the run or this rank records none."""
    if not settings.evaluation.video or rank():
        return None
    options = video_options(settings, factory)
    assert factory
    with blaming_video_setting():
        return VideoRecorder.open(factory, settings.evaluation.max_steps, stack, options)


def video_options(settings: Settings, factory: EnvFactory | None) -> RenderOptions:
    """Return the options for evaluation videos, after the checks that need no environment instance.

    Raises a `SettingError` for `evaluation.video` if the run cannot record videos.
    """
    options = RenderOptions(Path(f"clip.{settings.evaluation.video}"))
    with blaming_video_setting():
        if factory:
            check_renders(factory)
        if not (settings.evaluation.every and factory):
            raise UsageError("it films evaluations, and this run has none.")
        options.check()
    return options


@contextmanager
def blaming_video_setting() -> Iterator[None]:
    """Re-raise a `UsageError` in this block as a `SettingError` for `evaluation.video`."""
    try:
        yield
    except UsageError as error:
        raise SettingError("evaluation.video", str(error)) from None
