"""Joining the processes of a distributed run, through `jax.distributed`."""

import functools
import os
import sys
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.extend
import psutil

from canter.core.errors import CanterError, RunError, UsageError, exit_code
from canter.core.system.machine import patient_threads
from canter.core.system.runtime import configure_jax
from canter.distributed.coordinator import (
    LOOPBACK,
    Address,
    agree_on_address,
    loopback_advice,
    reachable_address,
    split_address,
)
from canter.distributed.launchers import LauncherJob

_HEARTBEAT_SECONDS = 30
"""A rank that sends no heartbeat for this long counts as dead, and the other ranks exit."""
_PARTING_SECONDS = 1
"""How long a failed rank waits to exit. JAX ends all ranks as soon as the coordinator is gone."""
_GIVE_FLAGS = "Give --coordinator, --rank and --size."


@dataclass(frozen=True)
class Cluster:
    """The `--distributed` flags of one process. A flag left None is read from Open MPI or Slurm."""

    coordinator: str | None = None
    rank: int | None = None
    size: int | None = None
    timeout: int = 120
    """The seconds within which all ranks must have connected."""

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Connect to the other ranks for the duration of the `with` block.

        After a failure the process exits here, since JAX would wait for the other ranks at exit.
        """
        self._check_flags()
        try:
            self._meet()
            yield
            jax.distributed.shutdown()
        except BaseException as error:
            _leave(error)

    def _check_flags(self) -> None:
        if None in (self.coordinator, self.rank, self.size) and not LauncherJob.find():
            raise UsageError(
                "--distributed: start it with mpirun or srun, also inside sbatch or salloc. Or "
                "give --coordinator HOST:PORT, --rank K and --size N to each process."
            )
        if self.rank is not None and self.size is not None and self.rank >= self.size:
            raise UsageError(f"--rank {self.rank}: ranks count from 0, and there are {self.size}.")
        if self.coordinator is not None:
            split_address(self.coordinator)
            if self.rank == 0:
                Address.parse(self.coordinator).check_free()

    def _address(self, deadline: float) -> Address:
        """Where rank 0 listens and all ranks connect: loopback if all are on this machine."""
        named = self.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
        # Ranks may also be spread over several jobs, and then no job knows where all of them are.
        if (job := LauncherJob.find()) and self.size in (None, job.size):
            if job.is_on_one_machine:
                return Address(LOOPBACK, split_address(named)[1] if named else job.port)
            if (address := reachable_address(named or _launchers_address())).is_loopback:
                problem = f"the job spans several machines. {loopback_advice(address)}"
                raise UsageError(f"--distributed: {problem}")
            return address
        if named is None or self.rank is None or self.size is None:
            raise UsageError(f"--distributed: the job's size is not {self.size}. {_GIVE_FLAGS}")
        given = reachable_address(named)
        if given.is_loopback:
            return given
        return agree_on_address(given, self.rank, self.size, deadline)

    def _place(self) -> tuple[int | None, int | None, int | None]:
        """The number of ranks, this process's rank and its GPU. Flags override the launcher."""
        if not (job := LauncherJob.find()):
            return self.size, self.rank, None
        return self.size or job.size, job.rank if self.rank is None else self.rank, job.gpu

    def _meet(self) -> None:
        configure_jax()
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM over.
        deadline, where = time.monotonic() + self.timeout, self.coordinator
        address: Address | None = None
        size, rank, gpu = self._place()
        try:
            address = self._address(deadline)
            where = str(address)
            # At its own time limit JAX aborts the process, so enforce a shorter limit here.
            meeting = ThreadPoolExecutor(1).submit(
                jax.distributed.initialize,
                where,
                size,
                rank,
                local_device_ids=None if gpu is None else [gpu],
                coordinator_bind_address=where,
                initialization_timeout=2 * self.timeout + 10,
                heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            )
            meeting.result(deadline - time.monotonic())
        except TimeoutError:
            advice = f" {loopback_advice(address)}" if address and address.is_loopback else ""
            raise RunError(
                f"the coordinator at {where} did not bring all ranks together in {self.timeout} s. "
                "Check that each has been started, and can reach rank 0 there. "
                f"--timeout waits longer.{advice}"
            ) from None
        except UsageError:
            raise
        except ValueError as error:
            raise UsageError(f"--distributed: {error} {_GIVE_FLAGS}") from None
        _talk_on_coordinators_network(address)


def is_coordinator_exposed() -> bool:
    """Whether a caller of `jax.distributed.initialize` has left it listening on every interface."""
    from jax._src.distributed import global_state

    port = str(global_state.coordinator_address).rpartition(":")[2]
    with suppress(psutil.Error):
        places = [x.laddr for x in psutil.Process().net_connections() if x.status == "LISTEN"]
        return any(x and x.ip in ("::", "0.0.0.0") and str(x.port) == port for x in places)
    return False


def _launchers_address() -> str:
    """The address that JAX works out from Open MPI or Slurm. It has no public way to ask."""
    from jax._src.clusters import ClusterEnv

    address, *_ = ClusterEnv.auto_detect_unset_distributed_params(*[None] * 6)
    if address is None:
        raise UsageError(f"--distributed: the launcher does not say where rank 0 is. {_GIVE_FLAGS}")
    return address


def _talk_on_coordinators_network(coordinator: Address) -> None:
    """Make the CPU devices exchange their data on the network where the coordinator is.

    By default they listen on the address that their host name resolves to, which may be on another
    network. JAX has no public API for this choice. If its private API changes, the default applies.
    """
    if coordinator.is_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # The same, for GPUs.
    with suppress(ImportError, AttributeError, TypeError, OSError):
        from jax._src import distributed, xla_bridge
        from jaxlib import _jax

        state, own = distributed.global_state, coordinator.route_from()
        # Gloo's thread spins while a sender holds its lock. If it took that sender's core on
        # waking, each message would cost a whole time slice: 4 ms in place of 0.1.
        with patient_threads():
            collectives = _jax.make_gloo_tcp_collectives(state.client, hostname=own)
        factory = functools.partial(xla_bridge.make_cpu_client, collectives)
        jax.extend.backend.register_backend_factory("cpu", factory, fail_quietly=False)


def _leave(error: BaseException) -> NoReturn:
    """Report the error, and exit without the clean-up in which JAX waits for the other ranks."""
    if isinstance(error, CanterError):
        print(f"error: {error}", file=sys.stderr)
    elif isinstance(error, Exception):
        # JAX has no error type for a lost peer, so the hint is given with every unknown error.
        traceback.print_exception(error)
        hint = "If another rank has ended, `canter resume --distributed` continues the run."
        print(hint, file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    with suppress(KeyboardInterrupt):
        time.sleep(_PARTING_SECONDS)
    os._exit(exit_code(error))
