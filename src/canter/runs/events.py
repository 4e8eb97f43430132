"""TensorBoard's event files.

The field numbers are those of TensorFlow's `event.proto`, `summary.proto` and `tensor.proto`. The
few messages are encoded here, because importing a library for them slows the start of every run.
"""

import contextlib
import functools
import itertools
import os
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from canter.runs.files import writing
from canter.runs.tfrecords import framed

_BINS = 30
_ROWS_AT_ONCE = 4096
_STRING_TYPE = 7


class EventFile:
    """Writes one TensorBoard event file, in the caller's thread, which so hears of a full disk."""

    def __init__(self, folder: Path, pattern: str) -> None:
        """Create the file in `folder`, named by `pattern` with the Unix time in place of `*`."""
        paths = (folder / pattern.replace("*", str(n)) for n in itertools.count(int(time.time())))
        self._path = next(path for path in paths if not path.exists())
        with writing(self._path):
            self._file = self._path.open("wb")
        self._append([_double(1, time.time()) + _nested(3, b"brain.Event:2")])

    def add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self.add_rows([(step, scalars)])

    def add_rows(self, rows: Iterable[tuple[int, Mapping[str, float]]]) -> None:
        """Write the scalars of many steps, far faster than with `add_scalars` for each."""
        events = itertools.starmap(_scalar_event, rows)
        while some := list(itertools.islice(events, _ROWS_AT_ONCE)):
            self._append(some)

    def add_histogram(self, step: int, tag: str, samples: Sequence[float]) -> None:
        values = np.array(samples, float)
        edges = np.linspace(values.min(), values.max(), _BINS + 1)[1:]
        counts = np.bincount(np.searchsorted(edges, values), minlength=_BINS)
        totals = values.min(), values.max(), len(values), values.sum(), values @ values
        histogram = b"".join(_double(number, x) for number, x in enumerate(totals, start=1))
        histogram += _nested(6, edges.astype("<f8").tobytes())
        histogram += _nested(7, counts.astype("<f8").tobytes())
        self._append([_event(step, _value(tag, _nested(5, histogram)))])

    def add_text(self, step: int, tag: str, text: str) -> None:
        tensor = _integer(1, _STRING_TYPE) + _nested(8, text.encode())
        metadata = _nested(1, _nested(1, b"text"))  # The name of the plugin that shows it.
        self._append([_event(step, _value(tag, _nested(8, tensor) + _nested(9, metadata)))])

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Any failure to write was raised when it happened.
            self._file.close()

    def _append(self, events: Sequence[bytes]) -> None:
        with writing(self._path):
            self._file.write(framed(events))
            self._file.flush()
            os.fsync(self._file.fileno())


def _scalar_event(step: int, scalars: Mapping[str, float]) -> bytes:
    with np.errstate(over="ignore"):  # A number beyond float32 becomes infinite.
        numbers = np.array(list(scalars.values()), "<f4").tobytes()
    values = (_before_scalar(tag) + numbers[4 * n : 4 * n + 4] for n, tag in enumerate(scalars))
    return _event(step, b"".join(values))


@functools.lru_cache(maxsize=4096)
def _before_scalar(tag: str) -> bytes:
    """A `Summary.Value` with a `simple_value`, without the last four bytes, which hold it."""
    return _value(tag, _varint(2 << 3 | 5) + bytes(4))[:-4]


def _event(step: int, values: bytes) -> bytes:
    """An `Event` with the time, the step, and a `Summary` of some joined `_value`s."""
    return _double(1, time.time()) + _integer(2, step) + _nested(5, values)


def _value(tag: str, content: bytes) -> bytes:
    """One `Summary.Value`, as a field of its summary."""
    return _nested(1, _nested(1, tag.encode()) + content)


# A protobuf field starts with its number, shifted past three bits that give the field's layout.
def _integer(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def _double(number: int, value: float) -> bytes:
    return _varint(number << 3 | 1) + struct.pack("<d", value)


def _nested(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    """`value` in groups of seven bits, lowest first. The eighth bit says that another follows."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
