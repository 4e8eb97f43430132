"""References to a user's code: `file.py:name` and `package.module:name`."""

import importlib
import importlib.util
import inspect
import os
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from canter.core.errors import SettingError, suggest


def split_file_reference(reference: str) -> tuple[Path, str] | None:
    """The path and the name of `file.py:name`, or None for any other text."""
    file, _, name = reference.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else None


def reference_to(target: object) -> str | None:
    """Return the `module:name` or `file.py:name` by which another process can import `target`.

    Returns None if the function or class is not at the top level of a module, or is in `__main__`.
    """
    module = inspect.getmodule(target)
    name = getattr(target, "__qualname__", "")
    # Importing a script that has no `__main__` guard would run it again.
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not target:
        return None
    if module.__package__ or not module.__file__:
        return f"{module.__name__}:{name}"
    return f"{Path(module.__file__).resolve()}:{name}"


def resolve(reference: str, key: str) -> Any:
    """Import and return the object that a reference names.

    Raises a `SettingError` for the setting `key` if there is no such object.
    """
    home, _, name = reference.rpartition(":")
    module = load_file(Path(home), key) if home.endswith(".py") else import_named(home, key)
    if not hasattr(module, name):
        public = [
            other
            for other, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise SettingError(key, f"{home} defines no '{name}'. {suggest(name, public)}")
    return getattr(module, name)


def import_named(module: str, key: str) -> ModuleType:
    """Import a module by name. Raises a `SettingError` for the setting `key` if it is missing."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise SettingError(
            key, f"there is no module '{module}'. Install it, or name a file as in `file.py:name`."
        ) from None


def load_file(path: Path, key: str) -> ModuleType:
    """Import a Python file once. Raises a `SettingError` for the setting `key` if it is absent."""
    path = path.resolve()
    if not path.is_file():
        others = [other.name for other in path.parent.glob("*.py")]
        hint = f" {suggest(path.name, others)}" if others else ""
        raise SettingError(key, f"there is no file {path}.{hint}")
    # The checksum keeps apart two projects' `env.py`, and a user's `random.py` from Python's.
    unique = f"{path.stem.replace('.', '_')}_{zlib.crc32(os.fsencode(path)):08x}"
    for name in (path.stem, unique):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
    spec = importlib.util.spec_from_file_location(unique, path)
    if not (spec and spec.loader):
        raise SettingError(key, f"{path} is not a .py file.")
    module = sys.modules[unique] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # So that the file can import its neighbours.
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[unique]
        raise
    return module
