"""A cache of traced programs, so that a second run does not trace what the first has compiled.

JAX's compile cache is keyed by the traced program, so it saves the compiling but not the tracing,
which takes longer than a small task takes to learn. This cache is keyed by all that tracing reads:
Canter's code, the libraries' versions, JAX's options, and the arguments' structure and shapes.

Canter cannot tell when a user's code has changed. So a program is always traced anew if its
arguments hold a user's class, or if a user has replaced one of Canter's functions. A change
that a program makes inside another library is not noticed.

Exporting a program for storage can change its rounding: JAX 0.12 splits each fused multiply-add.
So a program is exported even when it is not stored, and no result depends on the cache.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from types import FunctionType

import equinox as eqx
import jax
import jaxlib
import numpy as np

from canter.core.system.code_identity import UnknownCodeError, definitions, source_files
from canter.core.system.compile_cache import local_cache_folder
from canter.core.system.runtime import quick_compiler
from canter.core.trees import PyTree
from canter.native import convolution

_KNOWN_PACKAGES = {"canter", "builtins", "copyreg", "equinox", "jax", "jaxlib", "numpy"}
_DEBUGGING = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")
"""JAX's options that run a function's Python code, which a stored program would skip."""


@functools.cache
def cached_jit(function: Callable[..., PyTree], states: int = 0) -> Callable[..., PyTree]:
    """Like `jax.jit` for one device, but a program is traced once for all processes.

    The result must be called from Python, and not from inside another compiled function.

    `function` must be defined at the top of a module or class of Canter's, and returns a tuple. The
    first `states` arguments are donated, and the first `states` results are their new values, with
    the same structure. All other results are arrays, or plain dicts and tuples of arrays.

    JAX commits the results to their device, and compiles again when an argument becomes committed.
    So place the first states with `jax.device_put(state, device)`.
    """

    @functools.wraps(function)
    def traced(*arguments: PyTree) -> PyTree:
        structure: PyTree
        leaves, structure = jax.tree.flatten(arguments)
        of_states = structure.children()[:states]

        def flat(*leaves: jax.Array) -> PyTree:
            results = function(*structure.unflatten(leaves))
            return [x.flatten_up_to(results[n]) for n, x in enumerate(of_states)], results[states:]

        program = None
        # An exported program is for one platform. Beside an accelerator, a run may use the CPU too.
        if jax.default_backend() == "cpu" and not any(map(jax.config.values.get, _DEBUGGING)):
            file = _file_for(function, structure, repr([jax.typeof(leaf) for leaf in leaves]))
            # JAX cannot export all that a user may write, such as `jax.debug.print`. Any other
            # error is raised again by the plain call below.
            with contextlib.suppress(Exception):
                program = _read_or_trace(file, flat, leaves)
        if program is None:
            return function(*arguments)
        new_states, others = _call(program, leaves)
        return (*map(jax.tree.unflatten, of_states, new_states), *others)

    return jax.jit(traced, donate_argnums=tuple(range(states)), compiler_options=quick_compiler())


def _call(program: jax.export.Exported, leaves: list[jax.Array]) -> PyTree:
    """Call a stored program, without importing SciPy unless the program needs its LAPACK.

    JAX imports that for any program that names the CPU, which takes a tenth of a small run.
    """
    if b"lapack" not in program.mlir_module_serialized:
        unchecked = *program.disabled_safety_checks, jax.export.DisabledSafetyCheck.platform()
        program = dataclasses.replace(program, platforms=("any",), disabled_safety_checks=unchecked)
    return program.call(*leaves)


def _read_or_trace(
    file: Path | None, flat: Callable[..., PyTree], leaves: list[jax.Array]
) -> jax.export.Exported:
    """The program in `file`. If that is missing or damaged, `flat` is traced and stored there.

    Without a `file`, `flat` is traced and not stored.
    """
    size = hashlib.sha256().digest_size
    with contextlib.suppress(OSError):
        stored = file.read_bytes() if file else b""
        if stored[:size] == hashlib.sha256(stored[size:]).digest():
            return jax.export.deserialize(bytearray(stored[size:]))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in leaves]
    allowed = [jax.export.DisabledSafetyCheck.custom_call(convolution.TARGET)]
    program = jax.export.export(jax.jit(flat), disabled_checks=allowed)(*shapes).serialize()
    if file:
        with contextlib.suppress(OSError):  # A full or read-only disk only costs some speed.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(hashlib.sha256(program).digest() + program)
    # The first run compiles what later runs will read, so that they find it in the compile cache.
    return jax.export.deserialize(program)


def _file_for(function: Callable[..., PyTree], structure: object, shapes: str) -> Path | None:
    """The cache file of `function` for such arguments, or None if it must be traced anew."""
    if (folder := local_cache_folder()) is None:
        return None
    options = dict(jax.config.values)
    del options["jax_compilation_cache_dir"]
    versions = [library.__version__ for library in (jax, jaxlib, np, eqx)]
    name = function.__module__, function.__qualname__
    key = [name, structure, shapes, versions, repr(options), convolution.is_available()]
    try:
        _KeyPickler(text := io.BytesIO()).dump([key, source_files(), definitions()])
    except (UnknownCodeError, OSError, pickle.PicklingError, AttributeError, TypeError):
        return None
    return folder / f"{function.__name__}-{hashlib.sha256(text.getvalue()).hexdigest()}-traced"


class _KeyPickler(pickle.Pickler):
    """Writes equal values as equal bytes, and refuses users' classes. Nothing is ever unpickled."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # Otherwise the bytes depend on which equal objects are the same object.

    def persistent_id(self, value: object) -> object:
        if isinstance(value, set | frozenset):  # Their order differs between processes.
            return sorted(value)
        is_code = isinstance(value, type | FunctionType)
        if is_code and value.__module__.partition(".")[0] not in _KNOWN_PACKAGES:
            raise UnknownCodeError
        return None
