"""The messages of the SCR protocol. Each is a sequence of fields such as `(speedX 81.5)`."""

from collections.abc import Iterator, Mapping

from canter.core.errors import EnvError

BEAMS = (-90, -75, -60, -45, -30, -20, -15, -10, -5, 0, 5, 10, 15, 20, 30, 45, 60, 75, 90)
"""The angles of the range sensors, in degrees to the right of straight ahead."""

INIT = f"SCR(init {' '.join(map(str, BEAMS))})".encode()
IDENTIFIED, RESTARTED, SHUT_DOWN = b"***identified***", b"***restart***", b"***shutdown***"
RESTART = b"(meta 1)"


def controls(steer: float, pedal: float, gear: int) -> bytes:
    """The message for one action. Steering is positive to the left, and a negative pedal brakes."""
    return b"(accel %.4g)(brake %.4g)(gear %d)(steer %.4g)(clutch 0)(focus 360)(meta 0)" % (
        max(pedal, 0),
        max(-pedal, 0),
        gear,
        steer,
    )


class Sensors(Mapping[str, list[float]]):
    """One state message, as values by SCR's sensor names. Each is parsed only when it is read."""

    def __init__(self, message: bytes) -> None:
        self._text = message.decode("ascii", "replace").strip()
        groups = (group.partition(" ") for group in self._text[1:-1].split(")("))
        self._values = {name: values for name, _, values in groups}

    def __getitem__(self, name: str) -> list[float]:
        return list(map(float, self._values[name].split()))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def several(self, name: str, count: int) -> list[float]:
        """The `count` values of the sensor `name`. Raises an `EnvError` if they are not there."""
        try:
            if len(values := self[name]) == count:
                return values
        except (KeyError, ValueError):
            pass
        raise EnvError(
            f"the server sent a state without the {count} values of `{name}`, so it may not be "
            f"an SCR server: {self._text!r:.200}"
        )

    def one(self, name: str) -> float:
        """The value of a sensor that has only one."""
        return self.several(name, 1)[0]
