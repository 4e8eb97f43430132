"""The trainer's side of the protocol with one Unity instance, from handshake to shutdown."""

import contextlib
import logging
import math
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError

from canter.core.errors import EnvError, UsageError, for_caller
from canter.core.system.processes import kill_group
from canter.unity import launching, releases
from canter.unity.channels import (
    CHANNELS,
    EngineChannel,
    ParameterChannel,
    StatisticsChannel,
    frames_in,
)
from canter.unity.messages_pb2 import BehaviourSpec, Capabilities, Envelope, Orders, Report
from canter.unity.server import GrpcServer
from canter.unity.settings import EDITOR_PORT, PlayerSettings

log = logging.getLogger(__name__)

PROTOCOL = "1.5.0"
_OK, _MIB = 200, 2**20
_MAX_REPLY_BYTES = 4 * _MIB
"""The largest message that Unity accepts, which is gRPC's default limit."""


class PlayerLostError(EnvError):
    """A Unity instance crashed, hung or quit."""


class PlayerQuitError(PlayerLostError):
    """A Unity instance said that it is quitting."""


class Player:
    """The connection to one Unity instance: a built player, or the Editor if `executable` is None.

    Unity is the gRPC client. Each of its calls reaches `deliver` in another thread, as `(player,
    bytes)`. The owner passes the bytes to `take`, and replies with `answer` whenever `take` returns
    a `Report`, which is Unity's message for one step.
    """

    def __init__(
        self,
        executable: Path | None,
        number: int,
        settings: PlayerSettings,
        seed: int,
        timeout: float,
        deliver: Callable[[tuple["Player", bytes]], None],
    ) -> None:
        self.number, self._settings, self._seed, self._timeout = number, settings, seed, timeout
        self.label = f"player {number}" if executable else "the Unity Editor"
        self.specs: dict[str, BehaviourSpec] = {}
        self.package: releases.Version | None = None
        """The version of the ML-Agents package in the game, or None before the handshake."""
        self.has_played, self.wants_reset = False, True
        self.parameters, self.statistics = ParameterChannel(), StatisticsChannel()
        own = [kind() for kind in CHANNELS.installed()]
        built_in = EngineChannel(settings), self.parameters, self.statistics
        self._channels = {channel.id: channel for channel in (*built_in, *own)}
        self._unknown_channels: set[object] = set()
        self._is_started, self._process = False, None
        port = settings.port + number if executable else EDITOR_PORT
        self._server = GrpcServer(port, lambda data: deliver((self, data)))
        self._deadline = time.monotonic() + timeout
        if not executable:
            log.info(f"Listening on port {port}. Press Play in the Unity Editor to start.")
            return
        try:
            arguments = launching.arguments(settings, number)
            shows_output = log.isEnabledFor(logging.DEBUG)
            self._process = launching.launch(executable, arguments, shows_output=shows_output)
        except BaseException:
            self._server.close()
            raise

    def take(self, data: bytes) -> Report | None:
        """Handle one call from Unity, and return its `Report`. The caller must then call `answer`.

        Returns None for the calls of the handshake, which are answered here. Raises a
        `PlayerQuitError` if Unity says that it is quitting.
        """
        self._deadline, message = math.inf, self._parsed(data)
        if message.header.status != _OK:
            self._server.dismiss()
            raise PlayerQuitError(f"{self.label} quit")
        introduction, report = message.from_unity.introduction, message.from_unity.report
        self.specs |= {spec.name: spec for spec in introduction.behaviours}
        if self.package is None:
            self._welcome(introduction.protocol, introduction.package)
        elif not self._is_started:
            self._is_started = True
            self.answer(self.new_reply())
        else:
            self.has_played = True
            self._dispatch(report.side_channels)
            return report
        return None

    @staticmethod
    def new_reply() -> Envelope:
        """An empty reply, to be filled with actions and passed to `answer`."""
        return Envelope(header={"status": _OK}, to_unity={"orders": {}})

    def answer(self, reply: Envelope) -> None:
        """Send `reply` to Unity, after adding the side channels' queued messages to it.

        If `wants_reset` is set, the reply becomes a reset command and the flag is cleared. The
        caller must then have put no actions in `reply`.
        """
        orders = reply.to_unity.orders
        orders.side_channels = b"".join(channel.flush() for channel in self._channels.values())
        if self.wants_reset:
            orders.command, self.wants_reset = Orders.RESET, False
        self._send(reply)

    def check(self) -> None:
        """Raise a `PlayerLostError` if the process has ended, or has been silent for too long."""
        file = launching.log_file(self._settings, self.number)
        where = f" (its log is {file})" if file and self._process else ""
        if self._process and (code := self._process.poll()) is not None:
            raise PlayerLostError(f"{self.label} ended with exit code {code}{where}")
        if time.monotonic() > self._deadline:
            hint = "" if self.has_played else ". Some agent's Behavior Type must be Default"
            key = "env.timeout"
            raise PlayerLostError(
                f"{self.label} was silent for {self._timeout:g} s{where}{hint}. To wait longer, "
                "raise "
                + for_caller(command=f"--timeout-wait, or {key} in `canter train`", python=key)
            )

    def dismiss(self) -> None:
        """Tell the instance to quit, in the reply to its current or next call."""
        self._server.dismiss()

    def close(self, patience: float = 0) -> None:
        """Stop the process and the server, first waiting `patience` seconds for Unity to quit."""
        try:
            if self._process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(patience)
            elif self.package is not None:
                self._server.has_dismissed.wait(min(patience, 2))
        finally:
            if self._process:
                kill_group(self._process)
            self._server.close()

    def malformed(self, problem: object) -> EnvError:
        """The error to raise for a message that cannot be understood."""
        problem = "its bytes are damaged" if isinstance(problem, DecodeError) else problem
        return EnvError(f"{self.label} sent a malformed message: {problem}.")

    def _parsed(self, data: bytes) -> Envelope:
        if len(data) > self._settings.max_message * _MIB:
            key = "env.kwargs.max_message"
            hint = for_caller(command=f"--max-message, or {key} in `canter train`", python=key)
            raise EnvError(
                f"{self.label} sent a message of {len(data) / _MIB:,.0f} MiB, over the limit of "
                f"{self._settings.max_message} MiB. Compress its images or use fewer agents, or "
                f"raise {hint}."
            )
        try:
            message = Envelope.FromString(data)
        except DecodeError as error:
            raise self.malformed(error) from None
        if not message.HasField("header"):
            raise self.malformed("it has no header")
        return message

    def _welcome(self, protocol: str, package: str) -> None:
        if releases.parse_version(protocol)[:1] != releases.parse_version(PROTOCOL)[:1]:
            raise UsageError(
                f"{self.label} speaks protocol '{protocol:.20}', and Canter speaks 1.0 to 1.5. "
                "Build the game with a release of com.unity.ml-agents from 1.0 to 4."
            )
        log.debug(f"{self.label} has package {package} and protocol {protocol}.")
        self.package = releases.parse_version(package)
        if self.number == 0:
            self._warn_of_ignored_settings(self.package)
        able = {field.name: field.name != "analytics" for field in Capabilities.DESCRIPTOR.fields}
        welcome = {
            "seed": self._seed,
            # Releases before 1.7 warn of any protocol but their own.
            "protocol": min(protocol, PROTOCOL, key=releases.parse_version),
            "package": releases.trainer_version(self.package),
        }
        welcome |= {"capabilities": able, "areas": self._settings.areas}
        self._send(Envelope(header={"status": _OK}, to_unity={"welcome": welcome}))

    def _warn_of_ignored_settings(self, package: releases.Version) -> None:
        asked, areas = self._settings.time_scale, self._settings.areas
        low, high = releases.time_scale_limits(package, is_editor=self._process is None)
        if not low <= asked <= high:
            limit = f"below {low:g}" if asked < low else f"above {high:g}"
            log.warning(
                f"time_scale is {asked:g}, but {self.label} takes none {limit}. "
                f"The game runs at {min(max(asked, low), high):g}."
            )
        if areas > 1 and package < releases.AREAS:
            log.warning(
                f"{areas} areas were asked for, but the game's ML-Agents package makes none. "
                "That takes release 2.2 or later."
            )

    def _send(self, reply: Envelope) -> None:
        data = reply.SerializeToString()
        if len(data) > _MAX_REPLY_BYTES:
            raise EnvError(
                f"the actions for {self.label} take {len(data) / _MIB:.1f} MiB, and Unity accepts "
                "4. Spread its agents over more players."
            )
        self._deadline = time.monotonic() + self._timeout
        self._server.reply(data)

    def _dispatch(self, data: bytes) -> None:
        try:
            frames = list(frames_in(data))
        except ValueError as error:
            raise self.malformed(error) from None
        for channel, payload in frames:
            if channel in self._channels:
                self._channels[channel].receive(payload)
            elif channel not in self._unknown_channels:
                self._unknown_channels.add(channel)
                log.warning(f"{self.label} writes to side channel {channel}, which nothing reads.")
