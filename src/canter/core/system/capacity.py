"""Measures free memory, and refuses environments that would not fit. This never imports JAX."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from canter.core.errors import SettingError

if TYPE_CHECKING:
    import jax

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_FEWEST_TO_MEASURE, _LEAST_GROWTH = 4, 64 * 10**6
"""Memory use per environment is estimated only after this many instances and bytes of growth."""


def available_bytes(device: "jax.Device | None" = None) -> int:
    """Free memory on `device`, in bytes.

    For a CPU or None, this is the free memory of the machine, or of its container if that is less.
    """
    import psutil

    if device is not None and (stats := device.memory_stats()) and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    limits = [psutil.virtual_memory().available]
    for file in map(Path, _CGROUP_LIMITS):
        if file.is_file() and (text := file.read_text().strip()).isdecimal():
            limits.append(int(text) - _used_bytes())
    return min(limits)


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
