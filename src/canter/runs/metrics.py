"""A run's metrics: `metrics.jsonl`, and the same scalars as TensorBoard events."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from canter.runs.events import EventFile
from canter.runs.files import patiently, replacing, sync, writing

METRICS_FILE = "metrics.jsonl"
EVENT_FILES = "events.out.tfevents.*.canter"

CUT_SHORT_METRICS = {"episode": ("episode/cut_share",), "eval": ("eval/cut", "eval/faults")}
"""For `episode/` and `eval/` scores: the metrics that are above 0 if any episode was cut short."""

Row = dict[str, Any]
"""One line of `metrics.jsonl`: `step`, and metrics by name."""


def read_rows(folder: Path) -> Iterator[Row]:
    """The rows of the run's `metrics.jsonl`, skipping malformed lines, such as a kill leaves."""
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
    """Appends rows to `metrics.jsonl`, and with `has_events` also to a TensorBoard event file.

    The constructor deletes the rows after `step`, which a resumed run will write again.
    """

    def __init__(self, folder: Path, step: int, *, has_events: bool = True) -> None:
        self._path = folder / METRICS_FILE
        kept = [(row, line) for row, line in _read_lines(folder) if row["step"] <= step]
        with replacing(self._path) as scratch:
            scratch.write_bytes(b"".join(line for _, line in kept))
        self._events = _fresh_events(folder) if has_events else None
        self._write_events(row for row, _ in kept)

    def append(self, row: Row) -> None:
        with writing(self._path), patiently(lambda: self._path.open("ab")) as file:
            file.write(json.dumps(row).encode() + b"\n")
        self._write_events([row])

    def sync(self) -> None:
        """Flush the rows to disk. Call this before a checkpoint, so a crash loses no older row."""
        with writing(self._path), patiently(lambda: self._path.open("ab")) as file:
            sync(file.fileno())

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _write_events(self, rows: Iterable[Row]) -> None:
        if self._events:
            self._events.add_rows((row["step"], _numbers(row)) for row in rows)


def _numbers(row: Row) -> dict[str, float]:
    return {name: x for name, x in row.items() if name != "step" and isinstance(x, (int, float))}


def _fresh_events(folder: Path) -> EventFile:
    """Open a new event file and remove the earlier ones, so that TensorBoard sees no step twice."""
    for earlier in folder.glob(EVENT_FILES):
        # Windows refuses while TensorBoard has it open. The next resume tries again.
        with writing(earlier), contextlib.suppress(PermissionError):
            earlier.unlink()
    return EventFile(folder, EVENT_FILES)
