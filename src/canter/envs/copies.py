"""Copying arguments and environment objects, so that each instance has its own."""

import contextlib
import copy
import functools
import inspect
import io
import random
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

LARGE_BYTES = 2**25
"""A larger array is a data set, of which a copy for each instance could fill the memory."""
_STREAMS = (Iterator, np.random.Generator, np.random.RandomState, random.Random)
"""Copies of these would give every instance the same sequence of values."""


def own_copy(value: Any, *, of_objects: bool = True) -> Any:
    """An argument for one instance, which that instance may change without harm to the others.

    Functions, random generators, iterators, environments and whatever cannot be copied are passed
    as they are. So is a large array. Without `of_objects` only plain data is copied.
    """
    again = functools.partial(own_copy, of_objects=of_objects)
    if type(value) is dict:
        return {key: again(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(again, value))
    if isinstance(value, np.ndarray):
        return value.copy() if value.nbytes <= LARGE_BYTES else value
    is_shared = (
        inspect.isroutine(value) or isinstance(value, _STREAMS) or hasattr(value, "unwrapped")
    )
    if of_objects and not is_shared:
        with contextlib.suppress(Exception):
            return copy.deepcopy(value)
    return value


def with_own_arguments(function: Callable[..., Any], *, of_objects: bool) -> Callable[..., Any]:
    """A `functools.partial` with copies of the arguments in it. Other functions as given."""
    if type(function) is not functools.partial:
        return function
    args, keywords = own_copy((function.args, function.keywords), of_objects=of_objects)
    return functools.partial(function.func, *args, **keywords)


def copy_of(env: Any) -> Any:
    """A deep copy of an environment object.

    Gymnasium copies a MuJoCo environment by running its constructor again, which loses whatever
    was changed since. Here its attributes are copied, unless one of them forbids that.
    """
    if _is_mujoco(base := getattr(env, "unwrapped", None)):
        with contextlib.suppress(Exception):
            clone = object.__new__(type(base))
            memo = {id(base): clone}
            vars(clone).update(copy.deepcopy(vars(base), memo))
            return copy.deepcopy(env, memo)
    return copy.deepcopy(env)


def copies_exactly(base: Any) -> bool:
    """Whether `copy_of` and `pickled` are known to keep all attributes of this bare environment."""
    if not isinstance(base, EzPickle):
        return True
    try:
        return _is_mujoco(base) and bool(copy.deepcopy(vars(base)))
    except Exception:
        return False


def pickled(value: Any) -> bytes:
    """For a worker. A MuJoCo environment keeps its attributes, as in `copy_of`."""
    with contextlib.suppress(Exception), io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()
    return cloudpickle.dumps(value)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if _is_mujoco(obj):
            return object.__new__, (type(obj),), vars(obj), None, None, _set_attributes
        return super().reducer_override(obj)


def _set_attributes(env: Any, attributes: dict[str, Any]) -> None:
    vars(env).update(attributes)


def _is_mujoco(env: Any) -> bool:
    """Other simulators may hold a handle as a plain number, which a copy must not share."""
    model = getattr(env, "model", None) if isinstance(env, EzPickle) else None
    return type(model).__name__ == "MjModel"
