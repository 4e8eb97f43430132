"""The run folder: which files are Canter's, and who may write them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from canter.core.errors import UsageError
from canter.runs.checkpoints import Checkpoints
from canter.runs.files import remove_partial_files, replacing, writing
from canter.runs.metrics import EVENT_FILES, METRICS_FILE

VERSION = 1
"""Of the folder's layout and of `metrics.jsonl`. The other files carry their own."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.agent = path / "agent.safetensors"
        self.best = path / "best.safetensors"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._marker = path / ".canter-run.json"
        self._lock = path / ".canter-lock"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """The run at `path`, or an error that says what is there instead."""
        folder = cls(path)
        if not path.is_dir():
            problem = "is a file" if path.exists() else "does not exist"
            raise UsageError(f"{path} {problem}. Give the folder that `canter train` wrote.")
        if not folder.config.exists():
            raise UsageError(f"{path} is not a Canter run: it has no {folder.config.name}.")
        if (version := folder._version()) > VERSION:
            raise UsageError(
                f"{path} has format version {version}, and this Canter reads up to "
                f"version {VERSION}. Upgrade Canter to open it."
            )
        return folder

    def check_free(self, *, force: bool) -> None:
        """Refuse to start a run here if that would overwrite something without leave."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Choose a folder for the run.")
        taken = [file.name for file in self._own_files() if file.exists()]
        taken += [f"checkpoints/{step}" for step in self.checkpoints.steps()]
        if taken and not self._is_run():
            raise UsageError(
                f"{self.path} is not a Canter run, yet it holds {taken[0]}, which a run would "
                "overwrite. Choose another folder."
            )
        if taken and not force:
            raise UsageError(
                f"{self.path} already holds a run. Continue it with `canter resume {self.path}`, "
                "replace it with --force, or choose another folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the run's only writer. The system frees the lock however this process ends."""
        lock = filelock.FileLock(self._lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"another process is already writing {self.path}. "
                "Wait for it, stop it, or choose another folder."
            ) from None
        except OSError as error:
            raise UsageError(f"cannot write in {self.path}: {error.strerror}") from None
        try:
            remove_partial_files(self.path)
            yield
        finally:
            lock.release()

    def begin(self) -> None:
        """Make this an empty run, removing an earlier run's files and no others."""
        with replacing(self._marker) as scratch:
            scratch.write_text(json.dumps({"format": "run", "version": VERSION}))
        # The settings go first: without them, what a kill leaves behind cannot be resumed.
        for file in self._own_files():
            with writing(file):
                file.unlink(missing_ok=True)
        self.checkpoints.prune(keep=0)

    def write_config(self, text: str) -> None:
        with replacing(self.config) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def _own_files(self) -> list[Path]:
        metrics = [self.path / METRICS_FILE, *self.path.glob(EVENT_FILES)]
        return [self.config, self.agent, self.best, *metrics]

    def _is_run(self) -> bool:
        # Copying a folder with `*` leaves the hidden marker behind.
        return self._marker.exists() or any(self.path.glob(EVENT_FILES))

    def _version(self) -> int:
        try:
            return int(json.loads(self._marker.read_bytes())["version"])
        except (OSError, ValueError, LookupError, TypeError):
            return VERSION
