"""TensorBoard's event files.

Their few kinds of message are encoded here, because importing a library that writes them can take
a fifth of a small run. The fields' numbers are those of TensorFlow's event.proto and summary.proto.
"""

import contextlib
import functools
import itertools
import os
import struct
import time
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from canter.runs.files import writing
from canter.runs.tfrecords import framed

_BINS = 30
_ROWS_AT_ONCE = 4096

_VARINT, _EIGHT_BYTES, _WITH_LENGTH, _FOUR_BYTES = 0, 1, 2, 5  # Protobuf's wire types
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY = 1, 2, 3, 5  # Event
_VALUE = 1  # Summary
_TAG, _SIMPLE_VALUE, _HISTO, _TENSOR, _METADATA = 1, 2, 5, 8, 9  # Summary.Value
_BUCKET_LIMIT, _BUCKET = 6, 7  # HistogramProto, after min, max, num, sum and sum_squares
_DTYPE, _STRING_VAL, _DT_STRING = 1, 8, 7  # TensorProto
_PLUGIN_DATA = _PLUGIN_NAME = 1  # SummaryMetadata


class EventFile:
    """Writes one TensorBoard event file, in the caller's thread, so that a full disk is noticed."""

    def __init__(self, folder: Path, pattern: str) -> None:
        """Create the file in `folder`, named by `pattern` with the Unix time in place of `*`."""
        paths = (folder / pattern.replace("*", str(n)) for n in itertools.count(int(time.time())))
        self._path = next(path for path in paths if not path.exists())
        with writing(self._path):
            self._file = self._path.open("wb")
        self._append([_event(0, _nested(_FILE_VERSION, b"brain.Event:2"))])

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
        histogram = [_double(number, total) for number, total in enumerate(totals, 1)]
        histogram += [_nested(_BUCKET_LIMIT, edges.astype("<f8").tobytes())]
        histogram += [_nested(_BUCKET, counts.astype("<f8").tobytes())]
        self._append([_summary_event(step, _value(tag, _nested(_HISTO, *histogram)))])

    def add_text(self, step: int, tag: str, text: str) -> None:
        tensor = _nested(_TENSOR, _integer(_DTYPE, _DT_STRING), _nested(_STRING_VAL, text.encode()))
        metadata = _nested(_METADATA, _nested(_PLUGIN_DATA, _nested(_PLUGIN_NAME, b"text")))
        self._append([_summary_event(step, _value(tag, tensor + metadata))])

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Any failure to write was raised when it happened.
            self._file.close()

    def _append(self, events: Sequence[bytes]) -> None:
        with writing(self._path):
            self._file.write(framed(events))
            self._file.flush()
            os.fsync(self._file.fileno())


def _scalar_event(step: int, scalars: Mapping[str, float]) -> bytes:
    # Unlike `struct`, `array` takes a number beyond float32's range, as infinity.
    values = (_scalar_start(tag) + array("f", [x]).tobytes() for tag, x in scalars.items())
    return _summary_event(step, *values)


@functools.lru_cache(maxsize=1024)
def _scalar_start(tag: str) -> bytes:
    """A scalar's message without its last four bytes, which are the number."""
    return _value(tag, _key(_SIMPLE_VALUE, _FOUR_BYTES) + bytes(4))[:-4]


def _value(tag: str, content: bytes) -> bytes:
    return _nested(_VALUE, _nested(_TAG, tag.encode()), content)


def _summary_event(step: int, *values: bytes) -> bytes:
    return _event(step, _nested(_SUMMARY, *values))


def _event(step: int, content: bytes) -> bytes:
    return _double(_WALL_TIME, time.time()) + _integer(_STEP, step) + content


def _nested(field: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    return _key(field, _WITH_LENGTH) + _varint(len(content)) + content


def _double(field: int, number: float) -> bytes:
    return _key(field, _EIGHT_BYTES) + struct.pack("<d", number)


def _integer(field: int, number: int) -> bytes:
    return _key(field, _VARINT) + _varint(int(number) % 2**64)


def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def _varint(number: int) -> bytes:
    """Seven bits in each byte, lowest first. The eighth bit says that more bytes follow."""
    low, rest = number & 127, number >> 7
    return bytes([low | 128]) + _varint(rest) if rest else bytes([low])
