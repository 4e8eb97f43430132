"""Refusing changes of settings with which a stored run cannot go on."""

import json
from collections.abc import Mapping

from canter.agent.file import read_agent
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError, UsageError, for_caller, setting_hint
from canter.learners.kinds import is_offline
from canter.runs.folder import RunFolder
from canter.training.run_writer import Manifest, fixed_settings


def check_same_learner(layers: SettingLayers, stored: SettingLayers) -> None:
    """Raise a `SettingError` if `learner.kind` differs from the stored run's.

    Call this before validation, which would instead report the old learner's settings as mistakes.
    """
    key = "learner.kind"
    _refuse_changed({key: stored.get(key)}, {key: layers.get(key)})


def _refuse_changed(stored: Mapping[str, object], now: Mapping[str, object]) -> None:
    for key, before in stored.items():
        if now.get(key, before) != before:
            raise SettingError(
                key,
                f"this cannot change on resume, because the stored run was made with "
                f"{json.dumps(before)}. To change it, start a new run, perhaps with "
                f"{for_caller(command='--from', python='warm_start=')}.",
            )


def check_changes(layers: SettingLayers, manifest: Manifest, stored: SettingLayers) -> None:
    """Raise a `SettingError` for a setting that no longer fits the checkpoint's `manifest`.

    `layers` are the `stored` settings, with the changes on top.
    """
    settings = resolve(layers)
    if manifest.fixed["rewards"] != list(settings.streams):
        raise SettingError(
            "rewards",
            f"the stored run has a value head for each of {', '.join(manifest.fixed['rewards'])}, "
            "so no stream can come or go. Beside others, extrinsic goes at weight 0: give it a "
            "tiny one instead.",
        )
    # A checkpoint from before these settings existed lacks their keys, and had no such parts.
    unused = {"network.critic": None, "replay.anchor": 0.0}
    _refuse_changed(unused | manifest.fixed, fixed_settings(settings))
    if settings.total_steps < manifest.counters.step and settings.steps != stored.get("steps"):
        raise SettingError(
            "steps",
            f"this is the run's total, and it has taken {manifest.counters.step:,} already.",
        )


def check_fits_stored_agent(folder: RunFolder, behaviour: Behaviour) -> None:
    """Refuse an environment whose spaces are not those that the run's agent was trained for."""
    if conflict := read_agent(folder.agent)[0].conflict_with(behaviour):
        raise SettingError("env.id", conflict)


def check_env_is_named(folder: RunFolder, layers: SettingLayers, given: object) -> None:
    """Refuse to resume a run that began from a Python object, unless the object is `given`."""
    is_named = given is not None or layers.get("env.id") is not None
    if not (is_named or is_offline(resolve(layers).learner.kind)):
        raise UsageError(
            f"{folder.path} began from a Python object. Pass it again, as in "
            "canter.resume(run, env=make), or name a factory with "
            f"{setting_hint('env.id', 'file.py:make')}."
        )
