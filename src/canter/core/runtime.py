"""The two things that Canter changes in JAX's configuration. Neither changes any result."""

import functools
import os

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from canter.core.errors import UsageError

_MAX_BYTES = 2**30


def configure_jax() -> None:
    """Called before each piece of work; only the first call changes anything."""
    if jax.config.values["jax_enable_x64"]:
        raise UsageError("Canter computes in float32. Turn off JAX's jax_enable_x64 option.")
    _configure_once()


@functools.cache
def _configure_once() -> None:
    # Canter waits for each call, so handing it to another thread only adds two wake-ups to every
    # tick. JAX reads this when it first uses the CPU, and ignores it afterwards.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    _enable_compile_cache()


def _enable_compile_cache() -> None:
    """Use Canter's folder in the user's cache, unless JAX has been told to use another."""
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = platformdirs.user_cache_path("canter") / "jax"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs some speed, and nothing else.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
    # JAX decides at its first compilation whether there is a cache, which may be behind us.
    compilation_cache.reset_cache()
