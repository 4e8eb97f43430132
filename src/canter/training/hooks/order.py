"""Which hooks a job has, and in what order they are called."""

from canter.trackers.tracker import Tracker
from canter.training.build.parts import JobParts
from canter.training.display import Display
from canter.training.hooks.base import Hook
from canter.training.hooks.checkpoints import CheckpointHook
from canter.training.hooks.curriculum import CurriculumHook, StartSender
from canter.training.hooks.diagnosis import DiagnosisHook
from canter.training.hooks.evaluation import EvaluationHook
from canter.training.hooks.first_update import FirstUpdateHook
from canter.training.hooks.info import InfoHook
from canter.training.hooks.reporting import CallbackHook, ProgressHook
from canter.training.hooks.tracking import TrackingHook
from canter.training.hooks.unity_model import UnityModelWatch
from canter.training.hooks.watches import (
    FaultWatch,
    GoalRewardWatch,
    LateMaskWatch,
    RewardWrapperWatch,
    SlowStepWatch,
)
from canter.training.job import JobOptions
from canter.training.reports import Callback


def job_hooks(
    parts: JobParts,
    options: JobOptions,
    display: Display,
    callback: Callback | None,
    first_update: FirstUpdateHook,
    tracker: Tracker | None,
) -> list[Hook]:
    """The hooks of one job. To add a hook to every run, add it to this list."""
    curriculum = parts.curriculum
    hooks = [
        # The curriculum is first, so that its state matches the counters if a later hook raises.
        CurriculumHook(curriculum, StartSender(curriculum, parts.settings)) if curriculum else None,
        options.lessons,
        LateMaskWatch(),
        RewardWrapperWatch(),
        GoalRewardWatch(),
        FaultWatch(),
        SlowStepWatch(),
        UnityModelWatch(),
        InfoHook(),
        DiagnosisHook(),  # Hooks end in reverse, so its warning is among the last lines.
        TrackingHook(tracker),  # It ends after the evaluation has chosen the result.
        EvaluationHook(),
        *options.hooks,
        CallbackHook(callback) if callback else None,
        ProgressHook(display if options.shows_progress else Display(quiet=True)),
        first_update,
        # The checkpoint is last, so that it holds what all the other hooks have done.
        CheckpointHook(),
    ]
    return [hook for hook in hooks if hook]
