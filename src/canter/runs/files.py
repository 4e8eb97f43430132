"""Atomic writes: a kill, a power cut or a full disk leaves a file's old version intact."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from canter.core.errors import RunError

T = TypeVar("T")

PARTIAL_PREFIX = ".canter-partial-"
_PAUSES = (0.05, 0.2, 1, 2, 4, 8, 15) if sys.platform == "win32" else ()
"""The seconds between tries at a file that is in use."""
_LONGEST_WINDOWS_PATH = 247
"""The most characters in a folder's full path, unless long paths are turned on."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` inside this block into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        cause = str(error.strerror or error).rstrip(".")
        raise RunError(f"could not write {path}: {cause}. {_advice(error)}") from error


def _advice(error: OSError) -> str:
    if sys.platform == "win32" and isinstance(error, PermissionError):
        return "Close any program that has it open, and check that it can be written to."
    if sys.platform == "win32" and isinstance(error, FileNotFoundError):
        paths = [Path(name).absolute() for name in (error.filename, error.filename2) if name]
        if any(len(str(path)) > _LONGEST_WINDOWS_PATH for path in paths):
            return "The path is too long. Choose a shorter one, or turn on long paths in Windows."
    return "Check that the disk has room and can be written to."


@contextmanager
def replacing(path: Path, *, with_folder: bool = False) -> Iterator[Path]:
    """Yield a scratch path to write. After the block, the file is synced and renamed to `path`.

    With `with_folder`, a parent folder that does not exist yet appears in the same rename.
    """
    new_folder = with_folder and not path.parent.exists()
    target = path.parent if new_folder else path
    # A folder, because a library may leave temporary files of its own beside the one it writes.
    scratch = target.with_name(PARTIAL_PREFIX + target.name)
    try:
        with writing(path):
            scratch.mkdir(parents=True, exist_ok=True)
            yield scratch / path.name
            with patiently((scratch / path.name).open, "rb+") as file:
                sync(file.fileno())
            if new_folder:
                _sync_folder(scratch)
            rename(scratch if new_folder else scratch / path.name, target)
            _sync_folder(target.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def replacing_folder(
    path: Path, is_own: Callable[[Path], bool] = lambda entry: True
) -> Iterator[Path]:
    """Yield a scratch folder to fill. After the block, that folder replaces `path`.

    The old folder's files and sub-folders for which `is_own` returns false are copied into the new
    folder, and the rest are deleted.
    """
    scratch, is_new = path.with_name(PARTIAL_PREFIX + path.name), not path.parent.exists()
    try:
        with writing(path):
            restore_folder(path)
            remove_partial_files(path.parent)
            (scratch / "new").mkdir(parents=True)
            yield scratch / "new"
            if path.exists():
                _copy_entries([x for x in path.iterdir() if not is_own(x)], scratch / "new")
                rename(path, scratch / "old")
            rename(scratch / "new", path)
    finally:
        restore_folder(path)
        shutil.rmtree(scratch, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                path.parent.rmdir()


def restore_folder(path: Path) -> None:
    """Put the old folder back, if `replacing_folder` was stopped between its two renames."""
    old = path.with_name(PARTIAL_PREFIX + path.name) / "old"
    if old.exists() and not path.exists():
        rename(old, path)


def _copy_entries(entries: list[Path], folder: Path) -> None:
    for entry in entries:
        if entry.is_dir() and not entry.is_symlink():
            shutil.copytree(entry, folder / entry.name, symlinks=True)
        else:
            shutil.copy2(entry, folder / entry.name, follow_symlinks=False)


def remove_partial_files(folder: Path) -> None:
    """Delete the scratch folders that a process killed inside `replacing` left in `folder`."""
    for scratch in folder.glob(PARTIAL_PREFIX + "*"):
        shutil.rmtree(scratch, ignore_errors=True)


def rename(source: Path, target: Path) -> None:
    """Rename a file or a folder in one step, replacing any file at `target`."""
    patiently(source.replace, target)


def remove(file: Path) -> None:
    """Delete a file, if it exists. Raises a `RunError` if that fails."""
    with writing(file):
        patiently(lambda: file.unlink(missing_ok=True))


def patiently(change: Callable[..., T], *arguments: object) -> T:
    """Call a function that changes a file. On Windows, try for half a minute if it is refused.

    Windows refuses while another program has the file open, or any file inside a folder. Readers,
    virus scanners and backup programs do so all the time, and not for long.
    """
    for pause in _PAUSES:
        try:
            return change(*arguments)
        except PermissionError:
            time.sleep(pause)
    return change(*arguments)


def sync(descriptor: int) -> None:
    """Return once an open file's content would outlast a power cut."""
    if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's own cache.
        import fcntl

        with suppress(OSError):  # A network drive may lack this.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals renames by itself.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
