"""Waiting for a message without going to sleep at once."""

import os
import select
import time
from collections.abc import Callable

_SECONDS_AWAKE = 0.002


def poll_briefly(is_ready: Callable[[], object]) -> None:
    """Return once `is_ready()` is true, or after two milliseconds. On Windows, return at once.

    Call it before a wait that blocks, because waking an idle core can take longer than a tick.
    Other threads and processes have the core whenever they want it.
    """
    if hasattr(os, "sched_yield"):
        deadline = time.perf_counter() + _SECONDS_AWAKE
        while not is_ready() and time.perf_counter() < deadline:
            select.select([], [], [], 0)  # Releases the GIL, which `sched_yield` may keep.
            os.sched_yield()
