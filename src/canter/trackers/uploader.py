"""What runs in the uploader process: a loop that passes messages on to a tracker's client.

Each line of standard input is a `Message` as JSON, and an empty line asks for one last try. Each
line of standard output is a `Status` and a text. If the trainer is killed, the process ends its
runs and exits within seconds.
"""

import contextlib
import itertools
import json
import os
import pkgutil
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

from canter.core.system.signals import ignore_keyboard_signals
from canter.core.system.streams import take_standard_input
from canter.trackers.base import RunDescription, TimedRow, TrackedRun

Status = Literal["busy", "sent", "failed", "opened", "caught up"]
"""`busy` comes before each call of the client, and `sent` or `failed` after it. `opened` comes with
a run's address, and `caught up` whenever no message is left waiting."""

_SECONDS_BETWEEN_SENDS = 5
"""A row costs a local MLflow store less in a larger batch."""
_LONGEST_PAUSE = 60
_SECONDS_AS_ORPHAN = 3
_NICENESS = 19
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

    def abandon(self) -> None:
        """End the open runs, and drop what is waiting, which a resume may soon send itself.

        An offline run of W&B that is not ended has a cut file, at which `wandb sync` stops.
        """
        self.waiting = [Message(run, "finish", "interrupted") for run in self._runs]
        self.send(is_last=True)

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
            del self._runs[run]


def main(run_class: str) -> None:
    """Upload until asked to stop. The exit code is 0 if the tracker has taken every message."""
    # The client and its own processes then run mostly while the trainer leaves a core idle.
    psutil.Process().nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", _NICENESS))
    ignore_keyboard_signals()
    statuses = os.dup(1)
    os.dup2(2, 1)  # The clients print.

    def tell(status: Status, text: str) -> None:
        with contextlib.suppress(OSError):  # The trainer has been killed.
            os.write(statuses, json.dumps([status, text]).encode() + b"\n")

    inbox, uploader = _Inbox(), Uploader(lambda run: pkgutil.resolve_name(run_class)(run), tell)
    pause, is_last = 0.1, False
    while not is_last:
        is_last = inbox.is_closing.wait(pause)
        if inbox.is_orphaned:
            uploader.abandon()
            break
        uploader.waiting += inbox.take()
        uploader.send(is_last=is_last)
        pause = min(2 * pause, _LONGEST_PAUSE) if uploader.waiting else _SECONDS_BETWEEN_SENDS
    os._exit(bool(uploader.waiting))  # A client's exit handlers may hang.


class _Inbox:
    """Reads standard input in a thread, so that it is read also while the client hangs."""

    def __init__(self) -> None:
        self.is_closing, self.is_orphaned = threading.Event(), False
        self._arrived: deque[Message] = deque()
        self._pipe = take_standard_input()
        threading.Thread(target=self._receive, daemon=True).start()

    def take(self) -> list[Message]:
        return [self._arrived.popleft() for _ in range(len(self._arrived))]

    def _receive(self) -> None:
        for line in self._pipe:
            if line == b"\n":
                self.is_closing.set()
            elif line.endswith(b"\n"):
                self._arrived.append(Message(*json.loads(line)))
        self.is_orphaned = True
        self.is_closing.set()
        time.sleep(_SECONDS_AS_ORPHAN)
        os._exit(1)
