"""Unity's side channels: framed messages that are sent along with observations and actions."""

import struct
import uuid
from collections.abc import Iterator, Sequence
from typing import ClassVar

from canter.core.registry import Registry
from canter.core.statistics import AGGREGATIONS, Statistic
from canter.unity.settings import PlayerSettings

_FRAME_HEAD = struct.Struct("<16si")


class SideChannel:
    """The base class of a channel for custom messages between the trainer and a Unity game.

    Set `id` to the channel's UUID in the game. Each player gets its own instance, and a new one
    when the player restarts. Numbers in a payload are little-endian, and text is an int32 length
    and then ASCII.
    """

    id: ClassVar[uuid.UUID]
    _outbox: bytes = b""

    def receive(self, payload: bytes) -> None:
        """Called for each message from the game."""

    def send(self, payload: bytes) -> None:
        """Queue a message, which goes to the game with the next actions.

        A message queued in `__init__` arrives before the first episode.
        """
        self._outbox += _FRAME_HEAD.pack(self.id.bytes_le, len(payload)) + payload

    def flush(self) -> bytes:
        """Return the queued messages, framed, and empty the queue."""
        frames, self._outbox = self._outbox, b""
        return frames


CHANNELS = Registry[type[SideChannel]]("side channel", {})
"""The side channels that plugins register. Every player gets all of them."""


class EngineChannel(SideChannel):
    """Sends Unity the window size, quality level, time scale and frame rates."""

    id = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")

    def __init__(self, settings: PlayerSettings) -> None:
        self.send(struct.pack("<iii", 0, settings.width, settings.height))
        self.send(struct.pack("<ii", 1, settings.quality))
        self.send(struct.pack("<if", 2, settings.time_scale))
        self.send(struct.pack("<ii", 3, settings.target_frame_rate))
        self.send(struct.pack("<ii", 4, settings.capture_frame_rate))


class ParameterChannel(SideChannel):
    """Sends environment parameters: constants, or samplers that Unity draws from at each read."""

    id = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
    _SAMPLERS = ("uniform", "gaussian", "ranges")

    def set_constant(self, name: str, value: float) -> None:
        self.send(_text(name) + struct.pack("<if", 0, value))

    def set_sampler(self, name: str, kind: str, numbers: Sequence[float], seed: int) -> None:
        head = struct.pack("<iii", 1, seed, self._SAMPLERS.index(kind))
        count = struct.pack("<i", len(numbers)) if kind == "ranges" else b""
        self.send(_text(name) + head + count + struct.pack(f"<{len(numbers)}f", *numbers))


class StatisticsChannel(SideChannel):
    """Receives the metrics of Unity's `StatsRecorder`, and appends them to `received`."""

    id = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")

    def __init__(self) -> None:
        self.received: list[Statistic] = []

    def receive(self, payload: bytes) -> None:
        end = 4 + int.from_bytes(payload[:4], "little")
        # As in Unity, what lies past a payload's end reads as zero.
        value, code = struct.unpack("<fI", payload[end : end + 8].ljust(8, b"\0"))
        aggregation = AGGREGATIONS[code if code < len(AGGREGATIONS) else 0]
        self.received.append(Statistic(payload[4:end].decode(errors="replace"), value, aggregation))


def frames_in(data: bytes) -> Iterator[tuple[uuid.UUID, bytes]]:
    """Yield each message's channel id and payload. Raises a `ValueError` if one is cut short."""
    start = 0
    while start < len(data):
        head = data[start : start + _FRAME_HEAD.size].ljust(_FRAME_HEAD.size, b"\xff")
        channel, length = _FRAME_HEAD.unpack(head)
        start += _FRAME_HEAD.size + length
        if length < 0 or start > len(data):
            raise ValueError("a side channel's message is cut short")
        yield uuid.UUID(bytes_le=channel), data[start - length : start]


def _text(text: str) -> bytes:
    encoded = text.encode("ascii", errors="replace")
    return struct.pack("<i", len(encoded)) + encoded
