"""Opening the evaluator and the video recorder that a run uses while it trains."""

import dataclasses
from contextlib import ExitStack, closing
from pathlib import Path

from canter.config.settings import Settings
from canter.core.errors import SettingError, UsageError
from canter.core.ranks import rank
from canter.envs.factory import EnvFactory
from canter.envs.host.workers import WorkerEnvs
from canter.envs.opening import Envs, open_envs
from canter.evaluation.scores import Evaluator, evaluation_lanes
from canter.evaluation.video import VideoRecorder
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

    def open_without_step_limit() -> Envs:
        whole = dataclasses.replace(factory.with_settings(max_steps=None), spare=[])
        return stack.enter_context(closing(open_envs(whole, lanes, fresh=True)))

    return Evaluator(envs, settings.evaluation.max_steps, open_without_step_limit)


def open_video_recorder(
    settings: Settings, factory: EnvFactory | None, stack: ExitStack
) -> VideoRecorder | None:
    """Return the recorder for `evaluation.video`, or None if the run or this rank records none."""
    if not (evaluation := settings.evaluation).video or rank():
        return None
    if not (evaluation.every and factory):
        raise SettingError("evaluation.video", "it films evaluations, and this run has none.")
    try:
        return VideoRecorder.open(
            factory, evaluation.max_steps, stack, Path(f"clip.{evaluation.video}")
        )
    except UsageError as error:
        raise SettingError("evaluation.video", str(error)) from None
