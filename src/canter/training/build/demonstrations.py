"""The demonstrations that a run's settings name: checking the request, and loading them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from canter.config.settings import Settings
from canter.core.errors import SettingError, UsageError
from canter.core.recording import Recording
from canter.demos.finding import read_recording
from canter.demos.fitting import checksum, rows_for
from canter.envs.env_info import EnvInfo
from canter.experience.demonstrations import Demonstrations, DemoSettings
from canter.learners.settings import OfflineLearnerSettings

log = logging.getLogger(__name__)


class DemoData(NamedTuple):
    """A job's demonstrations, keyed by the settings section that uses them, such as `cloning`."""

    tapes: dict[str, Demonstrations]
    checksums: dict[str, int]
    """Checkpoints store these, so that a resumed run notices changed demonstrations."""


def read_recordings(settings: Settings, interleaved: bool | None = None) -> dict[str, Recording]:
    """Read the demonstrations of each settings section that needs some, by its dotted key.

    Sections that name the same demonstrations share one copy. `interleaved` is the order of the
    uncompressed images in the run's Unity game, which is presumed for its recordings too.
    """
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
            read[origin] = read.get(origin) or read_recording(origin, presumed=interleaved)
    return {key: read[origin] for key, origin in origins.items()}


def fit_recordings(
    recordings: Mapping[str, Recording], settings: Settings, env_info: EnvInfo
) -> DemoData:
    """Convert recordings to tapes in the environment's spaces, refusing any that do not fit."""
    data, fitted = DemoData({}, {}), {}
    pads_with_zeros = settings.network.frame_padding == "zeros"
    for key, recording in recordings.items():
        if id(recording) not in fitted:
            with _blaming(key):
                rows = rows_for(env_info.behaviour, recording, env_info.info)
            fitted[id(recording)] = (
                Demonstrations.of(rows, env_info.behaviour.frame_stack, pads_with_zeros),
                checksum(rows),
            )
        data.tapes[key], data.checksums[key] = fitted[id(recording)]
    if isinstance(settings.learner, OfflineLearnerSettings):
        data.tapes["cloning"] = data.tapes["cloning"].holding_out(settings.learner.held_out)
    if settings.replay and "replay" in recordings:
        needed = len(recordings["replay"].first) + 2 * settings.env.count
        if needed > settings.replay.size:
            problem = f"the demonstrations do not fit. Raise it to at least {needed:,}."
            raise SettingError("replay.size", problem)
    return data


def report_changes(before: Mapping[str, int], now: Mapping[str, int], settings: Settings) -> None:
    """Warn of each section whose demonstrations' checksum differs from the checkpoint's."""
    for key in (key for key in now if before.get(key) != now[key]):
        effect = "The replay was seeded at the start, and stays as it is"
        if key != "replay":
            effect = "The run goes on with the new ones, so it differs from an unbroken one"
        name = settings.demo_readers[key].demos
        log.warning(f"{key}.demos: {name} has changed since the checkpoint. {effect}.")


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    """Re-raise a `UsageError` in this block as a `SettingError` for the setting `{key}.demos`."""
    try:
        yield
    except UsageError as error:
        raise SettingError(f"{key}.demos", str(error)) from None
