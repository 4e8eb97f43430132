"""JAX's persistent compile cache, in a folder whose size Canter limits."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

import jax
import platformdirs
from jax._src import compilation_cache as cache_internals
from jax.experimental.compilation_cache import compilation_cache

_MAX_BYTES = 2**30
_SECONDS_BETWEEN_TRIMS = 24 * 60 * 60


def enable_compile_cache() -> None:
    """Turn the cache on, in the user's cache folder unless JAX has been given another folder."""
    with contextlib.suppress(AttributeError):  # JAX has no public hook, and may drop this one.
        read = functools.partial(_read_or_remove, cache_internals.get_executable_and_time)
        cache_internals.get_executable_and_time = read  # type: ignore[assignment]
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = platformdirs.user_cache_path("canter") / "jax"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs some speed, and nothing else.
    with contextlib.suppress(OSError):  # Another process may be trimming too.
        trim(folder, _MAX_BYTES)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    # JAX decides at its first compilation whether there is a cache, and may have compiled already.
    compilation_cache.reset_cache()


def local_cache_folder() -> Path | None:
    """The compile cache's folder, or None if the cache is off or on another machine."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_on = folder and jax.config.values["jax_enable_compilation_cache"]
    return Path(folder) if is_on and "://" not in str(folder) else None


def _read_or_remove(
    read: Callable[..., tuple[object, object]], key: str, *arguments: object, **options: object
) -> tuple[object, object]:
    """Call JAX's cache reader `read`. If the cached file is damaged, delete it and return a miss.

    JAX then stores the program again. It writes cache files in place, so a kill or a full disk
    truncates one. JAX itself would warn of that file in every later run, and never overwrite it.
    """
    try:
        return read(key, *arguments, **options)
    except Exception:
        if (folder := local_cache_folder()) is None:
            raise  # Leave the errors of a remote cache to JAX.
        with contextlib.suppress(OSError):  # Windows refuses if another seed is still writing it.
            (folder / f"{key}-cache").unlink()
        return None, None


def trim(folder: Path, max_bytes: int) -> None:
    """At most once a day, remove the least recently read programs until the rest fit `max_bytes`.

    With JAX's own limit, each compilation would open every file in the folder.
    """
    stamp = folder / "trimmed"
    if stamp.exists() and time.time() - stamp.stat().st_mtime < _SECONDS_BETWEEN_TRIMS:
        return
    stamp.touch()
    files = (*folder.glob("*-cache"), *folder.glob("*-traced"))
    programs = {file: file.stat() for file in files}
    for file in sorted(programs, key=lambda file: -programs[file].st_atime):
        max_bytes -= programs[file].st_size
        if max_bytes < 0:
            file.unlink()
