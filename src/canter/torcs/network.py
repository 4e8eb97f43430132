"""The network that a launched race is in: a namespace of its own, or else the machine's.

TORCS listens on every interface, obeys any client, and cannot be told which port to use. In a
namespace nobody else can reach it, and every race can have the same port.
"""

import contextlib
import functools
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

from canter.core.system.processes import start_group

_LOOPBACK = "127.0.0.1"


class Network(Protocol):
    """Starts one race's process, and connects to it."""

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start `command`, which ends when this process does. `options` go to `Popen`."""

    def connect(self) -> socket.socket | None:
        """A UDP socket that is connected to the process's port, or None if it has none yet."""

    def close(self) -> None: ...


class OwnNetwork:
    """A Linux network namespace that holds only the race, and one socket of this process."""

    def __init__(self) -> None:
        assert allows_namespaces()
        self._link, self._their_link = socket.socketpair()
        self._link.setblocking(False)
        self._udp: socket.socket | None = None

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        descriptor = self._their_link.fileno()
        command = [*_unshare(), *_linked(descriptor, command)]
        process = start_group(command, tethered=True, pass_fds=[descriptor], **options)
        self._sockets_table = Path(f"/proc/{process.pid}/net/udp")
        return process

    def connect(self) -> socket.socket | None:
        with contextlib.suppress(BlockingIOError, FileNotFoundError, ProcessLookupError):
            # Until the socket has come, the table may still be the machine's.
            self._udp = self._udp or socket.socket(fileno=socket.recv_fds(self._link, 1, 1)[1][0])
            # After its header, each row's second column is a bound `ADDRESS:PORT`, in hexadecimal.
            if rows := self._sockets_table.read_text().splitlines()[1:]:
                port = int(rows[0].split()[1].partition(":")[2], 16)
                udp, self._udp = self._udp, None
                udp.connect((_LOOPBACK, port))
                return udp
        return None

    def close(self) -> None:
        for each in filter(None, (self._link, self._their_link, self._udp)):
            each.close()


class MachineNetwork:
    """The machine's own network, where races share ten ports and anybody can reach them."""

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        self._process = start_group(command, tethered=True, **options)
        return self._process

    def connect(self) -> socket.socket | None:
        # Asking the process, and not trying ports, never speaks to somebody else's race.
        with contextlib.suppress(psutil.NoSuchProcess):
            script = psutil.Process(self._process.pid)
            for process in (script, *script.children(recursive=True)):
                for bound in process.net_connections("udp4"):
                    udp = socket.socket(type=socket.SOCK_DGRAM)
                    udp.connect((_LOOPBACK, bound.laddr.port))
                    return udp
        return None

    def close(self) -> None:
        pass


def allows_namespaces() -> bool:
    """Whether a race can have an `OwnNetwork`. Docker and some distributions forbid that."""
    return bool(_unshare())


@functools.cache
def _unshare() -> tuple[str, ...]:
    """The `unshare` command that works on this system, or an empty tuple if none does."""
    if sys.platform != "linux" or not shutil.which("unshare"):
        return ()
    # Some builds of TORCS also share a segment of memory, which any user may write to.
    privileged = "unshare", "--net", "--ipc"
    # Without privileges, it takes a user namespace to make the other two.
    for unshare in (privileged, (*privileged, "--map-root-user")):
        link, their_link = socket.socketpair()
        with link, their_link:
            descriptor = their_link.fileno()
            command = [*unshare, *_linked(descriptor, ["/bin/sh", "-c", "exit"])]
            if subprocess.run(command, pass_fds=[descriptor], capture_output=True).returncode == 0:
                return unshare
    return ()


def _linked(descriptor: int, command: Sequence[str]) -> list[str]:
    """A command line that sends a UDP socket over `descriptor`, and then runs `command`."""
    script = Path(__file__).with_name("in_namespace.py")
    return [sys.executable, "-I", "-S", str(script), str(descriptor), *command]
