"""What surrounds a command's work: its imports, a new run folder, and the standard output."""

import contextlib
import ctypes
import functools
import gc
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from canter.core.errors import UsageError


@functools.cache
def freeze_imports() -> None:
    """Hide all that exists so far from the garbage collector. Only the first call does anything.

    Python would otherwise spend half a second at exit on taking JAX's modules apart. Call this
    before any of the user's code is imported, so that its objects are still finalised.
    """
    gc.freeze()
    gc.set_threshold(100_000)  # Tracing makes many objects too, and little garbage.


@contextlib.contextmanager
def new_run_folder(target: str) -> Iterator[Path]:
    """Create a folder in `runs/` named after `target`, and remove it afterwards if it is empty.

    The folder is created at once, so that runs which start together never pick the same name.
    """
    last = re.split(r"[/\\]", target)[-1]
    name = re.sub(r"[^\w.-]+", "-", re.sub(r"\.(py|ya?ml)\b", "", last)).strip("-.") or "run"
    for number in itertools.count(1):
        folder = Path("runs", f"{name}-{number}" if number > 1 else name)
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not os.path.lexists(folder):
                raise UsageError(f"cannot make {folder}: {error.strerror}. Give --out.") from None
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()


@contextlib.contextmanager
def results_only() -> Iterator[None]:
    """Redirect standard output to standard error, including what C code prints."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        # C's own buffer would otherwise empty at exit.
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)
        os.dup2(original, 1)
        os.close(original)
