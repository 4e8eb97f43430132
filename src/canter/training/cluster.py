"""Joining the processes of a distributed run, through `jax.distributed`."""

import functools
import os
import socket
import sys
import time
import traceback
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.extend

from canter.core.errors import CanterError, RunError, UsageError, exit_code
from canter.core.machine import patient_threads
from canter.core.runtime import configure_jax

_HEARTBEAT_SECONDS = 30
"""A rank that has been silent for so long is given up, and the others end."""
_PARTING_SECONDS = 1
"""Without the coordinator JAX ends every rank at once, so it lets them have their say."""
_DYNAMIC_PORTS = range(61440, 65536)


@dataclass(frozen=True)
class Cluster:
    """What is left out comes from Open MPI or Slurm."""

    coordinator: str | None = None
    rank: int | None = None
    size: int | None = None
    timeout: int = 120
    """The seconds within which all ranks must have met."""

    @contextmanager
    def joined(self) -> Iterator[None]:
        """After a failure the process ends here, since JAX would wait for the others at exit."""
        address = self._checked_address()
        try:
            self._meet(address)
            yield
            jax.distributed.shutdown()
        except BaseException as error:
            _leave(error)

    def _checked_address(self) -> str | None:
        is_launched = {"OMPI_COMM_WORLD_SIZE", "SLURM_JOB_ID"} & set(os.environ)
        if None in (self.coordinator, self.rank, self.size) and not is_launched:
            raise UsageError(
                "--distributed: start it with mpirun or srun, or give --coordinator HOST:PORT, "
                "--rank K and --size N to each process."
            )
        if self.rank is not None and self.size is not None and self.rank >= self.size:
            raise UsageError(f"--rank {self.rank}: ranks count from 0, and there are {self.size}.")
        if self.coordinator is None:
            return _loopback_address()
        host, _, port = self.coordinator.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise UsageError(f"--coordinator {self.coordinator}: write HOST:PORT, of rank 0.")
        if self.rank == 0:
            _check_can_listen(self.coordinator)
        return self.coordinator

    def _meet(self, address: str | None) -> None:
        configure_jax()
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM over.
        # At its own time limit JAX aborts the process, so a shorter one is kept from outside.
        meeting = ThreadPoolExecutor(1).submit(
            jax.distributed.initialize,
            address,
            self.size,
            self.rank,
            coordinator_bind_address=address,
            initialization_timeout=2 * self.timeout + 10,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
        try:
            meeting.result(self.timeout)
        except TimeoutError:
            raise RunError(
                f"the coordinator{f' at {address}' * bool(address)} did not bring all ranks "
                f"together in {self.timeout} s. Check that each has been started, and can reach "
                "rank 0 there. --timeout waits longer."
            ) from None
        except ValueError as error:
            raise UsageError(
                f"--distributed: {error} Give --coordinator, --rank and --size."
            ) from None
        _talk_on_coordinators_network()


def _loopback_address() -> str | None:
    """For an Open MPI job that is all on this machine. Each job has a port of its own."""
    size, here = (os.environ.get(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "LOCAL_SIZE"))
    if size is None or size != here:
        return None
    job = zlib.crc32(os.environ.get("PMIX_NAMESPACE", "").encode())
    return f"127.0.0.1:{_DYNAMIC_PORTS[job % len(_DYNAMIC_PORTS)]}"


def _resolved(address: str) -> tuple[socket.AddressFamily, tuple]:
    host, _, port = address.rpartition(":")
    family, *_, place = socket.getaddrinfo(host.strip("[]"), port)[0]
    return family, place


def _check_can_listen(address: str) -> None:
    try:
        family, place = _resolved(address)
        socket.create_server(place, family=family).close()
    except OSError as error:
        raise UsageError(
            f"--coordinator {address}: rank 0 cannot listen there ({error.strerror}). "
            "Give an address of its own machine, and a free port."
        ) from None


def _talk_on_coordinators_network() -> None:
    """Left alone, CPUs listen wherever their host's name leads, which may be another network.

    JAX has no public way to say so. If its private one changes, its own choice stands.
    """
    with suppress(ImportError, AttributeError, TypeError, OSError):
        from jax._src import distributed, xla_bridge
        from jaxlib import _jax

        state = distributed.global_state
        family, place = _resolved(str(state.coordinator_address))
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(place)  # This only picks the route.
            own = probe.getsockname()[0]
        # Gloo's thread spins while a sender holds its lock. If it took that sender's core on
        # waking, each message would cost a whole time slice: 4 ms in place of 0.1.
        with patient_threads():
            collectives = _jax.make_gloo_tcp_collectives(state.client, hostname=own)
        factory = functools.partial(xla_bridge.make_cpu_client, collectives)
        jax.extend.backend.register_backend_factory("cpu", factory, fail_quietly=False)


def _leave(error: BaseException) -> NoReturn:
    if not isinstance(error, CanterError) and any(x in str(error) for x in ("Gloo", "NCCL")):
        error = RunError("another rank has ended. `canter resume --distributed` continues the run.")
    if isinstance(error, CanterError):
        print(f"error: {error}", file=sys.stderr)
    elif isinstance(error, Exception):
        traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(_PARTING_SECONDS)
    os._exit(exit_code(error))
