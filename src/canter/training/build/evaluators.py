"""Opening the evaluator and the video recorder that a run uses while it trains."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from canter.config.settings import Settings
from canter.core.errors import SettingError, UsageError
from canter.core.ranks import rank
from canter.envs.factory import EnvFactory
from canter.envs.host.workers import WorkerEnvs
from canter.envs.opening import Envs, open_envs
from canter.evaluation.play import EpisodeRunner
from canter.evaluation.runners import episode_runner
from canter.evaluation.scores import Evaluator, evaluation_lanes
from canter.evaluation.video import RenderOptions, VideoRecorder, check_renders
from canter.learners.kinds import is_offline

_MOST_PROCESSES = 4
"""The most workers that evaluation starts when each instance needs a process of its own."""


def open_evaluator(
    settings: Settings, factory: EnvFactory, envs: Envs, stack: ExitStack
) -> Evaluator | None:
    """Return the run's evaluator, or None if the run or this rank does not evaluate.

    `envs` are the environments that the run has opened. An offline run does not train in them, so
    its evaluator plays there. Any other run's evaluator gets new instances, placed as `envs` are.
    """
    if not settings.evaluation.every or rank():
        return None
    lanes = envs.lanes
    if not is_offline(settings.learner.kind):
        most = min(lanes, _MOST_PROCESSES) if factory.placement == "own process" else lanes
        lanes = evaluation_lanes(settings.evaluation.episodes, most)
        factory = factory.with_settings(workers=envs.workers if isinstance(envs, WorkerEnvs) else 0)
        envs = stack.enter_context(closing(open_envs(factory, lanes, fresh=True)))

    def open_without_step_limit() -> EpisodeRunner:
        whole = dataclasses.replace(factory.with_settings(max_steps=None), spare=[])
        return episode_runner(stack.enter_context(closing(open_envs(whole, lanes, fresh=True))))

    return Evaluator(episode_runner(envs), settings.evaluation.max_steps, open_without_step_limit)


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
