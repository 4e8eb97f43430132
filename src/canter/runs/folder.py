"""The run folder: the paths of its files, its lock, and which files Canter may remove."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from canter.core.errors import RunError, UsageError, for_caller, resume_hint
from canter.core.settings import Values
from canter.runs.checkpoints import Checkpoints
from canter.runs.files import remove, remove_partial_files, replacing
from canter.runs.metrics import EVENT_FILES, METRICS_FILE, read_rows
from canter.runs.table_copies import copies_in, keep_copies
from canter.runs.yaml_files import read_yaml

VERSION = 1
"""The format version of the folder's layout and of `metrics.jsonl`. Other files have their own."""
_UNFIT_FOR_WINDOWS = re.compile(r"(?i)^(?=(con|prn|aux|nul|com\d|lpt\d) *(\.|$))| $")
"""Where Windows needs a `_`: before a device's name such as `aux`, or for a final space."""


def folder_name(behaviour: str) -> str:
    """A safe folder name for a behaviour, whose name comes from a game and may hold `/` or `..`."""
    name = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|\.$', "_", behaviour) or "_"
    return _UNFIT_FOR_WINDOWS.sub("_", name) if sys.platform == "win32" else name


class RunFolder:
    """The folder of one run. Creating this object does not touch the disk.

    In a multi-agent run the first behaviour uses the folder itself, and each other behaviour has a
    `RunFolder` of its own under `behaviours/`.
    """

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
        """Open the run at `path`, or raise a `UsageError` that says what is there instead."""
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
        """The sub-folder for `behaviour`, which is not the first behaviour of this run."""
        return RunFolder(self._behaviours / folder_name(behaviour))

    @property
    def root(self) -> Path:
        """The whole run's path: `path`, or the enclosing run's if this is under `behaviours/`."""
        above = RunFolder(self.path.parent.parent)
        is_further = self.path.parent == above._behaviours and above.config.exists()
        return above.path if is_further else self.path

    @property
    def others(self) -> dict[str, "RunFolder"]:
        """The existing sub-folders of the behaviours after the first, by folder name."""
        found = sorted(self._behaviours.glob(f"*/{self.config.name}"))
        return {file.parent.name: RunFolder(file.parent) for file in found}

    @property
    def clips(self) -> dict[int, Path]:
        """The videos that this run wrote, by the step of their evaluation."""
        return {int(file.stem): file for file in self._clip_files()}

    def claim_clip(self, name: str) -> Path:
        """Record that this run owns the video file `name`, and return the path to write.

        Raises a `RunError` if the file exists and this run did not write it.
        """
        file, names = self.videos / name, [clip.name for clip in self._clip_files()]
        if file.exists() and name not in names:
            raise RunError(f"{file} is in the way, and this run did not write it.")
        self._write_marker(self._read_marker() | {"clips": sorted({*names, name})})
        return file

    @property
    def tracked_id(self) -> str:
        """The id under which trackers know this run, or "" if it has never been tracked."""
        return str(self._read_marker().get("tracked_id", ""))

    def write_tracked_id(self, tracked_id: str) -> None:
        self._write_marker(self._read_marker() | {"tracked_id": tracked_id})

    @property
    def holds_run(self) -> bool:
        """Whether starting a run here would remove anything."""
        return bool(self._taken())

    def check_free(self, *, force: bool) -> None:
        """Raise a `UsageError` if a new run here would overwrite files.

        `force` allows an earlier run to be replaced, but never files that Canter did not write.
        """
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
        """Hold the folder's write lock. The system frees the lock however this process ends."""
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
        """Start an empty run here, removing an earlier run's files and no others."""
        self.clear()
        self._write_marker({"format": "run", "version": VERSION, "clips": []})

    def clear(self) -> None:
        """Remove the files that the run wrote. Call this only on a folder that holds a run."""
        for file in self._results_and_settings():
            remove(file)
        self.checkpoints.clear()
        for other in self.others.values():
            if other.is_run():
                other.clear()

    def write_config(self, text: str, tables: Iterable[Path] = ()) -> None:
        """Write `config.yaml`, after the copies of Python `tables` that it names."""
        keep_copies(tables, self.path)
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
        # Videos are removed first, since the settings and metrics may be needed to find them.
        metrics = [self.path / METRICS_FILE, *self.path.glob(EVENT_FILES)]
        tables = copies_in(self.path) if self.is_run() else []  # A search's folder has them too.
        results = [self.result, self.agent, self.best, *metrics]
        return [*self._clip_files(), self.config, *tables, *results]

    def _clip_files(self) -> list[Path]:
        found = [x for x in self.videos.glob("*") if re.fullmatch(r"\d+\.(mp4|gif)", x.name)]
        names = self._read_marker().get("clips")
        if found and not isinstance(names, list):
            names = self._inferred_clip_names()
        return [file for file in found if file.name in (names or ())]

    def _inferred_clip_names(self) -> list[str]:
        """Infer the video names from the evaluation steps, since 0.1.0 did not record them."""
        with suppress(UsageError, LookupError, TypeError):
            suffix = read_yaml(self.config)[0]["evaluation"]["video"]
            rows = read_rows(self.path)
            return [f"{row['step']}.{suffix}" for row in rows if "eval/mean_return" in row]
        return []

    def is_run(self) -> bool:
        """Whether Canter has started a run in this folder."""
        # Copying a folder with `*` leaves the hidden marker behind.
        return self._marker.exists() or any(self.path.glob(EVENT_FILES))

    def _version(self) -> int:
        version = self._read_marker().get("version")
        return version if isinstance(version, int) else VERSION

    def _read_marker(self) -> Values:
        try:
            return dict(json.loads(self._marker.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _write_marker(self, content: Values) -> None:
        with replacing(self._marker) as scratch:
            scratch.write_text(json.dumps(content))
