"""Copying arguments and environment objects, so that each instance has its own."""

import copy
import functools
import inspect
import io
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

from canter.envs.errors import attempt

T = TypeVar("T")

LARGE_BYTES = 2**25
"""A larger array is a data set, of which a copy for each instance could fill the memory."""
_STREAMS = (Iterator, np.random.Generator, np.random.RandomState, random.Random)
"""Copies of these would give every instance the same sequence of values."""


def own_copy(value: Any, *, copies_objects: bool = True) -> Any:
    """Return a copy of a constructor's argument, so that instances cannot change each other's.

    Functions, random generators, iterators, environments, large arrays and whatever cannot be
    copied are returned as they are. If `copies_objects` is false, only dicts, lists, tuples and
    arrays are copied.
    """
    again = functools.partial(own_copy, copies_objects=copies_objects)
    if type(value) is dict:
        return {key: again(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(again, value))
    if isinstance(value, np.ndarray):
        return value.copy() if value.nbytes <= LARGE_BYTES else value
    is_shared = (
        inspect.isroutine(value) or isinstance(value, _STREAMS) or hasattr(value, "unwrapped")
    )
    if copies_objects and not is_shared:
        with attempt(f"Copying a {type(value).__name__} argument"):
            return copy.deepcopy(value)
    return value


def with_own_arguments(function: Callable[..., T], *, copies_objects: bool) -> Callable[..., T]:
    """Return a `functools.partial` with its arguments copied, or any other function unchanged."""
    if type(function) is not functools.partial:
        return function
    args, keywords = own_copy((function.args, function.keywords), copies_objects=copies_objects)
    return functools.partial(function.func, *args, **keywords)


def copy_of(env: T) -> T:
    """A deep copy of an environment object.

    Gymnasium copies a MuJoCo environment by running its constructor again, which loses whatever
    was changed since. Here its attributes are copied, unless one of them forbids that.
    """
    if _is_mujoco(base := getattr(env, "unwrapped", None)):
        with attempt("Copying a MuJoCo environment's attributes"):
            clone: object = object.__new__(type(base))
            memo = {id(base): clone}
            vars(clone).update(copy.deepcopy(vars(base), memo))
            return copy.deepcopy(env, memo)
    return copy.deepcopy(env)


def copies_exactly(base: object) -> bool:
    """Whether `copy_of` and `pickled` are known to keep every attribute of `base`.

    `base` is an unwrapped environment.
    """
    if _is_mujoco(base):
        with attempt("Copying a MuJoCo environment's attributes"):
            return bool(copy.deepcopy(vars(base)))
    return not isinstance(base, EzPickle)


def pickled(value: object) -> bytes:
    """Serialise `value` for a worker. MuJoCo environments keep their attributes: see `copy_of`."""
    with attempt("Pickling with MuJoCo's attributes"), io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()
    return cloudpickle.dumps(value)


class _Pickler(cloudpickle.Pickler):
    """Pickles a MuJoCo environment by its attributes, and not by its constructor's arguments."""

    def reducer_override(self, obj: object) -> object:
        if _is_mujoco(obj):
            return object.__new__, (type(obj),), vars(obj), None, None, _set_attributes
        return super().reducer_override(obj)


def _set_attributes(env: object, attributes: dict[str, object]) -> None:
    vars(env).update(attributes)


def _is_mujoco(env: object) -> bool:
    # Only MuJoCo's attributes are safe to copy: another simulator may hold a handle as a number.
    model = getattr(env, "model", None) if isinstance(env, EzPickle) else None
    return type(model).__name__ == "MjModel"
