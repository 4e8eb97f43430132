"""Progress: a live bar on a terminal or in a notebook, and plain lines anywhere else."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Mapping
from typing import Self

from canter.config.evaluation import ESTIMATE, RETURN, is_evaluation
from canter.core.system.logs import pass_on_unless_console
from canter.runs.metrics import CUT_SHORT_METRICS
from canter.selfplay.league import RATING
from canter.training.bars import Bar, open_bar

_SECONDS_BETWEEN_LINES = 5.0
_SHOWN = (
    ("return", "episode/return", CUT_SHORT_METRICS["episode"]),
    ("eval", "eval/mean_return", CUT_SHORT_METRICS["eval"]),
    ("estimate", ESTIMATE, ()),
    ("logged", "eval/logged_return", ()),
    ("Elo", RATING, ()),
)
"""For each displayed number: its label, its metric, and the metrics that mark it "cut short"."""


class Display(logging.Handler):
    """Displays a job's progress. As a context manager, it also prints Canter's log messages.

    A `quiet` display shows only warnings.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        super().__init__(logging.WARNING if quiet else logging.INFO)
        self._quiet = quiet
        self._bar: Bar | None = None
        self._returns: dict[str, str] = {}
        self._logger = logging.getLogger("canter")

    def __enter__(self) -> Self:
        self._previous_level = self._logger.level
        self._logger.setLevel(self.level)
        # Another package may give the root logger a handler that would print each line again.
        self._propagated, self._logger.propagate = self._logger.propagate, False
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.close()
        self._logger.removeHandler(self)
        self._logger.propagate = self._propagated
        self._logger.setLevel(self._previous_level)

    def show_details(self) -> None:
        """Also show debug messages."""
        self.setLevel(logging.DEBUG)
        self._logger.setLevel(logging.DEBUG)

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_shown", False):  # By a display that this one is nested in.
            return
        record.is_shown = True
        if self._propagated:
            pass_on_unless_console(record)
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self._print(prefix + record.getMessage())

    def begin(self, step: int, total: int, metric: str = RETURN) -> None:
        """Start showing the progress from `step` towards `total`, with the scores and `metric`."""
        is_usual = any(metric == name for _, name, _ in _SHOWN)
        self._shown = _SHOWN if is_usual else (*_SHOWN, (metric, metric, ()))
        self._total, self._last_line = total, time.monotonic()
        self._origin: tuple[int, float] = (step, time.monotonic())
        self._has_compiled = False
        self._rate = 0.0
        self._bar = None if self._quiet else open_bar(step, total)

    def advance(self, step: int) -> None:
        """Move the progress to `step`. Call this after each iteration."""
        now = time.monotonic()
        self._rate = (step - self._origin[0]) / max(now - self._origin[1], 1e-9)
        if not self._has_compiled:  # The first iteration says little about the rest.
            self._origin, self._has_compiled = (step, now), True
        if self._bar:
            self._bar.update(step, self._status(step))

    def report(self, row: Mapping[str, float], *, is_last: bool) -> None:
        """Update the displayed scores from a row of metrics.

        Without a terminal, print a status line every few seconds, after an evaluation, and at the
        end.
        """
        for label, name, cuts in self._shown:
            if name in row:
                is_cut = any(row.get(cut) for cut in cuts)
                self._returns[label] = _short(row[name]) + " (cut short)" * is_cut
        is_due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if self._bar:
            self._bar.update(int(row["step"]), self._status(int(row["step"])))
        elif not self._quiet and (is_due or is_last or is_evaluation(row)):
            self._last_line = time.monotonic()
            self._print(self._status(int(row["step"])))

    def _status(self, step: int) -> str:
        left = datetime.timedelta(seconds=round(max(self._total - step, 0) / max(self._rate, 1e-3)))
        parts = [f"{step:,}/{self._total:,} steps", f"{self._rate:,.0f}/s", f"{left} left"]
        parts += [f"{label} {value}" for label, value in self._returns.items()]
        return "  ".join(parts)

    def _print(self, line: str) -> None:
        if self._bar:
            self._bar.print(line)
            return
        # A closed pipe or terminal must not cost the run.
        with contextlib.suppress(OSError):
            print(line, file=sys.stderr, flush=True)


def _short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
