"""What runs in the uploader process: a loop that passes messages on to a tracker's client.

Each line of standard input is a `Message` as JSON, and an empty line asks for one last try. Each
line of standard output is a `Status` and a text. The process ends at once if the trainer does.
"""

import itertools
import json
import os
import pkgutil
import sys
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from canter.trackers.base import RunDescription, TimedRow, TrackedRun

Status = Literal["busy", "sent", "failed", "opened", "caught up"]
"""`busy` comes before each call of the client, and `sent` or `failed` after it. `opened` comes with
a run's address, and `caught up` whenever no message is left waiting."""

_SECONDS_BETWEEN_SENDS = 2
_LONGEST_PAUSE = 60
_MOST_ROWS = 200
"""Rows are sent in batches of at most this many, so that a slow tracker is not taken for hung."""


class Message(NamedTuple):
    """One thing to tell the tracker about the run with the id `run`."""

    run: str
    kind: Literal["open", "row", "video", "agent", "finish"]
    content: Any


class Uploader:
    """Keeps each message until the tracker has taken it."""

    def __init__(
        self, open_run: Callable[[RunDescription], TrackedRun], tell: Callable[[Status, str], None]
    ) -> None:
        self._open_run, self._tell = open_run, tell
        self._runs: dict[str, TrackedRun] = {}
        self.waiting: list[Message] = []

    def send(self, *, is_last: bool) -> None:
        """Try each waiting message once.

        A failure holds back the run's later messages of the same kind, but not those of another
        kind: a store that refuses files still gets metrics. A run is finished last of all.
        """
        kept: list[Message] = []
        failed: set[tuple[str, str]] = set()
        by_run = sorted(self.waiting, key=lambda message: message.run)
        for (run, kind), group in itertools.groupby(by_run, key=lambda message: message[:2]):
            messages, size = list(group), _MOST_ROWS if kind == "row" else 1
            for batch in (messages[n : n + size] for n in range(0, len(messages), size)):
                is_early = kind == "finish" and not is_last and any(x == run for x, _ in failed)
                if is_early or failed & {(run, "open"), (run, kind)} or not self._attempt(batch):
                    failed.add((run, kind))
                    kept += batch
        if self.waiting and not kept:
            self._tell("caught up", "")
        self.waiting = kept

    def _attempt(self, batch: list[Message]) -> bool:
        self._tell("busy", "")
        try:
            self._deliver(batch)
        except Exception as error:
            self._tell("failed", f"{type(error).__name__}: {error}")
            return False
        self._tell("sent", "")
        return True

    def _deliver(self, batch: list[Message]) -> None:
        run, kind, content = batch[0]
        if kind == "open":
            self._runs[run] = self._open_run(RunDescription(*content))
            self._tell("opened", self._runs[run].url or "")
        elif kind == "row":
            self._runs[run].add_rows([TimedRow(*message.content) for message in batch])
        elif kind == "video":
            self._runs[run].add_video(content[0], Path(content[1]))
        elif kind == "agent":
            self._runs[run].add_agent(Path(content))
        else:
            self._runs[run].finish(content)


def main(run_class: str) -> None:
    """Upload until asked to stop. The exit code is 0 if the tracker has taken every message."""
    statuses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The clients print.
    arrived: deque[Message] = deque()
    is_closing = threading.Event()
    threading.Thread(target=_receive, args=(arrived, is_closing), daemon=True).start()

    def tell(status: Status, text: str) -> None:
        print(json.dumps([status, text]), file=statuses)

    uploader = Uploader(lambda run: pkgutil.resolve_name(run_class)(run), tell)
    pause, is_last = 0.1, False
    while not is_last:
        is_last = is_closing.wait(pause)
        uploader.waiting += [arrived.popleft() for _ in range(len(arrived))]
        uploader.send(is_last=is_last)
        pause = min(2 * pause, _LONGEST_PAUSE) if uploader.waiting else _SECONDS_BETWEEN_SENDS
    os._exit(bool(uploader.waiting))  # A client's exit handlers may hang.


def _receive(arrived: deque[Message], is_closing: threading.Event) -> None:
    for line in sys.stdin.buffer:
        if line == b"\n":
            is_closing.set()
        elif line.endswith(b"\n"):
            arrived.append(Message(*json.loads(line)))
    os._exit(1)
