"""A run's metrics: `metrics.jsonl`, and the same scalars as TensorBoard events."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from canter.runs.events import EventFile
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
                row = from_json(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row


class MetricsWriter:
    """Appends rows. It starts by dropping those past `step`, which the run will write again."""

    def __init__(self, folder: Path, step: int, *, has_events: bool = True) -> None:
        self._path = folder / METRICS_FILE
        rows = [row for row in read_rows(folder) if row["step"] <= step]
        with replacing(self._path) as scratch:
            scratch.write_bytes(b"".join(map(_line, rows)))
        self._events = _fresh_events(folder) if has_events else None
        for row in rows:
            self._chart(row)

    def append(self, row: Row) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(_line(row))
        self._chart(row)

    def sync(self) -> None:
        """Put the rows on disk, so that no checkpoint outlives the rows that came before it."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _chart(self, row: Row) -> None:
        if self._events:
            numbers = {k: x for k, x in row.items() if k != "step" and isinstance(x, int | float)}
            self._events.add_scalars(row["step"], numbers)


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _fresh_events(folder: Path) -> EventFile:
    """In place of any earlier file, so that TensorBoard sees no step twice."""
    for earlier in folder.glob(EVENT_FILES):
        # Windows refuses while TensorBoard has it open. The next resume tries again.
        with writing(earlier), contextlib.suppress(PermissionError):
            earlier.unlink()
    return EventFile(folder, EVENT_FILES)
