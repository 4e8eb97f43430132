"""Describes the code that this process runs as Canter, for the key of the trace cache."""

import functools
import os
import site
import sys
import sysconfig
from pathlib import Path
from types import FunctionType

import numpy as np

from canter.core.system.import_time import IMPORTED_AT

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
# On Windows, `site` also lists the environment's own folder, which may be the user's project.
_HOMES = tuple(
    f"{folder}{os.sep}"
    for folder in (_PACKAGE, *_LIBRARIES)
    if folder not in (sys.prefix, sys.base_prefix)
)
_MOST_DEPTH = 6
"""How far nested containers are followed. A generated module holds its own globals."""
_WRAPPED = {
    property: "fget",
    functools.cached_property: "func",
    functools.partial: "func",
    classmethod: "__func__",
    staticmethod: "__func__",
}
"""The attribute that holds the function, for wrappers that do not call it `__wrapped__`."""


class UnknownCodeError(Exception):
    """Some code cannot be described, so a stored program might not be the one that it traces."""


@functools.cache
def source_files() -> list[tuple[str, int, int]]:
    """The path, size and time of each of Canter's modules."""
    files = []
    for folder, _, names in os.walk(_PACKAGE):
        for name in (name for name in names if name.removesuffix(".py").isidentifier()):
            status = (file := Path(folder, name)).stat()
            if max(status.st_mtime, status.st_ctime) > IMPORTED_AT.timestamp():
                raise UnknownCodeError  # This process may be running the file's older text.
            files.append((str(file), status.st_size, status.st_mtime_ns))
    return sorted(files)


def definitions() -> str:
    """Describe the constants and functions of Canter's loaded modules, and of their classes.

    These differ from the files if a program has assigned to them, as an experiment or a test may.
    Raises an `UnknownCodeError` if one of them is a user's own function or class.
    """
    owners: list[object] = []
    modules = sys.modules.copy()  # This and the copies below, since another thread may import.
    for name in sorted(name for name in modules if name.startswith("canter.")):
        members = vars(module := modules[name]).copy().values()
        owners += [module, *(x for x in members if isinstance(x, type) and x.__module__ == name)]
    return repr([
        (name, _described(value))
        for owner in owners
        for name, value in vars(owner).copy().items()
        # Python and pydantic keep their own bookkeeping under such names.
        if not name.startswith("__") or isinstance(value, FunctionType)
    ])  # fmt: skip


def _described(value: object, depth: int = 0) -> object:
    """Plain data that changes when `value` does. Of most objects, only the class is described."""
    if value is None or isinstance(value, (int, float, str, bytes)):
        return value
    if isinstance(value, FunctionType):
        _check_is_installed(value.__globals__.get("__file__"))
        return value.__qualname__, _described(vars(value).get("__wrapped__"))
    if isinstance(value, type):
        if (package := value.__module__.partition(".")[0]) not in sys.stdlib_module_names:
            home = sys.modules.get(value.__module__)  # One inside a compiled module has no file.
            home = home if hasattr(home, "__file__") else sys.modules.get(package)
            _check_is_installed(getattr(home, "__file__", None))
        return value.__qualname__
    if isinstance(value, (tuple, list, dict)) and depth < _MOST_DEPTH:
        items = value.items() if isinstance(value, dict) else value
        return [_described(each, depth + 1) for each in items]
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    is_wrapper = type(value) in _WRAPPED or callable(value)
    inner = getattr(value, _WRAPPED.get(type(value), "__wrapped__"), None) if is_wrapper else None
    return type(value).__qualname__, _described(inner)


def _check_is_installed(file: str | None) -> None:
    """Raise an `UnknownCodeError` unless `file` is Canter's, Python's or an installed library's."""
    if not (file and file.startswith(_HOMES)):
        raise UnknownCodeError
