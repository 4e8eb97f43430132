"""The demonstrations that a run's settings name: checking the request, and loading them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from canter.core.errors import SettingError, UsageError, for_caller
from canter.core.recording import Recording
from canter.demos.finding import read_recording
from canter.demos.fitting import checksum, rows_for
from canter.envs.host import Task
from canter.experience.demonstrations import Demonstrations, DemoSettings
from canter.learners.bc import BCSettings
from canter.learners.cloning import CloningSettings
from canter.learners.kinds import LEARNERS, is_offline, keeps_replay
from canter.training.settings import Settings

log = logging.getLogger(__name__)


class Shown(NamedTuple):
    """Both by the dotted key of the section that reads them."""

    tapes: dict[str, Demonstrations]
    checksums: dict[str, int]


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
        problem = "bc learns from demonstrations alone, as `learner` says. Remove this, or use ppo."
        raise SettingError(unused[0], problem)


def read_recordings(settings: Settings) -> dict[str, Recording]:
    """Sections that name the same demonstrations share one copy."""
    origins = {
        key: DemoSettings(**section.model_dump(include=set(DemoSettings.model_fields)))
        for key, section in settings.demo_readers.items()
    }
    read: dict[DemoSettings, Recording] = {}
    for key, origin in origins.items():
        if not origin.demos:
            problem = "name some: a Minari dataset's folder or id, or Unity's .demo files."
            raise SettingError(f"{key}.demos", problem)
        with _blaming(key):
            read[origin] = read.get(origin) or read_recording(origin)
    return {key: read[origin] for key, origin in origins.items()}


def fit_recordings(recordings: Mapping[str, Recording], settings: Settings, task: Task) -> Shown:
    shown, fitted = Shown({}, {}), {}
    for key, recording in recordings.items():
        if id(recording) not in fitted:
            with _blaming(key):
                rows = rows_for(task.behaviour, recording, task.info)
            fitted[id(recording)] = (
                Demonstrations.of(rows, task.behaviour.frame_stack),
                checksum(rows),
            )
        shown.tapes[key], shown.checksums[key] = fitted[id(recording)]
    if isinstance(settings.learner, BCSettings):
        shown.tapes["cloning"] = shown.tapes["cloning"].holding_out(settings.learner.held_out)
    if settings.replay and "replay" in recordings:
        needed = len(recordings["replay"].first) + 2 * settings.env.count
        if needed > settings.replay.size:
            problem = f"the demonstrations do not fit. Raise it to at least {needed:,}."
            raise SettingError("replay.size", problem)
    return shown


def report_changes(before: Mapping[str, int], now: Mapping[str, int], settings: Settings) -> None:
    for key in (key for key in now if before.get(key) != now[key]):
        effect = "The replay was seeded at the start, and stays as it is"
        if key != "replay":
            effect = "The run goes on with the new ones, so it differs from an unbroken one"
        name = settings.demo_readers[key].demos
        log.warning(f"{key}.demos: {name} has changed since the checkpoint. {effect}.")


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise SettingError(f"{key}.demos", str(error)) from None
