"""The trainer's side of a tracker: it hands messages to the uploader process, and never waits."""

import contextlib
import json
import logging
import queue
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path
from typing import Self

from canter.core.system.processes import kill_group, start_group
from canter.trackers.kinds import TRACKERS, find_tracker
from canter.trackers.secrets import without_credentials
from canter.trackers.uploader import Message

log = logging.getLogger(__name__)

PATIENCE = 30.0
"""The seconds after which one call of the client counts as hung."""
_SECONDS_AFTER_FAILURE = 5.0
"""The same at the end of a run, if the tracker has failed and has never taken anything."""
_BYTES_PER_SECOND = 200_000
"""A slow upload. A call has the time to send the largest file at this rate, beyond `PATIENCE`."""
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from canter.trackers.uploader import main; main(sys.argv[1])"
)


class Tracker:
    """A context manager that sends any number of runs to one tracker.

    The client runs in another process, with no terminal. So it cannot hold the trainer up, prompt
    for a login, or disturb a run that the caller has open in the same client.
    """

    def __init__(self, name: str) -> None:
        self.name = find_tracker(name)
        self.advice = ""
        """What a warning tells the user to do about what the tracker lacks."""
        self._process: subprocess.Popen[bytes] | None = None
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._urls: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._failures, self._error, self._has_warned = 0, "", False
        self._has_opened, self._largest_file = False, 0
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Give the uploader time to send what is left, for as long as it gets on."""
        with self._cleanup:
            if not self._process:
                return
            self._lines.put(b"\n")
            with contextlib.suppress(KeyboardInterrupt):  # It ends the wait. The run is safe.
                while self._reader.is_alive() and not self._is_hung(is_closing=True):
                    self._reader.join(0.05)
            self._log_urls()
            if self._reader.is_alive() or self._process.wait():
                self.warn("has not got all of the run", self._error or "it does not answer")
            elif self._has_warned:
                log.info(f"{self.name} has caught up, and has all of the run.")

    def send(self, message: Message, file: Path | None = None) -> None:
        """Queue a message. `file` is the file that it names, if any."""
        if not self._process:
            self._start()
        if file:
            self._largest_file = max(self._largest_file, file.stat().st_size)
        self._lines.put(json.dumps(message).encode() + b"\n")

    def new_folder(self) -> Path:
        """Create a temporary folder for files to send, which lasts as long as the uploader."""
        folder = tempfile.TemporaryDirectory(prefix="canter-", ignore_cleanup_errors=True)
        return Path(self._cleanup.enter_context(folder))

    def check(self) -> None:
        """Log where new runs are, and warn if the tracker is down or hangs."""
        self._log_urls()
        # One failure may be a passing one, and the next try comes at once.
        if self._failures > 1 or self._is_hung(is_closing=False):
            self.warn("is not taking the run, and training goes on", self._error or "no answer")
        elif self._process and not self._reader.is_alive():
            self.warn("is not taking the run, and training goes on", "its client has crashed")

    def warn(self, problem: str, cause: str) -> None:
        """Log a warning, unless there has been one."""
        if not self._has_warned:
            self._has_warned = True
            cause = textwrap.shorten(without_credentials(cause), 300).rstrip(".")
            log.warning(f"{self.name} {problem}: {cause}.{self.advice}")

    def _log_urls(self) -> None:
        while not self._urls.empty():
            log.info(f"Tracked by {self.name}: {without_credentials(self._urls.get())}")

    def _is_hung(self, *, is_closing: bool) -> bool:
        limit = PATIENCE + self._largest_file / _BYTES_PER_SECOND
        if is_closing and self._failures and not self._has_opened:
            limit = min(limit, _SECONDS_AFTER_FAILURE)
        return (since := self._busy_since) is not None and time.monotonic() - since > limit

    def _start(self) -> None:
        kind = TRACKERS[self.name]
        path = json.dumps([entry for entry in sys.path if entry], default=str)
        self._process = process = start_group(
            [sys.executable, "-P", "-c", _PROGRAM, kind.run_class, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=kind.variables(),
        )
        self._busy_since = time.monotonic()
        self._reader = threading.Thread(target=self._read, args=(process,), daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, args=(process,), daemon=True).start()
        self._cleanup.callback(self._stop, process)

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        self._lines.put(None)
        with contextlib.suppress(OSError):
            kill_group(process)

    def _write(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin
        with contextlib.suppress(OSError, ValueError):  # The uploader has gone.
            for line in iter(self._lines.get, None):
                process.stdin.write(line)
                process.stdin.flush()

    def _read(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout:
            for status, text in map(json.loads, process.stdout):
                self._has_opened |= status == "opened"
                if status == "opened" and text:
                    self._urls.put(text)
                elif status == "failed":
                    self._failures, self._error = self._failures + 1, text
                elif status == "caught up":
                    self._failures, self._error = 0, ""
                self._busy_since = time.monotonic() if status == "busy" else None
