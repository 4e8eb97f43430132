"""Measures free memory, and refuses environments that would not fit. This never imports JAX."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from canter.core.errors import SettingError

if TYPE_CHECKING:
    import jax

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By controller, the file with a control group's memory limit. Version 2 names no controller."""
_FEWEST_TO_MEASURE, _LEAST_GROWTH = 4, 64 * 10**6
"""Memory use per environment is estimated only after this many instances and bytes of growth."""


def available_bytes(device: "jax.Device | None" = None) -> int:
    """Free memory on `device`, in bytes.

    For a CPU or None, this is the least free memory of the machine, container and Slurm job.
    """
    import psutil

    if device is not None and (stats := device.memory_stats()) and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    limits = [limit - _used_bytes() for limit in _cgroup_limits()]
    return min([psutil.virtual_memory().available, *limits])


def _cgroup_limits() -> Iterator[int]:
    """The memory limits, in bytes, of this process's control group and of each group above it."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _LIMIT_FILES:
            own = PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                file = _CGROUPS / controller / group / _LIMIT_FILES[controller]
                with suppress(OSError, ValueError):  # The group is hidden, or its limit is "max".
                    yield int(file.read_text())


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB"


def instances_that_fit(count: int) -> Iterator[int]:
    """Yield `range(count)` to a loop that builds one environment in each pass.

    Raises a `SettingError` as soon as the first environments show that the rest cannot fit in
    memory.
    """
    start = 0
    for number in range(count):
        # The first instance's memory includes imports and caches, so it is not measured.
        if number == 1 and count > _FEWEST_TO_MEASURE + 1:
            start = _used_bytes()
        elif (measured := number - 1) >= _FEWEST_TO_MEASURE and measured.bit_count() == 1:
            _check_rest_fits(_used_bytes() - start, measured, count - number)
        yield number


def _check_rest_fits(growth: int, measured: int, left: int) -> None:
    each = growth / measured
    if growth >= _LEAST_GROWTH and each * left > (available := available_bytes()):
        raise SettingError(
            "env.count",
            f"each environment takes {each / 1e6:,.2f} MB, so {left:,} more need "
            f"{gigabytes(each * left)} of memory, and {gigabytes(available)} is available. "
            "Lower it.",
        )


def _used_bytes() -> int:
    import psutil

    return psutil.Process().memory_info().rss
