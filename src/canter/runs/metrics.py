"""A run's metrics: `metrics.jsonl`, and the same scalars as TensorBoard events."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from canter.runs.files import replacing, writing

METRICS_FILE = "metrics.jsonl"
EVENT_FILES = "events.out.tfevents.*.canter"

Row = dict[str, Any]


def read_rows(folder: Path) -> Iterator[Row]:
    """The rows written so far. A line that a kill cut short is skipped."""
    if not (folder / METRICS_FILE).exists():
        return
    with (folder / METRICS_FILE).open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


class MetricsWriter:
    """Appends rows. It starts by dropping those past `step`, which the run will write again."""

    def __init__(self, folder: Path, step: int) -> None:
        self._path = folder / METRICS_FILE
        rows = [row for row in read_rows(folder) if row["step"] <= step]
        with replacing(self._path) as scratch:
            scratch.write_bytes(b"".join(map(_line, rows)))
        self._events = _EventFile(folder)
        for row in rows:
            self._events.append(row)

    def append(self, row: Row) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(_line(row))
        self._events.append(row)

    def sync(self) -> None:
        """Put the rows on disk, so that no checkpoint outlives the rows that came before it."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        self._events.close()


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


class _EventFile:
    """A fresh event file in place of any earlier one, so that TensorBoard sees no step twice.

    It is written in the caller's thread. tensorboardX's own writer has a background thread that
    dies silently on a full disk, and then blocks the caller for good.
    """

    def __init__(self, folder: Path) -> None:
        from tensorboardX.record_writer import RecordWriter

        self._path = folder / EVENT_FILES.replace("*", str(int(time.time())))
        with writing(self._path):
            for earlier in folder.glob(EVENT_FILES):
                # Windows refuses while TensorBoard has it open. The next resume tries again.
                with contextlib.suppress(PermissionError):
                    earlier.unlink()
            self._writer = RecordWriter(str(self._path.resolve()))
        self._write(file_version="brain.Event:2")

    def append(self, row: Mapping[str, Any]) -> None:
        values = [
            {"tag": name, "simple_value": value}
            for name, value in row.items()
            if name != "step" and isinstance(value, int | float)
        ]
        self._write(step=row["step"], summary={"value": values})

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Any failure to write was raised when it happened.
            self._writer.close()

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._path):
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()
