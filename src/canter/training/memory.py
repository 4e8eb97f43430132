"""Sizing the replay, and refusing one that cannot fit before any time is spent."""

from pathlib import Path
from typing import Any

import psutil

from canter.core.errors import SettingError
from canter.training.shards import Shards

DEFAULT_BUDGET = 2 * 10**9
"""A replay whose size is left to Canter takes no more bytes than this, on any machine."""

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_replay_fits(rows: int, row_bytes: int, shards: Shards) -> None:
    needed, available = rows * row_bytes, shards.count * available_bytes(shards.device)
    if needed > available:
        raise SettingError(
            "replay.size",
            f"{rows:,} rows of {row_bytes:,} bytes need {needed / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is available. "
            f"Lower it to at most {int(0.8 * available / row_bytes):,}, or shrink the observation.",
        )


def available_bytes(device: Any) -> int:
    """Free memory where the replay will live: on the accelerator, or in this container."""
    if (stats := device.memory_stats()) and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    limits = [psutil.virtual_memory().available]
    for file in map(Path, _CGROUP_LIMITS):
        if file.is_file() and (text := file.read_text().strip()).isdecimal():
            limits.append(int(text) - psutil.Process().memory_info().rss)
    return min(limits)
