"""A run's checkpoints: `checkpoints/STEP/state.safetensors`, each present only when whole."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.runs.files import PARTIAL_PREFIX, remove_partial_files, replacing
from canter.runs.tensor_files import DamagedFileError, TensorFormat

log = logging.getLogger(__name__)

FORMAT = TensorFormat("checkpoint", version=1)
_FILE = "state.safetensors"
_DAMAGED = "damaged.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: dict[str, np.ndarray]
    body: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return [step for step in self._folders() if self._file(step).exists()]

    def save(self, step: int, tensors: Mapping[str, np.ndarray], body: Mapping[str, Any]) -> None:
        with replacing(self._file(step), with_folder=True) as scratch:
            FORMAT.write(scratch, tensors, body)

    def newest(self, wanted: Callable[[str], bool] = lambda name: True) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if the run never saved one."""
        damaged = []
        for step in reversed(self._folders()):
            try:
                checkpoint = Checkpoint(step, *FORMAT.read(self._file(step), wanted))
            except DamagedFileError as error:
                damaged.append(str(error))
                continue
            for problem in damaged:
                log.warning(f"{problem}. Skipping this damaged checkpoint for that of step {step}.")
            return checkpoint
        if damaged:
            raise UsageError(
                f"every checkpoint in {self.folder} is damaged. Restore one from a copy, or "
                "start a new run from this one's agent with --from.\n  " + "\n  ".join(damaged)
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints past `step`, so that they never displace whole ones."""
        for later in self.steps():
            if later > step:
                self._file(later).replace(self._file(later).with_name(_DAMAGED))

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep`, leaving any file that Canter did not write."""
        remove_partial_files(self.folder)
        whole = self.steps()
        for step in self._folders():
            if keep == 0 or (whole and step < whole[-keep:][0]):
                self._remove(step)
        remove_partial_files(self.folder)

    def _remove(self, step: int) -> None:
        folder = self._file(step).parent
        remove_partial_files(folder)
        if {entry.name for entry in folder.iterdir()} <= {_FILE, _DAMAGED}:
            # The rename hides it at once, so a kill cannot leave a checkpoint half removed.
            folder.replace(folder.with_name(f"{PARTIAL_PREFIX}old-{step}"))
            return
        for name in (_FILE, _DAMAGED):
            (folder / name).unlink(missing_ok=True)

    def _folders(self) -> list[int]:
        names = (entry.name for entry in self.folder.glob("*") if entry.is_dir())
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def _file(self, step: int) -> Path:
        return self.folder / str(step) / _FILE
