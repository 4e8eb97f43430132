"""The run folder: which files are Canter's, and who may write them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from canter.core.errors import RunError, UsageError, for_caller, resume_hint
from canter.runs.checkpoints import Checkpoints
from canter.runs.files import remove_partial_files, replacing, writing
from canter.runs.metrics import EVENT_FILES, METRICS_FILE, read_rows
from canter.runs.yaml_files import read_yaml

VERSION = 1
"""Of the folder's layout and of `metrics.jsonl`. The other files carry their own."""


def folder_name(behaviour: str) -> str:
    """A game chooses its behaviours' names, so none may lead out of the run."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|\.$', "_", behaviour) or "_"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.agent = path / "agent.safetensors"
        self.best = path / "best.safetensors"
        self.result = path / "canter-result.json"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.videos = path / "videos"
        self._behaviours = path / "behaviours"
        self._marker = path / ".canter-run.json"
        self._lock = path / ".canter-lock"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """The run at `path`, or an error that says what is there instead."""
        folder = cls(path)
        if not path.is_dir():
            problem = "is a file" if path.exists() else "does not exist"
            raise UsageError(f"{path} {problem}. Give the folder of a run.")
        if not folder.config.exists() and (
            seed := min(path.glob("seed-*/config.yaml"), default=None)
        ):
            raise UsageError(f"{path} holds several seeds. Name one of them, as {seed.parent}.")
        if not folder.config.exists():
            raise UsageError(f"{path} is not a Canter run: it has no {folder.config.name}.")
        if (version := folder._version()) > VERSION:
            raise UsageError(
                f"{path} has format version {version}, and this Canter reads up to "
                f"version {VERSION}. Upgrade Canter to open it."
            )
        return folder

    def beside(self, behaviour: str) -> "RunFolder":
        """Where a scene's further behaviour has a run of its own. The first has this one."""
        return RunFolder(self._behaviours / folder_name(behaviour))

    @property
    def root(self) -> Path:
        """The run that it is, or that it is a further behaviour of."""
        above = RunFolder(self.path.parent.parent)
        is_further = self.path.parent == above._behaviours and above.config.exists()
        return above.path if is_further else self.path

    @property
    def others(self) -> dict[str, "RunFolder"]:
        """Those that there are, by the names of their folders."""
        found = sorted(self._behaviours.glob(f"*/{self.config.name}"))
        return {file.parent.name: RunFolder(file.parent) for file in found}

    @property
    def clips(self) -> dict[int, Path]:
        """The videos that this run wrote, by the step of their evaluation."""
        return {int(file.stem): file for file in self._clip_files()}

    def claim_clip(self, name: str) -> Path:
        """Note that the video of this name is the run's, and give its path."""
        file, names = self.videos / name, [clip.name for clip in self._clip_files()]
        if file.exists() and name not in names:
            raise RunError(f"{file} is in the way, and this run did not write it.")
        self._write_marker(self._read_marker() | {"clips": sorted({*names, name})})
        return file

    @property
    def holds_run(self) -> bool:
        """Whether starting a run here would remove anything."""
        return bool(self._taken())

    def check_free(self, *, force: bool) -> None:
        """Refuse to start a run here if that would overwrite something without leave."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Choose a folder for the run.")
        taken = self._taken()
        if taken and not self.is_run():
            raise UsageError(
                f"{self.path} is not a Canter run, yet it holds {taken[0]}, which a run would "
                "overwrite. Choose another folder."
            )
        if taken and not force:
            raise UsageError(
                f"{self.path} already holds a run. Continue it with `{resume_hint(self.path)}`, "
                f"replace it with {for_caller(command='--force', python='force=True')}, "
                "or choose another folder."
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
            remove_partial_files(self.videos)
            yield
        finally:
            lock.release()

    def begin(self) -> None:
        """Make this an empty run, removing an earlier run's files and no others."""
        self.clear()
        self._write_marker({"format": "run", "version": VERSION, "clips": []})

    def clear(self) -> None:
        """Remove the files that the run wrote. Call this only on a folder that is a run's."""
        for file in self._results_and_settings():
            with writing(file):
                file.unlink(missing_ok=True)
        self.checkpoints.prune(keep=0)
        for other in self.others.values():
            if other.is_run():
                other.clear()

    def write_config(self, text: str) -> None:
        with replacing(self.config) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def own_files(self) -> list[Path]:
        """Every file of this behaviour's run that Canter wrote, apart from the lock."""
        files = [*self._results_and_settings(), *self.checkpoints.files(), self._marker]
        return [file for file in files if file.exists()]

    def _taken(self) -> list[str]:
        taken = [file.name for file in self._results_and_settings() if file.exists()]
        taken += [f"behaviours/{name}" for name, other in self.others.items() if other.is_run()]
        return taken + [f"checkpoints/{step}" for step in self.checkpoints.steps()]

    def _results_and_settings(self) -> list[Path]:
        # The clips come first, since the settings and the metrics may be needed to find them.
        metrics = [self.path / METRICS_FILE, *self.path.glob(EVENT_FILES)]
        return [*self._clip_files(), self.config, self.result, self.agent, self.best, *metrics]

    def _clip_files(self) -> list[Path]:
        found = [x for x in self.videos.glob("*") if re.fullmatch(r"\d+\.(mp4|gif)", x.name)]
        names = self._read_marker().get("clips")
        if found and not isinstance(names, list):
            names = self._inferred_clip_names()
        return [file for file in found if file.name in (names or ())]

    def _inferred_clip_names(self) -> list[str]:
        """For a marker that lists none, as those of 0.1.0: one for each evaluation, if filmed."""
        with suppress(UsageError, LookupError, TypeError):
            suffix = read_yaml(self.config)[0]["evaluation"]["video"]
            rows = read_rows(self.path)
            return [f"{row['step']}.{suffix}" for row in rows if "eval/mean_return" in row]
        return []

    def is_run(self) -> bool:
        # Copying a folder with `*` leaves the hidden marker behind.
        return self._marker.exists() or any(self.path.glob(EVENT_FILES))

    def _version(self) -> int:
        version = self._read_marker().get("version")
        return version if isinstance(version, int) else VERSION

    def _read_marker(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._marker.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _write_marker(self, content: dict[str, Any]) -> None:
        with replacing(self._marker) as scratch:
            scratch.write_text(json.dumps(content))
