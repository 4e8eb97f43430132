"""The UDP client that drives one car on an SCR server."""

import contextlib
import select
import socket
import time
from collections.abc import Callable

from canter.core.errors import EnvError, SettingError
from canter.torcs import protocol
from canter.torcs.protocol import Sensors

_POLL, _RETRY, _RESEND = 0.05, 0.003, 1.0
"""Intervals in seconds.

`_POLL` is between checks that the server is alive. The init message is sent again `_RETRY` after a
refused connection, and `_RESEND` after no answer.
"""


class ServerSilentError(EnvError):
    """The server has not answered in time, or its process has ended."""


def connect(host: str, port: int) -> socket.socket:
    """A UDP socket that is connected to a running server."""
    connection = socket.socket(type=socket.SOCK_DGRAM)
    try:
        connection.connect((host, port))
    except OSError as error:
        connection.close()
        raise SettingError("env.kwargs.host", f"{host}: {error.strerror}.") from None
    return connection


class ScrClient:
    """Speaks to an SCR server for one race.

    `connection` is a connected UDP socket, which ignores other senders, and reports when nobody
    listens. `has_ended` says whether the server's process has exited, to stop a wait early.
    """

    def __init__(
        self,
        connection: socket.socket,
        timeout: float,
        has_ended: Callable[[], bool] = lambda: False,
    ) -> None:
        self._socket, self._timeout, self._has_ended = connection, timeout, has_ended

    def join(self) -> Sensors | None:
        """Identify to the server, and return the first state, or None if the race is over."""
        deadline, delivered, resend_at = time.monotonic() + self._timeout, 0, 0.0
        while True:
            try:
                if time.monotonic() >= resend_at:
                    delivered, resend_at = delivered + 1, time.monotonic() + _RESEND
                    self._socket.send(protocol.INIT)
                if self._poll(_POLL) == protocol.IDENTIFIED:
                    break
            except ConnectionError:
                delivered, resend_at = 0, 0.0
                time.sleep(_RETRY)
            self._check_deadline(deadline)
        message = self._receive()
        # The server treats each repeated init as an action, and answers with a state. Skip those
        # states, or every later one would be read late.
        for _ in range(delivered - 1):
            message = self._poll(_POLL) or message
        return _state(message)

    def drive(self, steer: float, pedal: float, gear: int) -> Sensors | None:
        """Send one tick's controls, and return the next state, or None if the race is over."""
        self._send(protocol.controls(steer, pedal, gear))
        return _state(self._receive())

    def restart(self) -> None:
        """Restart the race, and wait for the server to confirm.

        This crashes a server that runs without a display.
        """
        self._send(protocol.RESTART)
        deadline = time.monotonic() + self._timeout
        while _state(self._receive()) is not None:
            self._check_deadline(deadline)

    def hand_back(self) -> None:
        """Ask for a restart and do not wait, so that the server will accept another client."""
        with contextlib.suppress(OSError):
            self._socket.send(protocol.RESTART)

    def close(self) -> None:
        self._socket.close()

    def _send(self, message: bytes) -> None:
        try:
            self._socket.send(message)
        except ConnectionError:
            raise ServerSilentError("has stopped listening") from None

    def _receive(self) -> bytes:
        """Wait for the newest message. A server that runs ahead may have sent several."""
        deadline, message, is_refused = time.monotonic() + self._timeout, None, False
        while True:
            try:
                if (newer := self._poll(0 if message or is_refused else _POLL)) is not None:
                    message = newer
                elif message:
                    return message
                elif is_refused:
                    raise ServerSilentError("has stopped listening")
                else:
                    self._check_deadline(deadline)
            except ConnectionError:  # The server's last message may still be waiting.
                is_refused = True

    def _poll(self, seconds: float) -> bytes | None:
        is_ready = select.select([self._socket], [], [], seconds)[0]
        return self._socket.recv(4096).rstrip(b"\0") if is_ready else None

    def _check_deadline(self, deadline: float) -> None:
        if self._has_ended() and not select.select([self._socket], [], [], 0)[0]:
            raise ServerSilentError("has ended")
        if time.monotonic() > deadline:
            raise ServerSilentError(f"has not answered for {self._timeout:g} s")


def _state(message: bytes) -> Sensors | None:
    return None if message in (protocol.SHUT_DOWN, protocol.RESTARTED) else Sensors(message)
