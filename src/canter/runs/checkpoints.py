"""A run's checkpoints. Each is `checkpoints/STEP/state.safetensors`, and appears atomically.

In a distributed run that file is rank 0's, and each other rank has a `rank-K.safetensors` beside
it.
"""

import contextlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from canter.core.errors import UsageError, for_caller
from canter.core.settings import Values
from canter.runs.files import (
    PARTIAL_PREFIX,
    patiently,
    remove_partial_files,
    rename,
    replacing,
    writing,
)
from canter.runs.tensor_files import DamagedFileError, TensorFormat

log = logging.getLogger(__name__)

FORMAT = TensorFormat("checkpoint", version=2)
_FILE = "state.safetensors"
_DAMAGED = "damaged.safetensors"
_PART = "rank-{}.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """The content of one checkpoint: its step, its tensors by name, and its JSON `body`."""

    step: int
    tensors: dict[str, np.ndarray]
    body: Values


class Checkpoints:
    """Saves, finds and prunes the checkpoints in a run's `checkpoints` folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._staging = folder, folder / f"{PARTIAL_PREFIX}ranks"

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return [step for step in self._folders() if self._file(step).exists()]

    def files(self) -> list[Path]:
        """Every checkpoint file that Canter wrote, including damaged ones."""
        return [file for step in self._folders() for file in self._files_of(step)]

    def stage(self, rank: int, tensors: Mapping[str, np.ndarray]) -> None:
        """Write the tensors of a rank other than 0 to where rank 0's next `save` picks them up."""
        with replacing(self._staging / _PART.format(rank)) as scratch:
            FORMAT.write(scratch, tensors, {})

    def save(
        self,
        step: int,
        tensors: Mapping[str, np.ndarray],
        body: Mapping[str, object],
        ranks: int = 1,
    ) -> None:
        """Write the checkpoint of `step`. This is called on rank 0.

        `ranks` is the number of ranks, and each of the others must have called `stage` first.
        """
        file = self._file(step)
        with replacing(file, with_folder=True) as scratch:
            FORMAT.write(scratch, tensors, {**body, "parts": ranks})
            beside = file if file.parent.exists() else scratch
            for name in map(_PART.format, range(1, ranks)):
                rename(self._staging / name, beside.with_name(name))

    def newest(
        self,
        wanted: Callable[[str], bool] = lambda name: True,
        *,
        rank: int = 0,
        at_most: int | None = None,
    ) -> Checkpoint | None:
        """Read the newest undamaged checkpoint up to step `at_most`, or None if there is none.

        Only the tensors for whose names `wanted` returns true are read. They are the tensors of
        `rank`, or of rank 0 if the run had no such rank. A damaged checkpoint is skipped with a
        warning, and a `UsageError` is raised if every checkpoint is damaged.
        """
        damaged = []
        for step in (x for x in reversed(self._folders()) if at_most is None or x <= at_most):
            try:
                checkpoint = self._read(step, wanted, rank)
            except DamagedFileError as error:
                damaged.append(str(error))
                continue
            for problem in damaged:
                log.warning(f"{problem}. Skipping this damaged checkpoint for that of step {step}.")
            return checkpoint
        if damaged:
            hint = for_caller(command="--from", python="warm_start=")
            raise UsageError(
                f"every checkpoint in {self.folder} is damaged. Restore one from a copy, or "
                f"start a new run from this one's agent with {hint}.\n  " + "\n  ".join(damaged)
            )
        return None

    def newest_body(self) -> Values:
        """The JSON body of the newest checkpoint with a readable header, or {}. Reads no tensor."""
        for step in reversed(self.steps()):
            with contextlib.suppress(UsageError):
                return FORMAT.read(self._file(step), lambda name: False)[1]
        return {}

    def set_aside_after(self, step: int) -> None:
        """Mark the checkpoints after `step` as damaged, so that `prune` does not count them."""
        for later in self.steps():
            if later > step:
                with writing(file := self._file(later)):
                    rename(file, file.with_name(_DAMAGED))

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep` checkpoints. Files that Canter did not write stay.

        A checkpoint that cannot be removed, as on Windows while it is open, waits for a later call.
        """
        remove_partial_files(self.folder)
        whole = self.steps()
        for step in self._folders():
            if whole and step < whole[-keep:][0]:
                with contextlib.suppress(OSError):
                    self._remove(step)
        remove_partial_files(self.folder)

    def clear(self) -> None:
        """Remove every checkpoint. Raises a `RunError` if one cannot be removed."""
        remove_partial_files(self.folder)
        for step in self._folders():
            with writing(self._file(step).parent):
                patiently(self._remove, step)
        remove_partial_files(self.folder)

    def _read(self, step: int, wanted: Callable[[str], bool], rank: int) -> Checkpoint:
        file = self._file(step)
        if rank and rank < (body := FORMAT.read(file, lambda name: False)[1])["parts"]:
            return Checkpoint(
                step, FORMAT.read(file.with_name(_PART.format(rank)), wanted)[0], body
            )
        return Checkpoint(step, *FORMAT.read(file, wanted))

    def _remove(self, step: int) -> None:
        folder = self._file(step).parent
        remove_partial_files(folder)
        own = self._files_of(step)
        if set(folder.iterdir()) == set(own):
            # The rename hides it at once, so a kill cannot leave a checkpoint half removed.
            folder.replace(folder.with_name(f"{PARTIAL_PREFIX}old-{step}"))
            return
        for file in own:
            file.unlink()

    def _files_of(self, step: int) -> list[Path]:
        folder = self._file(step).parent
        return [file for name in (_FILE, _DAMAGED, _PART.format("*")) for file in folder.glob(name)]

    def _folders(self) -> list[int]:
        names = (entry.name for entry in self.folder.glob("*") if entry.is_dir())
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def _file(self, step: int) -> Path:
        return self.folder / str(step) / _FILE
