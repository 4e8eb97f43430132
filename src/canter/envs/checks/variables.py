"""Finding the data that a user's code refers to, in order to notice when that data changes."""

import argparse
import contextlib
import functools
import inspect
import itertools
import operator
import sys
import sysconfig
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from canter.envs.building.registries import creator_of
from canter.envs.errors import attempt

ABSENT = object()
"""The value of a variable that has been deleted."""

_COLLECTIONS = (list, set, deque)
_SCALARS = (int, float, str, bytes, np.generic, type(None))
_MOST_ITEMS, _MOST_OBJECTS = 1000, 20_000
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_FRAMEWORKS = ("canter", "gymnasium", "pettingzoo", "builtins", "functools")


@dataclass(frozen=True, eq=False)
class Variable:
    """A place that holds one value of the user's, which can be read and written.

    It is a dict's entry, an attribute, a closure's cell, or a positional argument of a partial.
    """

    owner: Any
    key: Hashable

    @property
    def identity(self) -> Hashable:
        """A key that is equal for two `Variable`s that refer to the same storage."""
        return id(self.owner), self.key

    def read(self) -> Any:
        if isinstance(self.owner, CellType):
            with contextlib.suppress(ValueError):
                return self.owner.cell_contents
            return ABSENT
        if isinstance(self.owner, functools.partial):
            return dict(enumerate(self.owner.args))[self.key]  # type: ignore[index]
        entries = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return entries.get(self.key, ABSENT)

    def write(self, value: object) -> None:
        owner = self.owner
        if isinstance(owner, CellType):
            owner.cell_contents = value
        elif type(owner) is functools.partial:
            args = tuple(value if n == self.key else x for n, x in enumerate(owner.args))
            owner.__setstate__((owner.func, args, owner.keywords, vars(owner)))  # type: ignore[attr-defined]
        elif inspect.isclass(owner) and value is ABSENT:
            delattr(owner, str(self.key))
        elif inspect.isclass(owner):
            setattr(owner, str(self.key), value)
        elif value is ABSENT:
            owner.pop(self.key, None)
        else:
            owner[self.key] = value

    def holds(self, value: object) -> bool:
        """Whether the variable now has this `value`, from an earlier `read`."""
        return _is_same(self.read(), value)


class Contents(Variable):
    """All the items of a list, a set, a deque, an array or a pandas table. `read` copies them."""

    def read(self) -> Any:
        return self.owner.copy()

    def write(self, value: Any) -> None:
        owner = self.owner
        if isinstance(owner, np.ndarray):
            owner[...] = value
        elif _is_table(owner):
            owner.__init__(value.copy())
        else:
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(value)

    def holds(self, value: Any) -> bool:
        owner = self.owner
        if isinstance(owner, np.ndarray):
            return np.array_equal(owner, value, equal_nan=owner.dtype.kind in "fc")
        if _is_table(owner):
            return bool(owner.equals(value))
        if isinstance(owner, set):
            return bool(owner == value)
        return len(owner) == len(value) and (
            all(map(operator.is_, owner, value)) or all(map(_is_same, owner, value))
        )


def variables_of(roots: Iterable[object], most_bytes: int) -> dict[Hashable, Variable]:
    """Every variable reachable from `roots`: functions, classes, environments or data.

    The result is keyed by `Variable.identity`.
    The search follows the names in the user's code, and stays out of libraries. It includes arrays
    and tables up to `most_bytes` in all.
    """
    queue = deque(layer for root in roots for layer in _layers(root))
    packages = {_package_of(root) for root in queue}
    given = {id(root) for root in queue}
    seen: dict[int, object] = {}
    found: dict[Hashable, Variable] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if isinstance(value, _SCALARS) or id(value) in seen:
            continue
        seen[id(value)] = value  # Keeping the object keeps its id from being used again.
        if _is_env(value) and id(value) not in given:
            continue
        if isinstance(value, np.ndarray) or _is_table(value):
            if (size := _bytes_to_copy(value)) is not None and size <= most_bytes:
                most_bytes -= size
                found[id(value), None] = Contents(value, None)
            continue
        for part in _parts(value, packages):
            if isinstance(part, Variable):
                found[part.identity] = part
            if not isinstance(part, Contents):
                queue.append(part.read() if isinstance(part, Variable) else part)
    return found


def _parts(value: object, packages: set[str]) -> Iterator[object]:
    """Yield the `Variable`s that `value` holds, and the other objects to search from it."""
    if isinstance(value, dict):
        yield from (Variable(value, key) for key in itertools.islice(value, _MOST_ITEMS))
    elif isinstance(value, (*_COLLECTIONS, tuple)):
        yield from [] if isinstance(value, tuple) else [Contents(value, None)]
        yield from itertools.islice(value, _MOST_ITEMS)
    elif type(value) is functools.partial:
        yield from (value.func, value.keywords)
        yield from (Variable(value, index) for index in range(len(value.args)))
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, EnvSpec):
        yield _entry_point(value)
    elif isinstance(value, FunctionType):
        yield vars(value).get("__wrapped__")
        yield from _named_by(value, packages) if _is_own(value, packages) else ()
    elif inspect.isclass(value):
        if _is_own(value, packages):
            yield from value.__bases__
            yield vars(value).get("__init__")
            yield from (Variable(value, name) for name in vars(value) if not name.startswith("__"))
    elif not isinstance(value, ModuleType) and (
        isinstance(value, SimpleNamespace | argparse.Namespace)
        or _is_env(value)
        or _is_own(value, packages)
    ):
        yield from (type(value), getattr(value, "__dict__", None))


def _named_by(function: FunctionType, packages: set[str]) -> Iterator[object]:
    """The defaults, closure cells, globals and registered ids that a function's code refers to."""
    names = list(dict.fromkeys(names_in(function.__code__)))
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from (Variable(cell, None) for cell in function.__closure__ or ())
    yield from (gymnasium.registry[name] for name in names if name in gymnasium.registry)
    scopes = [function.__globals__]
    for scope in scopes:  # It grows by the user's modules, for names such as `config.WAGE`.
        for name in (name for name in names if name in scope and not name.startswith("__")):
            if not isinstance(value := scope[name], ModuleType):
                yield Variable(scope, name)
            elif _is_own(value, packages) and all(vars(value) is not known for known in scopes):
                scopes.append(vars(value))


def names_in(code: CodeType) -> Iterator[str]:
    """The global names, attribute names and strings in a function's code."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        else:  # The keys of a dict, and the names of keyword arguments, are kept as a tuple.
            parts = constant if isinstance(constant, tuple) else (constant,)
            yield from (part for part in parts if isinstance(part, str))


def _entry_point(spec: EnvSpec) -> object:
    with attempt(f"Importing {spec.id}"):
        return creator_of(spec)
    return None


def _layers(root: object) -> list[object]:
    """Return `root` and, if it is an environment wrapper, every environment inside it.

    For an `EnvSpec`, returns only its entry point.
    """
    if isinstance(root, EnvSpec):
        return [_entry_point(root)]
    own = getattr(root, "__dict__", {}) if _is_env(root) else {}
    lanes = own["envs"][:1] if isinstance(own.get("envs"), list) else []
    inner = [x for x in (own.get("env"), own.get("aec_env"), *lanes) if _is_env(x)]
    return [root, *(layer for env in inner if env is not root for layer in _layers(env))]


def _is_env(value: object) -> bool:
    return hasattr(type(value), "unwrapped")


def _is_table(value: object) -> bool:
    return _package_of(type(value)) == "pandas" and type(value).__name__ in ("DataFrame", "Series")


def _bytes_to_copy(data: Any) -> int | None:
    """Return the bytes of an array or a table, or None if it is not to be copied.

    Object arrays, read-only arrays and memory-mapped arrays are not copied.
    """
    if not isinstance(data, np.ndarray):
        return int(data.size) * 8
    is_plain = not (data.dtype.hasobject or isinstance(data, np.memmap))
    return data.nbytes if is_plain and data.flags.writeable else None


def _module_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    is_code = isinstance(value, FunctionType | type)
    return str((value if is_code else type(value)).__module__)


def _package_of(value: object) -> str:
    return _module_of(value).partition(".")[0]


def _is_own(value: object, packages: set[str]) -> bool:
    """Whether `value` is the user's code: from outside installed libraries, or from `packages`.

    `packages` are the top-level packages that define the environment.
    """
    package = _package_of(value)
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(_module_of(value)), "__file__", None) or ""
    return package in packages or not file.startswith(_LIBRARY_FOLDERS)


def _is_same(one: object, other: object) -> bool:
    if one is other:
        return True
    if isinstance(one, _SCALARS) and isinstance(other, _SCALARS):
        return bool(one == other)
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return not one.dtype.hasobject and np.array_equal(one, other)
    return False
