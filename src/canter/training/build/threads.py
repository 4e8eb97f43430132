"""Keeping a run's number of CPU threads, so that it resumes exactly on other cores."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager

from canter.config.layers import SettingLayers
from canter.config.settings import MOST_THREADS
from canter.core.errors import for_caller, setting_hint
from canter.core.settings import parse_count
from canter.core.system.threads import default_thread_count, thread_count, using_threads
from canter.training.build.parts import JobParts

log = logging.getLogger(__name__)


def run_threads(
    layers: SettingLayers, manifest: Mapping[str, object]
) -> AbstractContextManager[None]:
    """Return a context that sets the number of CPU threads. Enter it before anything uses JAX.

    The count is the `threads` setting, or else the count in `manifest`, which is the body of the
    newest checkpoint. For a new run, `manifest` is empty.
    """
    return using_threads(_as_count(layers.get("threads")) or _as_count(manifest.get("threads")))


def report_threads(stored: int | None, parts: JobParts) -> None:
    """On resume, log if the thread count differs from the checkpoint's or the machine's default.

    `stored` is the checkpoint's count. Nothing is logged if it is None, or if the run neither
    learns nor acts on the CPU.
    """
    if stored is None or not (parts.shards.device.platform == "cpu" or parts.actor):
        return
    now, usual = thread_count(), default_thread_count()
    if now != stored and now == parts.settings.threads:
        log.info(f"The CPU threads change from {stored} to {now}, and with them the rounding.")
    elif now != stored:
        fix = for_caller(
            command="resume this run by itself",
            python="resume in a new process, before anything else uses JAX",
        )
        log.warning(
            f"The run's CPU thread count is {stored}, but JAX has already started with {now}. "
            f"Training goes on with other rounding than an unbroken run. To be exact, {fix}."
        )
    elif now != usual and parts.settings.threads is None:
        log.info(
            f"Keeping the run's CPU thread count of {now}, so that it resumes exactly. "
            f"{setting_hint('threads', usual)} suits this machine, and rounds differently."
        )


def _as_count(value: object) -> int | None:
    """Return `value` as a thread count, or None if it is not one. Validation reports that later."""
    try:
        count = parse_count(value)
    except ValueError:
        return None
    return count if 1 <= count <= MOST_THREADS else None
