"""Checks of settings that depend on one another."""

from canter.config.settings import Settings
from canter.core.errors import SettingError, for_caller
from canter.experience.demonstrations import DemoSettings
from canter.learners.cloning import CloningSettings
from canter.learners.kinds import LEARNERS, is_offline, keeps_replay


def check_demonstration_settings(settings: Settings) -> None:
    """Raise a `SettingError` for a use of demonstrations that the learner cannot make."""
    kind, cloning = settings.learner.kind, settings.cloning
    if is_offline(kind):
        _check_offline(settings)
    elif cloning and (reason := LEARNERS[kind].refuses_cloning):
        warm_start = for_caller(command="--from a run of bc", python="a run of bc as warm_start=")
        instead = "replay.demos" if keeps_replay(kind) else warm_start
        problem = f"{kind} cannot clone: {reason}. Use {instead}, rewards.gail, or ppo or sac."
        raise SettingError("cloning", problem)
    elif cloning and cloning.q_filter and not keeps_replay(kind):
        raise SettingError("cloning.q_filter", f"{kind} has no Q-function. Use sac or td3.")


def _check_offline(settings: Settings) -> None:
    beside = CloningSettings.model_fields.keys() - DemoSettings.model_fields.keys()
    unused = [f"rewards.{name}" for name in settings.rewards if name != "extrinsic"]
    unused += ["curriculum"] * bool(settings.curriculum)
    unused += [
        f"cloning.{name}"
        for name in sorted(beside)
        if getattr(settings.cloning, name) != CloningSettings.model_fields[name].default
    ]
    if unused:
        problem = f"{settings.learner.kind} learns from demonstrations alone, as `learner` says."
        raise SettingError(unused[0], f"{problem} Remove this, or use ppo.")
