"""Optuna's storage of a search: a journal in the search's folder, or a database.

A database's URL may hold a password. So no file and no message has the URL, nor the text of the
database's errors, which may quote any part of it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from sqlalchemy.exc import SQLAlchemyError

from canter.core.errors import RunError, UsageError
from canter.runs.files import writing

JOURNAL = "journal.log"
_LOCK_SECONDS = 10
"""A lock that is held this long belongs to a process that was killed, and is broken."""


def open_storage(folder: Path | None, url: str | None) -> BaseStorage:
    """Open the database at `url`, or else the journal in `folder`, or else storage in memory."""
    if url is not None:
        return _open_database(url)
    if folder is None:
        return InMemoryStorage()
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with locked(journal := folder / JOURNAL), journal.open("ab+") as file:
            # A full disk or a power cut can leave half a line, which would spoil the next one too.
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
    try:
        return JournalStorage(JournalFileBackend(str(journal), _lock(journal)))
    except (ValueError, KeyError, TypeError, AssertionError):
        raise UsageError(f"{journal} is damaged. Start the search in another folder.") from None


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """Hold a lock on `file` that also works between machines that share its folder."""
    (lock := _lock(file)).acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn a failure of the storage inside this block into a `RunError` that holds no secret."""
    try:
        yield
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else type(error).__name__
        raise RunError(
            f"the search's storage has failed ({cause}). Once it works again, repeat the search "
            "to go on."
        ) from None


def _lock(file: Path) -> JournalFileOpenLock:
    return JournalFileOpenLock(str(file), _LOCK_SECONDS)  # A symbolic link needs rights on Windows.


def _open_database(url: str) -> BaseStorage:
    try:
        return RDBStorage(url, engine_kwargs={"pool_pre_ping": True})
    except ImportError as error:
        driver = getattr(error.__cause__, "name", None) or error.name
        problem = f"needs the driver {driver}, which is not installed. Install it with pip."
    except Exception as error:  # Each driver has errors of its own.
        problem = (
            f"cannot be opened ({type(error).__name__}). Check the server, the user and the "
            "password, and that the URL is like postgresql://USER@HOST/DATABASE or sqlite:///FILE."
        )
    raise UsageError(f"the search's storage {problem}")
