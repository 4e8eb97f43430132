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
_WAIT_FOR_RANK_0_MS = 120_000


@dataclass
class _ThreadPoolState:
    """What Canter knows of XLA's thread pool, of which a process has one."""

    threads: int | None = None
    """The size of the pool, or None before the first call to `using_threads`."""
    runs: int = 0
    """How many `using_threads` blocks are active. The pool must not be resized while any is."""


_pool = _ThreadPoolState()


def default_thread_count() -> int:
    """The count that XLA picks by itself: `PJRT_NPROC`, else `NPROC`, else one for each core."""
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

    If JAX has started with another count, its CPU backend is restarted. Existing arrays stay valid.
    Where a restart is unsafe the count does not change, so read `thread_count` for the real one.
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
    """Whether JAX's backends can safely be restarted.

    They cannot during a run, after ranks have connected, once a GPU's memory is reserved, or while
    the user holds a default device that would become invalid.
    """
    has_chosen_device = isinstance(jax.config.values["jax_default_device"], jax.Device)
    is_busy = _pool.runs > 0 or jax.distributed.is_initialized() or has_chosen_device
    return not is_busy and set(jax.extend.backend.backends()) == {"cpu"}


def _of_first_rank(count: int) -> int:
    """Return the thread count that rank 0 passes to this function, on every rank.

    With different counts, the ranks' copies of the weights would drift apart.
    """
    if not jax.distributed.is_initialized():
        return count
    # Before the backends start, the coordinator's private store is the only link between ranks.
    from jax._src.distributed import global_state

    assert global_state.client
    if global_state.process_id == 0:
        global_state.client.key_value_set("canter/threads", str(count))
    return int(global_state.client.blocking_key_value_get("canter/threads", _WAIT_FOR_RANK_0_MS))
