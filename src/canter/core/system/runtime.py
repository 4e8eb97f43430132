"""What Canter changes in JAX's configuration, and which devices it finds."""

import functools
import logging
import os

import jax
from jax._src import xla_bridge

from canter.core.errors import UsageError
from canter.core.system.compile_cache import enable_compile_cache

log = logging.getLogger(__name__)

_EXACT_GPU_FLAG = "--xla_gpu_deterministic_ops"
_OPTIMISATION = "xla_backend_optimization_level"


def configure_jax() -> None:
    """Apply Canter's JAX options and refuse 64-bit mode. Only the first call changes anything."""
    if jax.config.values["jax_enable_x64"]:
        raise UsageError("Canter computes in float32. Turn off JAX's jax_enable_x64 option.")
    _configure_once()


def has_jax_started() -> bool:
    """Whether JAX has made its backends, and XLA has thus read its environment variables."""
    return xla_bridge.backends_are_initialized()  # JAX has no public way to ask.


def quick_compiler() -> dict[str, int]:
    """Options for `jax.jit` that save a third of the time of compiling for a CPU.

    An update runs as fast with them, because its large products are calls to libraries. There are
    none on an accelerator, or if the user's `XLA_FLAGS` set the level of optimisation.
    """
    is_set = _OPTIMISATION in os.environ.get("XLA_FLAGS", "")
    return {} if is_set or jax.default_backend() != "cpu" else {_OPTIMISATION: 1}


def find_devices(name: str) -> list[jax.Device]:
    """The devices that a `device` setting names, across all ranks.

    `auto`, `cpu`, `cuda` or another JAX platform selects all of that platform's devices, and a name
    such as `cuda:1` selects one for each rank. In a single process inside `jax.default_device`,
    `auto` or that device's platform selects that device alone. Raises a `UsageError` if JAX has no
    such device.
    """
    configure_jax()
    platform, _, number = name.lower().partition(":")
    try:
        devices = jax.devices(None if platform == "auto" else platform)
        chosen = jax.config.values["jax_default_device"]
        if not number and isinstance(chosen, jax.Device) and jax.process_count() == 1:
            devices = [chosen] if platform == "auto" or chosen in devices else devices
        ranks = [[x for x in devices if x.process_index == n] for n in range(jax.process_count())]
        return [x for own in ranks for x in ([own[int(number)]] if number else own)]
    except (RuntimeError, ValueError, IndexError):
        found = ", ".join(dict.fromkeys([*map(str, jax.local_devices()), "cpu:0"]))
        raise UsageError(
            f"JAX has no device '{name}' here, only {found}. For an NVIDIA GPU on Linux or in WSL, "
            'install it with: pip install "jax[cuda]"'
        ) from None


@functools.cache
def _configure_once() -> None:
    # Canter waits for each call, so handing it to another thread only adds two wake-ups to every
    # tick. JAX reads this when it first uses the CPU, and ignores it afterwards.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # A GPU would otherwise round products to 10 bits, and so act unlike the exported policy.
    if jax.config.values["jax_default_matmul_precision"] is None:
        jax.config.update("jax_default_matmul_precision", "float32")
    _make_gpu_deterministic()
    enable_compile_cache()


def _make_gpu_deterministic() -> None:
    """Set XLA's flag for deterministic GPU kernels, unless the user has set that flag.

    Without the flag a GPU adds in any order, and picks kernels by timing them.
    """
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if _EXACT_GPU_FLAG in flags:
        return
    # If XLA_FLAGS does not start with `--`, XLA reads it as a file name, so nothing can be added.
    if (not flags or flags.startswith("--")) and not has_jax_started():
        os.environ["XLA_FLAGS"] = f"{flags} {_EXACT_GPU_FLAG}=true".strip()
    elif has_jax_started() and jax.default_backend() == "gpu":
        log.warning(
            "JAX started before Canter could make the GPU deterministic, so a resumed run will "
            f"round differently. Set XLA_FLAGS={_EXACT_GPU_FLAG}=true before using JAX."
        )
