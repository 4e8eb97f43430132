"""Making every call of a user's factory function find the data that its first call found.

A constructor may pop keys from a dict that its factory refers to, convert units in place, or read
an iterator to its end. Such changes are undone before each further call, which then makes them
again. So the data ends up as the first instance left it. Counters, logs, caches and whatever the
factory varies by itself are left alone.
"""

import contextlib
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from numbers import Integral, Real
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import psutil

from canter.envs.checks.variables import ABSENT, Contents, Variable, variables_of
from canter.envs.errors import attempt

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class _Change:
    """A variable that the first call changed, with its values before and after that call."""

    variable: Variable
    before: Any
    after: Any
    keys_left: set[object]
    """If the variable was popped from a dict, the keys that remained."""
    is_argument: bool = False
    """Whether the second call passed the variable to a constructor."""
    is_by_constructor: bool = False
    """Whether the second call changed the variable while a constructor ran."""

    @property
    def began_blank(self) -> bool:
        """Whether the variable was empty, None or zero at first, as a log or a counter is."""
        before = self.before
        if isinstance(before, np.ndarray):
            return not before.any()
        is_empty = isinstance(before, Sized) and len(before) == 0
        return before is None or is_empty or (isinstance(before, Real) and before == 0)

    def spoils_later_calls(self, *, has_flag: bool) -> bool:
        """Whether this change has to be undone before each call. Valid only after the second call.

        `has_flag` is true if another variable looks like an "already done" flag, with which the
        user's code deliberately makes its change only once.
        """
        if self.began_blank:
            return False
        if self.after is ABSENT:  # A dict that loses a key at each call is a pool to draw from.
            return all(key in self.variable.owner for key in self.keys_left)
        if not self.is_by_constructor:
            if has_flag or not self.variable.holds(self.after):
                return False
            is_contents = isinstance(self.variable, Contents)
            return self.is_argument or (is_contents and len(self.after) < len(self.before))
        step = self._step()
        if not self.is_argument:
            is_data = isinstance(self.variable, Contents) or isinstance(self.after, Real)
            return is_data and step is None
        is_counter = isinstance(self.before, Integral) and step in (1, -1)
        is_pool = isinstance(self.variable, Contents) and step == -1
        return not (is_counter or is_pool)

    def _step(self) -> float | None:
        """Return how much each of the two calls changed a number, or a collection's length.

        Returns None if the two amounts differ or are zero, or if the variable has no such size.
        """
        values = self.before, self.after, self.variable.read()
        sizes = [len(x) if isinstance(self.variable, Contents) else x for x in values]
        if not all(isinstance(size, Real) for size in sizes):
            return None
        first, second = np.diff(np.array(sizes, float))
        return float(first) if first and math.isclose(first, second) else None


class Configuration:
    """Watches the data that one factory function refers to, and undoes harmful changes to it."""

    def __init__(self) -> None:
        self._calls = 0
        self._changes: list[_Change] = []
        self._used_up: list[tuple[Variable, list[object]]] = []
        """Each variable whose iterator the first call exhausted, with the items that it yielded."""

    def call(self, build: Callable[[], T], roots: list[object], label: str) -> T:
        """Return `build()`, after undoing the harmful changes that earlier calls made.

        `roots` are the function and the arguments that `build` uses, whose data is watched. `label`
        names the environment in the log. The second call may run `build` twice.
        """
        self._calls += 1
        if self._calls == 1:
            return self._first_call(build, roots)
        if self._calls == 2 and self._changes:
            if (env := self._second_call(build)) is not None:
                return env
            if self._changes:
                log.info(
                    f"Building {label} changes its configuration, so that is put back before "
                    "each further instance is built."
                )
        self._rewind()
        return build()

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Restore the original data inside a `with` block, so that the factory can be pickled."""
        present = [(change.variable, change.variable.read()) for change in self._changes]
        self._rewind()
        try:
            yield
        finally:
            for variable, value in present:
                variable.write(value)

    def restore(self) -> None:
        """Restore the original data after a run, so that another run can use the factory."""
        if self._calls > 1:  # Until the second call, a change may be a counter's.
            self._rewind()

    def _rewind(self) -> None:
        for change in self._changes:
            change.variable.write(change.before)
        for variable, items in self._used_up:
            variable.write(iter(items))

    def _first_call(self, build: Callable[[], T], roots: list[object]) -> T:
        """Return `build()`, and record the variables it changes and the iterators it exhausts."""
        variables = variables_of(roots, psutil.virtual_memory().available // 4).values()
        values = [(variable, variable.read()) for variable in variables]
        recorders = [(variable, _Recorder(x)) for variable, x in values if _is_plain_iterator(x)]
        for variable, recorder in recorders:
            variable.write(recorder)
        try:
            env = build()
        finally:
            for variable, recorder in recorders:
                if variable.read() is recorder:
                    variable.write(recorder.iterator)
                if (items := recorder.stop()) and recorder.has_ended:
                    self._used_up.append((variable, items))
        self._changes = [
            _Change(variable, value, variable.read(), _keys_left(variable))
            for variable, value in values
            if value is not ABSENT and not variable.holds(value)
        ]
        return env

    def _second_call(self, build: Callable[[], T]) -> T | None:
        """Build a second instance, to find out which recorded changes would harm later calls.

        Only the harmful changes stay in `_changes`. Returns the instance if there are none.
        Otherwise it closes the instance and returns None. It also returns None if building fails.
        """
        changes, self._changes, env = self._changes, [], None
        self._rewind()
        # A failure that rewinding does not cure is raised by the next call.
        with attempt("Building a second instance"), _constructors_watched(changes):
            env = build()
        has_flag = any(x.began_blank and x.variable.holds(x.after) for x in changes)
        self._changes = [x for x in changes if x.spoils_later_calls(has_flag=has_flag)]
        if not self._changes:
            return env
        if close := getattr(env, "close", None):
            with attempt("Closing the discarded instance"):
                close()
        for change in changes:  # A counter is not to skip a value for the discarded instance.
            if not (change.began_blank and isinstance(change.variable, Contents)):
                change.variable.write(change.after)
        return None


def _keys_left(variable: Variable) -> set[object]:
    is_popped = isinstance(variable.owner, dict) and variable.key not in variable.owner
    return set(variable.owner) if is_popped else set()


@contextlib.contextmanager
def _constructors_watched(changes: list[_Change]) -> Iterator[None]:
    """Within this block, set `is_argument` and `is_by_constructor` on each of `changes`.

    A profile hook sees which variables are passed to an `__init__`, and which change while one
    runs. Nothing is set if a profiler is already active.
    """
    outermost: FrameType | None = None
    on_entry: list[object] = []

    def on_event(frame: FrameType, event: str, _: object) -> None:
        nonlocal outermost, on_entry
        if event == "call" and outermost is None and frame.f_code.co_name == "__init__":
            # Gymnasium's vector environments call factories from their constructors.
            if str(frame.f_globals.get("__name__")).startswith("gymnasium."):
                return
            outermost, on_entry = frame, [change.variable.read() for change in changes]
            code, names = frame.f_code, frame.f_locals
            arguments = [names[name] for name in code.co_varnames[1:] if name in names]
            handed = variables_of(arguments, sys.maxsize)
            for change in changes:
                change.is_argument |= change.variable.identity in handed
        elif event == "return" and frame is outermost:
            outermost = None
            for change, value in zip(changes, on_entry, strict=True):
                change.is_by_constructor |= not change.variable.holds(value)

    if sys.getprofile() is not None:  # A profiler cannot be put back once it is displaced.
        yield
        return
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


class _Recorder:
    """A proxy for an iterator, which records the items that it yields until `stop` is called."""

    def __init__(self, iterator: Iterator[object]) -> None:
        self.iterator, self.has_ended = iterator, False
        self._items: list[object] | None = []

    def __iter__(self) -> "_Recorder":
        return self

    def __next__(self) -> object:
        try:
            item = next(self.iterator)
        except StopIteration:
            self.has_ended = True
            raise
        if self._items is not None:
            self._items.append(item)
        return item

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "iterator"), name)

    def stop(self) -> list[object]:
        """Stop recording, and return the items that have been taken."""
        items, self._items = self._items or [], None
        return items


def _is_plain_iterator(value: object) -> bool:
    """Whether `value` only iterates, as a generator does. Files and the user's classes do more."""
    is_built_in = type(value).__module__ in ("builtins", "itertools", "_csv")
    return is_built_in and isinstance(value, Iterator)
