"""The demonstrations that a run's settings name: checking the request, and loading them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from canter.config.settings import Settings
from canter.core.errors import SettingError, UsageError, setting_hint
from canter.demos.finding import AnyRecording, read_recording
from canter.demos.fitting import checksum, rows_and_split
from canter.demos.tables.sources import is_table
from canter.envs.env_info import EnvInfo
from canter.experience.demonstrations import Demonstrations, DemoSettings
from canter.experience.held_out import Split, last_episodes, random_episodes
from canter.learners.settings import OfflineLearnerSettings

log = logging.getLogger(__name__)


class DemoData(NamedTuple):
    """A job's demonstrations, keyed by the settings section that uses them, such as `cloning`."""

    tapes: dict[str, Demonstrations]
    checksums: dict[str, int]
    """Checkpoints store these, so that a resumed run notices changed demonstrations."""


def read_recordings(settings: Settings, interleaved: bool | None = None) -> dict[str, AnyRecording]:
    """Read the demonstrations of each settings section that needs some, by its dotted key.

    Sections that name the same demonstrations share one copy. `interleaved` is the order of the
    uncompressed images in the run's Unity game, which is presumed for its recordings too.
    """
    origins = {
        key: DemoSettings(**section.model_dump(include=set(DemoSettings.model_fields)))
        for key, section in settings.demo_readers.items()
    }
    read: dict[DemoSettings, AnyRecording] = {}
    for key, origin in origins.items():
        if not origin.demos:
            problem = "name some: a table, a Minari dataset's folder or id, or Unity's .demo files."
            raise SettingError(f"{key}.demos", problem)
        is_inherited = key == "replay" and settings.warm_start
        with _blaming(key, _inherited_advice() if is_inherited else ""):
            if origin not in read:
                read[origin] = read_recording(origin, presumed=interleaved, data=settings.data)
    _check_data(settings, [key for key, x in origins.items() if is_table(Path(str(x.demos)))])
    return {key: read[origin] for key, origin in origins.items()}


def _inherited_advice() -> str:
    moved, without = (setting_hint("replay.demos", value) for value in ("PATH", None))
    return f" An offline run's data is kept by default. Name it with {moved}, or give {without}."


def _check_data(settings: Settings, tables: list[str]) -> None:
    """Check the `data` section against the settings sections whose demonstrations are `tables`."""
    if settings.data and not (tables or settings.warm_start):  # A warm start may bring the section.
        log.warning("The data section is not used, since no `demos` setting names a table.")
    if settings.data and settings.data.reward is None and "replay" in tables:
        raise SettingError(
            "data.reward",
            "a replay learns from the table's rewards, so name their column. To imitate a table "
            "that has none, give it as cloning.demos or rewards.gail.demos.",
        )


def fit_recordings(
    recordings: Mapping[str, AnyRecording], settings: Settings, env_info: EnvInfo
) -> DemoData:
    """Convert recordings to tapes in the environment's spaces, refusing any that do not fit."""
    data, fitted = DemoData({}, {}), {}
    pads_with_zeros = settings.network.frame_padding == "zeros"
    for key, recording in recordings.items():
        if id(recording) not in fitted:
            split = held_out_split(recording, settings)
            with _blaming(key):
                rows, split = rows_and_split(env_info.behaviour, recording, env_info.info, split)
            fitted[id(recording)] = (
                Demonstrations.of(rows, env_info.behaviour.frame_stack, pads_with_zeros, split),
                checksum(rows),
            )
        data.tapes[key], data.checksums[key] = fitted[id(recording)]
    if settings.replay and "replay" in recordings and not settings.replay.demo_share:
        needed = len(recordings["replay"].first) + 2 * settings.env.count
        if needed > settings.replay.size:
            problem = f"the demonstrations do not fit. Raise it to at least {needed:,}."
            raise SettingError("replay.size", problem)
    return data


def held_out_split(recording: AnyRecording, settings: Settings) -> Split | None:
    """The rows that an offline learner holds out. Any other learner gets None."""
    learner = settings.learner
    if not (isinstance(learner, OfflineLearnerSettings) and learner.held_out):
        return None
    choose = random_episodes if learner.held_out_part == "random" else last_episodes
    return choose(recording.first, learner.held_out)


def report_changes(before: Mapping[str, int], now: Mapping[str, int], settings: Settings) -> None:
    """Warn of each section whose demonstrations' checksum differs from the checkpoint's."""
    for key in (key for key in now if before.get(key) != now[key]):
        effect = "The replay was seeded at the start, and stays as it is"
        if key != "replay" or (settings.replay and settings.replay.demo_share):
            effect = "The run goes on with the new ones, so it differs from an unbroken one"
        name = settings.demo_readers[key].demos
        log.warning(f"{key}.demos: {name} has changed since the checkpoint. {effect}.")


@contextmanager
def _blaming(key: str, advice: str = "") -> Iterator[None]:
    """Re-raise a `UsageError` in this block as a `SettingError` for the setting `{key}.demos`."""
    try:
        yield
    except SettingError:  # It names a setting already, such as `data.action`.
        raise
    except UsageError as error:
        raise SettingError(f"{key}.demos", f"{error}{advice}") from None
