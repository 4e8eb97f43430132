"""What is sent to a tracker, and the interface that hides which tracker that is."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

Outcome = Literal["finished", "interrupted", "failed"]


class RunDescription(NamedTuple):
    """What a tracker is told about one behaviour and seed, when it starts or resumes."""

    id: str
    """The same for every resume of the run."""
    name: str
    group: str | None
    """The name that a run's seeds and behaviours share. None if there is only one."""
    settings: dict[str, Any]
    """Plain data by dotted key, with no secrets."""


class TimedRow(NamedTuple):
    """A row of metrics, and when it was handed over."""

    step: int
    metrics: dict[str, float]
    milliseconds: int
    """Since 1970."""


class TrackedRun(abc.ABC):
    """One run on a tracker's side. Any method may raise or hang, and may then be called again.

    A resume offers all of a run's rows and videos again, so those that the tracker has are skipped.
    """

    url: str | None = None
    """Where the user finds the run."""

    @abc.abstractmethod
    def __init__(self, run: RunDescription) -> None:
        """Find the tracked run with this id, or else create it, and store its settings."""

    @abc.abstractmethod
    def add_rows(self, rows: Sequence[TimedRow]) -> None:
        """Store rows, which are in order of step."""

    @abc.abstractmethod
    def add_video(self, step: int, file: Path) -> None:
        """Store an evaluation's video. It comes before the row of the same step."""

    @abc.abstractmethod
    def add_agent(self, file: Path) -> None:
        """Store the run's result."""

    @abc.abstractmethod
    def finish(self, outcome: Outcome) -> None:
        """Mark the run as ended, and return once all of it has arrived."""
