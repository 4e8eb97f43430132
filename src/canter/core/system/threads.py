"""The number of threads that XLA computes with on a CPU.

XLA splits long sums between its threads, so the count decides how the sums are rounded. XLA reads
the count once, when JAX starts its backends.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import jax.extend

from canter.core.system.machine import core_count
from canter.core.system.runtime import configure_jax, has_jax_started

_VARIABLE = "PJRT_NPROC"
_MEETING_MILLISECONDS = 120_000


@dataclass
class _Pool:
    threads: int | None = None
    """None until Canter has first asked."""
    runs: int = 0
    """How many runs are computing with the pool, which must not change under them."""


_pool = _Pool()


def default_thread_count() -> int:
    """The count that XLA picks by itself: from the environment, or one for each core."""
    for variable in (_VARIABLE, "NPROC"):
        if (text := os.environ.get(variable, "").strip()).isdecimal():
            return max(int(text), 1)
    return core_count()


def thread_count() -> int:
    """The count that XLA computes with in this process."""
    return _pool.threads or default_thread_count()


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Compute with `count` threads, or with XLA's default for None. All ranks take rank 0's count.

    If JAX has started with another count, its CPU backend is started again. Existing arrays stay
    valid. Where a restart is unsafe the count stays as it is, and `thread_count` tells so.
    """
    configure_jax()
    wanted = count or default_thread_count()
    if not has_jax_started():
        _start(_of_first_rank(wanted))
    elif wanted != thread_count() and _can_restart():
        jax.extend.backend.clear_backends()
        _start(wanted)
    _pool.threads = thread_count()
    _pool.runs += 1
    try:
        yield
    finally:
        _pool.runs -= 1


def _start(count: int) -> None:
    # The variable is put back, so that child processes and later runs get their own default.
    before, os.environ[_VARIABLE] = os.environ.get(_VARIABLE), str(count)
    try:
        jax.devices()
    finally:
        if before is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = before
    _pool.threads = count


def _can_restart() -> bool:
    """Ranks meet only once, a GPU's memory is taken once, and a chosen device would go stale."""
    has_chosen_device = isinstance(jax.config.values["jax_default_device"], jax.Device)
    is_busy = _pool.runs > 0 or jax.distributed.is_initialized() or has_chosen_device
    return not is_busy and set(jax.extend.backend.backends()) == {"cpu"}


def _of_first_rank(count: int) -> int:
    """Ranks that rounded differently would drift apart, and each holds a copy of the weights."""
    if not jax.distributed.is_initialized():
        return count
    # Before the backends start, the coordinator's private store is the only link between ranks.
    from jax._src.distributed import global_state

    assert global_state.client
    if global_state.process_id == 0:
        global_state.client.key_value_set("canter/threads", str(count))
    return int(global_state.client.blocking_key_value_get("canter/threads", _MEETING_MILLISECONDS))
