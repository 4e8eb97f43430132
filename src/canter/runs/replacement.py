"""Replaces a run, or a folder of seeds, so that a kill leaves either the old one or the new one.

The new run is written in a hidden folder inside the old one. The hidden folder's name tells how far
the replacement has come, so a later process can finish the work.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from canter.runs.files import PARTIAL_PREFIX, patiently, rename, writing
from canter.runs.folder import RunFolder
from canter.runs.seed_folder import SeedFolder


class Replacement:
    """Stages a new run inside the folder at `path`, and then swaps it for the old run.

    The caller must hold that folder's lock.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / f"{PARTIAL_PREFIX}run"
        """Where the new run is written. The next process to take the lock removes what is left."""
        self._clearing = path / ".canter-clearing"
        self._moving = path / ".canter-moving"

    def staged(self, folder: RunFolder) -> RunFolder:
        """The temporary folder in which to write the run that `commit` will move to `folder`.

        `folder` is `self.path` or lies below it.
        """
        return RunFolder(self.staging / folder.path.relative_to(self.path))

    def commit(self) -> None:
        """Remove the old run's own files, and move the new run's into their place."""
        self.finish()
        with writing(self.path):
            rename(self.staging, self._clearing)
        self.finish()

    def discard(self) -> None:
        """Remove the staged run, and leave the old one as it is."""
        shutil.rmtree(self.staging, ignore_errors=True)

    @property
    def is_under_way(self) -> bool:
        """Whether a `commit` has begun and not finished."""
        return self._clearing.exists() or self._moving.exists()

    def finish(self) -> None:
        """Do what is left of a `commit`. Each step can be repeated."""
        with writing(self.path):
            if self._clearing.exists():
                self._clear_old()
                rename(self._clearing, self._moving)
            if self._moving.exists():
                self._move_in()

    def _clear_old(self) -> None:
        SeedFolder(self.path).clear()
        for config in self._clearing.rglob(RunFolder(self.path).config.name):
            RunFolder(self.path / config.parent.relative_to(self._clearing)).clear()

    def _move_in(self) -> None:
        for file in [x for x in self._moving.rglob("*") if x.is_file()]:
            target = self.path / file.relative_to(self._moving)
            target.parent.mkdir(parents=True, exist_ok=True)
            # `move` copies if it cannot rename: `checkpoints` may be a link to another disk.
            patiently(shutil.move, file, target)
        patiently(shutil.rmtree, self._moving)


@contextmanager
def replacing_run(path: Path) -> Iterator[Replacement]:
    """Yield a `Replacement`, and commit it unless the block raises.

    The caller must hold the lock of `path`.
    """
    replacement = Replacement(path)
    try:
        yield replacement
        replacement.commit()
    finally:
        replacement.discard()


def finish_replacement(path: Path) -> None:
    """If a process was killed while it replaced the run at `path`, finish that replacement."""
    if (replacement := Replacement(path)).is_under_way:
        with RunFolder(path).locked():
            replacement.finish()
