"""Refusing a run that cannot fit in memory, before anything is allocated."""

import contextlib
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from canter.config.settings import Settings, each_setting
from canter.core.errors import SettingError, UsageError
from canter.core.system.capacity import available_bytes, gigabytes
from canter.distributed.shards import Shards
from canter.envs.env_info import EnvInfo
from canter.envs.multiagent.base import BehaviourInfo
from canter.envs.opening import Envs
from canter.training.build.footprint import Footprint, MemoryNeed


def check_memory(
    settings: Settings, env_info: EnvInfo, envs: Envs | BehaviourInfo | None, shards: Shards
) -> None:
    """If the run cannot fit, raise a `SettingError` with the size and the setting to lower."""
    footprint = Footprint(settings, env_info, envs)
    if settings.replay:
        check_replay_fits(settings.replay.size, footprint.row, shards)

    def on_devices(footprint: Footprint) -> list[MemoryNeed]:
        needs = footprint.on_device(shards.count)
        return [need._replace(bytes=need.bytes * _sharers(shards)) for need in needs]

    def on_host(footprint: Footprint) -> list[MemoryNeed]:
        return [footprint.on_host()]

    for needs_of, device in ((on_devices, shards.device), (on_host, None)):
        needs, available = needs_of(footprint), available_bytes(device)
        if _total(needs) > available:
            key = _setting_to_lower(settings, lambda x: needs_of(Footprint(x, env_info, envs)))  # noqa: B023
            raise SettingError(
                key or max(needs).key,
                f"the run needs at least {gigabytes(_total(needs))} of memory, and "
                f"{gigabytes(available)} is available. Of that need, {max(needs).what} take "
                f"{gigabytes(max(needs).bytes)}. Lower this setting.",
            )


def check_replay_fits(rows: int, row_bytes: int, shards: Shards) -> None:
    """Raise a `SettingError` if a replay of so many rows exceeds the devices' free memory."""
    needed = rows * row_bytes
    available = shards.count * available_bytes(shards.device) // _sharers(shards)
    if needed > available:
        raise SettingError(
            "replay.size",
            f"{rows:,} rows of {row_bytes:,} bytes need {gigabytes(needed)} of memory, and "
            f"{gigabytes(available)} is available. "
            f"Lower it to at most {int(0.8 * available / row_bytes):,}, or shrink the observation.",
        )


def _sharers(shards: Shards) -> int:
    """How many of this process's devices share one memory: all CPU devices, or one accelerator."""
    return len(shards.own) if shards.device.platform == "cpu" else 1


def _total(needs: Sequence[MemoryNeed]) -> int:
    return sum(need.bytes for need in needs)


def _setting_to_lower(
    settings: Settings, needs_of: Callable[[Settings], list[MemoryNeed]]
) -> str | None:
    """Return the key of the setting that would save the most memory if reset to its default.

    Returns None if no setting would save more than a tenth.
    """
    totals: dict[str | None, float] = {None: 0.9 * _total(needs_of(settings))}
    for key, field, value in each_setting(settings):
        is_size = type(field.default) in (int, float, tuple, dict) or "network.critic." in key
        if is_size and value != field.default:
            with contextlib.suppress(UsageError):  # The default may not suit the other settings.
                totals[key] = _total(needs_of(_with_value(settings, key, field.default)))
    return min(totals, key=totals.__getitem__)


def _with_value(settings: Settings, key: str, value: object) -> Settings:
    """Return a copy of `settings` with the value of one dotted key replaced, and not validated."""

    def replaced(section: object, name: str, *rest: str) -> object:
        if isinstance(section, dict):  # Sections that the user names, such as reward streams.
            return section | {name: replaced(section[name], *rest)}
        assert isinstance(section, BaseModel)
        inner = replaced(getattr(section, name), *rest) if rest else value
        return section.model_copy(update={name: inner})

    changed = replaced(settings, *key.split("."))
    assert isinstance(changed, Settings)
    return changed
