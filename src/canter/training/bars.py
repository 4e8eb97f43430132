"""Progress bars that redraw themselves: one for a terminal, and one for a notebook's cell."""

import html
import math
import sys
import time
from typing import Protocol

from canter.core.system.notebooks import is_in_notebook

_SECONDS_BETWEEN_REDRAWS = 0.25


class Bar(Protocol):
    """Shows how far a run is, with a line of text beside it."""

    def update(self, step: int, status: str) -> None: ...

    def print(self, line: str) -> None:
        """Print a line that stays, without disturbing the bar."""

    def close(self) -> None: ...


def open_bar(step: int, total: int) -> Bar | None:
    """Start a bar at `step` of `total`. None where nothing can be redrawn, as in a log file."""
    if is_in_notebook():
        return NotebookBar(step, total)
    return TerminalBar(step, total) if sys.stderr is not None and sys.stderr.isatty() else None


class TerminalBar:
    """A bar on standard error."""

    def __init__(self, step: int, total: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
        self._progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self._task = self._progress.add_task("compiling", total=total, completed=step)
        self._progress.start()

    def update(self, step: int, status: str) -> None:
        self._progress.update(self._task, completed=step, description=status)

    def print(self, line: str) -> None:
        self._progress.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def close(self) -> None:
        self._progress.stop()


class NotebookBar:
    """One output of a cell, which is replaced in place. It is plain HTML, and needs no widgets."""

    def __init__(self, step: int, total: int) -> None:
        from IPython.display import display

        self._total, self._latest, self._drawn_at = total, (step, "compiling"), -math.inf
        self._output = display(self._content(), raw=True, display_id=True)

    def update(self, step: int, status: str) -> None:
        self._latest = step, status
        if (now := time.monotonic()) > self._drawn_at + _SECONDS_BETWEEN_REDRAWS:
            self._drawn_at = now
            self._output.update(self._content(), raw=True)

    def print(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._output.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        step, status = self._latest
        bar = f'<progress value="{step}" max="{self._total}"></progress>'
        return {"text/plain": status, "text/html": f"{bar} <code>{html.escape(status)}</code>"}
