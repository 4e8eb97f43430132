"""A run's metrics: `metrics.jsonl`, and the same scalars as TensorBoard events."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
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
    return (row for row, _ in _read_lines(folder))


def _read_lines(folder: Path) -> Iterator[tuple[Row, bytes]]:
    if not (folder / METRICS_FILE).exists():
        return
    with (folder / METRICS_FILE).open("rb") as file:
        for line in file:
            try:
                row = from_json(line)
            except ValueError:
                continue
            if isinstance(row, dict) and isinstance(row.get("step"), int):
                yield row, line.rstrip() + b"\n"


class MetricsWriter:
    """Appends rows. It starts by dropping those past `step`, which the run will write again."""

    def __init__(self, folder: Path, step: int, *, has_events: bool = True) -> None:
        self._path = folder / METRICS_FILE
        kept = [(row, line) for row, line in _read_lines(folder) if row["step"] <= step]
        with replacing(self._path) as scratch:
            scratch.write_bytes(b"".join(line for _, line in kept))
        self._events = _fresh_events(folder) if has_events else None
        self._chart(row for row, _ in kept)

    def append(self, row: Row) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")
        self._chart([row])

    def sync(self) -> None:
        """Put the rows on disk, so that no checkpoint outlives the rows that came before it."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _chart(self, rows: Iterable[Row]) -> None:
        if self._events:
            self._events.add_rows((row["step"], _numbers(row)) for row in rows)


def _numbers(row: Row) -> dict[str, float]:
    return {name: x for name, x in row.items() if name != "step" and isinstance(x, (int, float))}


def _fresh_events(folder: Path) -> EventFile:
    """In place of any earlier file, so that TensorBoard sees no step twice."""
    for earlier in folder.glob(EVENT_FILES):
        # Windows refuses while TensorBoard has it open. The next resume tries again.
        with writing(earlier), contextlib.suppress(PermissionError):
            earlier.unlink()
    return EventFile(folder, EVENT_FILES)
