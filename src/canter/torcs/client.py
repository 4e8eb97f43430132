"""One race's conversation with an SCR server, over UDP."""

import contextlib
import select
import socket
import time
from collections.abc import Callable

from canter.core.errors import EnvError, SettingError
from canter.torcs import protocol
from canter.torcs.protocol import Sensors

_GLANCE, _RETRY, _RESEND = 0.05, 0.003, 1.0
"""Seconds between looks at the server's process, after a refusal, and after no answer at all."""


class SilenceError(EnvError):
    """The server has said nothing for too long, or its process has ended."""


class Client:
    def __init__(
        self, host: str, port: int, timeout: float, has_ended: Callable[[], bool] = lambda: False
    ) -> None:
        self._timeout, self._has_ended = timeout, has_ended
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            # Connected, it hears no other sender, and is told when nobody listens.
            self._socket.connect((host, port))
        except OSError as error:
            self.close()
            raise SettingError("env.kwargs.host", f"{host}: {error.strerror}.") from None

    def join(self) -> Sensors | None:
        """Take the wheel, and give the first state."""
        deadline, delivered, resend_at = time.monotonic() + self._timeout, 0, 0.0
        while True:
            try:
                if time.monotonic() >= resend_at:
                    delivered, resend_at = delivered + 1, time.monotonic() + _RESEND
                    self._socket.send(protocol.INIT)
                if self._poll(_GLANCE) == protocol.IDENTIFIED:
                    break
            except ConnectionError:
                delivered, resend_at = 0, 0.0
                time.sleep(_RETRY)
            self._check_patience(deadline)
        message = self._receive()
        # It takes each further init for an action. Answering those ticks too would lag for good.
        for _ in range(delivered - 1):
            message = self._poll(_GLANCE) or message
        return _state(message)

    def drive(self, steer: float, pedal: float, gear: int) -> Sensors | None:
        """The state after one tick, or None if the race is over."""
        self._send(protocol.controls(steer, pedal, gear))
        return _state(self._receive())

    def restart(self) -> None:
        """Only for a server with a display: any other crashes."""
        self._send(protocol.RESTART)
        deadline = time.monotonic() + self._timeout
        while _state(self._receive()) is not None:
            self._check_patience(deadline)

    def hand_back(self) -> None:
        """Restart the race without waiting, so that the server will take another client."""
        with contextlib.suppress(OSError):
            self._socket.send(protocol.RESTART)

    def close(self) -> None:
        self._socket.close()

    def _send(self, message: bytes) -> None:
        try:
            self._socket.send(message)
        except ConnectionError:
            raise SilenceError("has stopped listening") from None

    def _receive(self) -> bytes:
        """The newest message. A server that has not waited for an answer may have sent several."""
        deadline, message, is_refused = time.monotonic() + self._timeout, None, False
        while True:
            try:
                if (newer := self._poll(0 if message or is_refused else _GLANCE)) is not None:
                    message = newer
                elif message:
                    return message
                elif is_refused:
                    raise SilenceError("has stopped listening")
                else:
                    self._check_patience(deadline)
            except ConnectionError:  # Its last words may still be waiting.
                is_refused = True

    def _poll(self, seconds: float) -> bytes | None:
        is_ready = select.select([self._socket], [], [], seconds)[0]
        return self._socket.recv(4096).rstrip(b"\0") if is_ready else None

    def _check_patience(self, deadline: float) -> None:
        if self._has_ended() and not select.select([self._socket], [], [], 0)[0]:
            raise SilenceError("has ended")
        if time.monotonic() > deadline:
            raise SilenceError(f"has not answered for {self._timeout:g} s")


def _state(message: bytes) -> Sensors | None:
    return None if message in (protocol.SHUT_DOWN, protocol.RESTARTED) else Sensors(message)
