"""Where the coordinator of a distributed run listens: on loopback, or on one address."""

import ipaddress
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import psutil

from canter.core.errors import UsageError

LOOPBACK = "127.0.0.1"

_LOOPBACK_ONLY_SECONDS = 5.0
"""How long rank 0 waits for ranks on its own machine before it opens a port to the network."""
_POLL_SECONDS = 0.1
_ALL_HERE, _SPREAD = b"1", b"0"


class Address(NamedTuple):
    """An IP address and a port."""

    ip: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Resolve `HOST:PORT`. If the host has several addresses, an IPv4 one is taken."""
        host, port = split_address(text)
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise UsageError(
                f"--coordinator {text}: there is no host '{host}'. Give rank 0's name or address."
            ) from None
        ip = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        if ipaddress.ip_address(ip).is_unspecified:
            raise UsageError(
                f"--coordinator {text}: that is every interface. Give all ranks the one address "
                f"at which they reach rank 0, or {LOOPBACK} if all are on this machine."
            )
        return cls(ip, port)

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.ip else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    def listen(self) -> socket.socket:
        with self._blamed():
            return socket.create_server(self, family=self.family)

    def check_free(self) -> None:
        """Refuse an address that rank 0 could not listen on, without listening there."""
        with self._blamed(), socket.socket(self.family) as probe:
            if os.name == "posix":  # An earlier run's closed connections do not hold the port.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(self)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"--coordinator {self}: rank 0 cannot listen there ({error.strerror}). "
                "Give an address of its own machine, and a free port."
            ) from None

    def route_from(self) -> str:
        """This machine's own IP address on the network that leads to this address.

        The system's routing table answers, so nothing is sent.
        """
        with socket.socket(self.family, socket.SOCK_DGRAM) as probe:
            probe.connect(self)
            return str(probe.getsockname()[0])


def split_address(text: str) -> tuple[str, int]:
    """The host and the port of `HOST:PORT`."""
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UsageError(f"--coordinator {text}: write HOST:PORT, of rank 0.")
    return host.strip("[]"), int(port)


def names_loopback(text: str) -> bool:
    """Whether `HOST:PORT` means loopback on every machine, as `127.0.0.1` and `localhost` do."""
    host = split_address(text)[0]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def network_addresses() -> list[str]:
    """This machine's IPv4 addresses that another machine could reach."""
    running = {name for name, facts in psutil.net_if_stats().items() if facts.isup}
    found = {
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in running and entry.family == socket.AF_INET
    }
    return sorted(str(ip) for ip in found if not (ip.is_loopback or ip.is_link_local))


def reachable_address(text: str) -> Address:
    """Resolve `HOST:PORT` to an address that other machines can reach, where possible.

    On Debian, a machine's own host name resolves to loopback, while other machines resolve it to a
    network address. In that case this returns the machine's network address, if it has exactly one.
    Otherwise the result is the same as that of `Address.parse`.
    """
    address = Address.parse(text)
    if address.is_loopback and not names_loopback(text) and len(own := network_addresses()) == 1:
        return Address(own[0], address.port)
    return address


def loopback_advice(address: Address) -> str:
    """A sentence that tells the user which address to give in place of a loopback one."""
    own = ", ".join(network_addresses()) or "none"
    return (
        f"Ranks on other machines cannot reach {address.ip}. Give all ranks rank 0's network "
        f"address, as --coordinator ADDRESS:{address.port} (this machine has: {own})."
    )


def agree_on_address(given: Address, rank: int, size: int, deadline: float) -> Address:
    """Return a loopback address if all ranks are on one machine, or else `given`.

    Every rank must call this.

    No launcher says where the ranks are, so each checks in with rank 0 first. Raises
    `TimeoutError` at the `deadline`, which is a time of `time.monotonic`.
    """
    local = Address(LOOPBACK, given.port)
    if rank == 0:
        answer = _count_ranks(given, local, size, deadline)
    else:
        answer = _check_in(local if _is_own(given) else given, rank, deadline)
    return local if answer == _ALL_HERE else given


def _is_own(address: Address) -> bool:
    with suppress(OSError):
        return address.route_from() == address.ip
    return False


def _count_ranks(given: Address, local: Address, size: int, deadline: float) -> bytes:
    """On rank 0, wait for every other rank, then send and return `_ALL_HERE` or `_SPREAD`."""
    missing, answer = {b"%d" % rank for rank in range(1, size)}, _ALL_HERE
    with ExitStack() as connections:
        waiting = []
        with ExitStack() as listening:
            servers = [listening.enter_context(local.listen())]
            opens_at = time.monotonic() + min(_LOOPBACK_ONLY_SECONDS, _left(deadline) / 2)
            while missing:
                if len(servers) == 1 and time.monotonic() > opens_at:
                    servers.append(listening.enter_context(given.listen()))
                ready, _, _ = select.select(servers, [], [], min(_POLL_SECONDS, _left(deadline)))
                for server in ready:
                    connection = connections.enter_context(server.accept()[0])
                    if (name := _read_rank(connection)) in missing:
                        missing.remove(name)
                        waiting.append(connection)
                        answer = answer if server is servers[0] else _SPREAD
        # The port is free again before any rank looks for the coordinator on it.
        for connection in waiting:
            with suppress(OSError):  # A rank that has ended is missed at the meeting.
                connection.sendall(answer)
    return answer


def _read_rank(connection: socket.socket) -> bytes:
    """Return the rank number that a connection sends, or `b""` on a timeout or an error."""
    connection.settimeout(_LOOPBACK_ONLY_SECONDS)
    with suppress(OSError):
        return connection.recv(16)
    return b""


def _check_in(address: Address, rank: int, deadline: float) -> bytes:
    """On any other rank, send its number to rank 0, and return `_ALL_HERE` or `_SPREAD`."""
    while True:
        seconds = _left(deadline)
        with suppress(OSError), socket.create_connection(address, seconds) as connection:
            connection.sendall(b"%d" % rank)
            if (answer := connection.recv(1)) in (_ALL_HERE, _SPREAD):
                return answer
        time.sleep(_POLL_SECONDS)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
