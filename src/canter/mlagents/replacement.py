"""`canter unity --force`: the old run is kept until the new run has saved an update.

The game's behaviours appear one by one, and write where ML-Agents' tools look. So the old run's
files wait in a hidden folder, whose name tells a later process what is left to do after a kill.
"""

import contextlib
import logging
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from canter.core.errors import UsageError
from canter.mlagents.results import ResultsFolder
from canter.runs.files import PARTIAL_PREFIX, patiently, remove_partial_files, rename, writing
from canter.runs.folder import RunFolder

log = logging.getLogger(__name__)

_WAITING = ".canter-old-run"
"""A folder with all of the old run's files. Any of Canter's files outside it are the new run's."""
_MOVING = ".canter-old-run-moving"
"""A folder with some of the old run's files. The rest are in their usual places."""


@contextlib.contextmanager
def keeping_old_results(results: ResultsFolder) -> Iterator[None]:
    """Set the old run aside during the block, and restore it unless the new run saves an update.

    The old run is also restored after a `UsageError`, which a behaviour that appears late can
    cause. The caller must hold the folder's lock.
    """
    path, is_mistaken = results.path, False
    try:
        if results.runs:
            _move(results.own_files(), path, path / _MOVING)
            with writing(path):
                rename(path / _MOVING, path / _WAITING)
        results.clear_status()
        yield
    except UsageError:
        is_mistaken = True
        raise
    finally:
        _settle(path, is_mistaken=is_mistaken)


def settle_old_results(path: Path) -> None:
    """Finish or undo a `--force` replacement at `path` whose process was killed.

    The new run is kept if it has saved an update. Otherwise the old run is restored.
    """
    if (path / _WAITING).exists() or (path / _MOVING).exists():
        with RunFolder(path).locked():
            _settle(path, is_mistaken=False)


def _settle(path: Path, *, is_mistaken: bool) -> None:
    with writing(path):
        if (path / _WAITING).exists():
            new = ResultsFolder(path)
            if new.has_updated and not is_mistaken:
                rename(path / _WAITING, path / f"{PARTIAL_PREFIX}old-run")
                remove_partial_files(path)
                return
            for file in new.own_files():
                patiently(file.unlink)
                _remove_empty_parents(file, path)
            rename(path / _WAITING, path / _MOVING)
        if (old := path / _MOVING).exists():
            _move([file for file in old.rglob("*") if file.is_file()], old, path)
            patiently(shutil.rmtree, old)
            log.warning(f"The new run did not get under way, so {path} still holds the old one.")


def _move(files: Iterable[Path], source: Path, target: Path) -> None:
    for file in files:
        moved = target / file.relative_to(source)
        with writing(file):
            moved.parent.mkdir(parents=True, exist_ok=True)
            patiently(shutil.move, file, moved)
            _remove_empty_parents(file, source)


def _remove_empty_parents(file: Path, root: Path) -> None:
    with contextlib.suppress(OSError):
        for parent in file.relative_to(root).parents[:-1]:
            (root / parent).rmdir()
