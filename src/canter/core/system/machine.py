"""The CPU cores that this process may use, and how its threads are scheduled on them."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_has_one_core = False


def use_one_core() -> None:
    """Have `core_count` return 1 from now on, in a process that is one of many side by side."""
    global _has_one_core
    _has_one_core = True


def core_count() -> int:
    if _has_one_core:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def patient_threads() -> Iterator[None]:
    """On Linux, give threads started inside this block the `SCHED_BATCH` scheduling policy.

    Such a thread does not preempt a running thread when it wakes.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
