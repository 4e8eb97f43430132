"""TensorBoard's event files."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from canter.runs.files import writing
from canter.runs.tfrecords import framed

_BINS = 30
_ROWS_AT_ONCE = 4096


class EventFile:
    """Writes one TensorBoard event file, in the caller's thread.

    tensorboardX's own writer has a background thread that dies silently on a full disk, and then
    blocks the caller for good.
    """

    def __init__(self, folder: Path, pattern: str) -> None:
        """Create the file in `folder`, named by `pattern` with the Unix time in place of `*`."""
        paths = (folder / pattern.replace("*", str(n)) for n in itertools.count(int(time.time())))
        self._path = next(path for path in paths if not path.exists())
        with writing(self._path):
            self._file = self._path.open("wb")
        self._write(file_version="brain.Event:2")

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
        histogram = {"min": values.min(), "max": values.max(), "num": len(values)}
        histogram |= {"sum": values.sum(), "sum_squares": values @ values, "bucket_limit": edges}
        histogram["bucket"] = np.bincount(np.searchsorted(edges, values), minlength=_BINS)
        self._write(step=step, summary={"value": [{"tag": tag, "histo": histogram}]})

    def add_text(self, step: int, tag: str, text: str) -> None:
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
        value = {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self._write(step=step, summary={"value": [value]})

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Any failure to write was raised when it happened.
            self._file.close()

    def _write(self, **fields: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._append([Event(wall_time=time.time(), **fields).SerializeToString()])

    def _append(self, events: Sequence[bytes]) -> None:
        with writing(self._path):
            self._file.write(framed(events))
            self._file.flush()
            os.fsync(self._file.fileno())


def _scalar_event(step: int, scalars: Mapping[str, float]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    event = Event(wall_time=time.time(), step=step, summary={})
    add = event.summary.value.add
    for tag, value in scalars.items():
        add(tag=tag, simple_value=value)
    return event.SerializeToString()
