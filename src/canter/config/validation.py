"""Checking layers of settings against the schema, and settings against each other."""

from pydantic import ValidationError

from canter.config.errors import explain
from canter.config.layers import SettingLayers, clears_critic
from canter.config.settings import VERSION, Settings, default_settings, with_streams
from canter.config.spelling import with_canonical_kinds
from canter.core.errors import SettingError, UsageError, for_caller
from canter.core.settings import Values, merge
from canter.experience.demonstrations import DemoSettings
from canter.learners.cloning import CloningSettings
from canter.learners.kinds import LEARNERS, is_offline, keeps_replay

DEFAULT_LEARNER, GOAL_LEARNER = "ppo", "sac"


def validate(layers: SettingLayers, defaults: Values) -> Settings:
    """Merge the learner's defaults, `defaults` and `layers`, and return validated `Settings`.

    A later one of the three overrides an earlier one. Raises a `UsageError` that lists the wrong
    settings, each with where it was written. Other packages call `resolve`, which calls this.
    """
    with layers.locating():
        usual = GOAL_LEARNER if asks_for_hindsight(layers) else DEFAULT_LEARNER
        values = merge({"learner": {"kind": usual}}, defaults, with_canonical_kinds(layers.values))
        if clears_critic(layers.values):
            values["network"]["critic"] = None
        _check_version(layers.get("version"))
        kind = _learner_kind(values["learner"])
        _check_sections(layers, values, kind)
        implied = LEARNERS[kind].Settings.implied_defaults(layers.get("learner") or {})
        values = merge(default_settings(kind).model_dump(), merge(implied, values))
        values["rewards"] = with_streams(values["rewards"], kind)
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problems = explain(error, kind, layers.get("curriculum.kind"), values["rewards"])
        raise UsageError("\n".join(map(layers.located, problems))) from None
    with layers.locating():
        _check_demonstrations(settings)
        _check_shifts(settings)
        _check_anchor(settings)
        _check_rate_is_used(layers, settings)
        settings.evaluation.applied_to(settings.env)  # For its errors.
        _check_atari(layers, settings)
    # A user's own file gets today's defaults, whichever earlier version it names.
    return settings.model_copy(update={"version": VERSION})


def asks_for_hindsight(layers: SettingLayers) -> bool:
    """Whether the user wrote a `hindsight` section that does not turn hindsight off."""
    return layers.get("hindsight") is not None and layers.get("hindsight.strategy") != "none"


def _check_version(version: object) -> None:
    if isinstance(version, int) and version > VERSION:
        raise SettingError("version", f"this Canter reads up to {VERSION}. Upgrade Canter.")


def _learner_kind(section: object) -> str:
    if not isinstance(section, dict):
        raise SettingError("learner", f"should be a section, as in `learner: {{kind: {section}}}`.")
    kind = str(section["kind"] or "")
    LEARNERS.find(kind, "learner.kind")
    return kind


def _check_sections(layers: SettingLayers, values: Values, kind: str) -> None:
    """Refuse a section that the learner cannot use, and the removal of one that it needs."""
    if (values.get("replay") or asks_for_hindsight(layers)) and not keeps_replay(kind):
        raise SettingError(
            "replay" if values.get("replay") else "hindsight",
            f"{kind} keeps no replay. Remove this, or use one that does, such as sac.",
        )
    if isinstance(streams := layers.get("rewards"), dict) and streams.get("extrinsic", 0) is None:
        raise SettingError("rewards.extrinsic", "to leave it out, give it `weight: 0`.")


def _check_shifts(settings: Settings) -> None:
    if settings.replay and settings.replay.shift and settings.network.subtract_background:
        problem = "a shifted image would not match the background that is subtracted from it."
        raise SettingError(
            "replay.shift", f"{problem} Turn off this or network.subtract_background."
        )


def _check_anchor(settings: Settings) -> None:
    if not (settings.replay and settings.replay.anchor):
        return
    if not LEARNERS[kind := settings.learner.kind].follows_anchor:
        raise SettingError("replay.anchor", f"{kind} has no such loss. Use sac, td3 or dqn.")
    if not settings.warm_start:
        fix = for_caller(command="--from", python="warm_start=")
        raise SettingError("replay.anchor", f"there is no policy to stay near. Give one as {fix}.")


def _check_rate_is_used(layers: SettingLayers, settings: Settings) -> None:
    """Refuse a rate that a schedule of points would replace. A stored run lists both."""
    rate, schedule = "learner.learning_rate", "learner.schedule"
    is_overridden = layers.is_from_caller(schedule) and not layers.is_from_caller(rate)
    is_meant = layers.get(rate) is not None and layers.get("version") is None and not is_overridden
    if is_meant and not isinstance(settings.learner.schedule, str):
        raise SettingError(rate, f"the points of {schedule} give the rates. Remove one of the two.")


def _check_atari(layers: SettingLayers, settings: Settings) -> None:
    """Refuse a preprocessing that would not be applied."""
    # There, the section may only record what gave an earlier agent's or a dataset's screens.
    may_be_inherited = settings.warm_start or is_offline(settings.learner.kind)
    if layers.get("env.atari") and settings.env.backend != "ale" and not may_be_inherited:
        raise SettingError(
            "env.atari",
            "only the ale backend applies this. Remove it, or give an Atari game's id, with no "
            "env.wrappers and no other env.backend.",
        )


def _check_demonstrations(settings: Settings) -> None:
    """Raise a `SettingError` if the learner cannot use demonstrations as the settings ask."""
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
