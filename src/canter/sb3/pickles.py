"""Reading a pickle as plain data, without importing or calling anything that it names."""

import io
import math
import pickletools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError

MAX_OPCODES = 500_000
"""A model's pickles hold a few thousand. Arrays count as a few each, whatever their size."""

_VALUES = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_DTYPE = re.compile(r"b1|[iu][1248]|f[248]")


@dataclass(eq=False, repr=False)
class Record:
    """Stands for a class or a function that a pickle names, or for the result of calling one.

    Records may share parts and form cycles, so they are never compared, hashed by value or printed.
    """

    name: str
    """The dotted name of the class or function. A persistent id is named `persistent`."""
    arguments: Any = ()
    state: Any = None
    """What would have been passed to the object's `__setstate__`."""
    entries: Any = None
    """What would have been set by key, as in an `OrderedDict`."""


def read_pickle(stream: io.BytesIO) -> Any:
    """Read the next pickle of `stream`, as numbers, text, bytes, containers and `Record`s.

    A set becomes a list, and a dict keeps only the keys that are text: hashing others can take
    unbounded time. Call this inside `blamed_on_file`.
    """
    machine = _Machine()
    with warnings.catch_warnings(action="ignore"):  # Of bad escapes in protocol 0's text.
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
            if count > MAX_OPCODES:
                raise ValueError(f"a pickle in it has over {MAX_OPCODES:,} instructions")
            machine.follow(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    """The stack machine that `pickletools` documents, with `Record`s in place of calls."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def follow(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                self._marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._marked()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._popped(1) if opcode == "APPEND" else self._marked()
                if not isinstance(stack[-1], Record):  # Nothing here needs a deque's items.
                    stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._popped(2) if opcode == "SETITEM" else self._marked()
                pairs = zip(items[::2], items[1::2], strict=True)
                if isinstance(target := stack[-1], Record):
                    target.entries = target.entries or {}
                    target = target.entries
                target.update((key, value) for key, value in pairs if isinstance(key, str))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                stack.append(self._new(opcode, argument))

    def _new(self, opcode: str, argument: Any) -> Any:
        """The value that `opcode` pushes."""
        match opcode:
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE" | "FROZENSET":
                return tuple(self._marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._popped(int(opcode[-1])))
            case "GLOBAL":
                return Record(argument.replace(" ", "."))
            case "STACK_GLOBAL":  # A long text could be repeated many times from the memo.
                return Record(".".join(part[:100] for part in self._popped(2)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                called, arguments, *_ = self._popped(3 if opcode == "NEWOBJ_EX" else 2)
                return Record(called.name, arguments)
            case "BINPERSID":
                return Record("persistent", self.stack.pop())
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if not _VALUES.fullmatch(opcode):
            raise ValueError(f"a pickle in it has the instruction {opcode}, which SB3 never writes")
        return argument

    def _popped(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        return self._popped(len(self.stack) - self._marks.pop())


def as_dict(value: Any) -> dict[str, Any]:
    """The entries of a pickled dict or `OrderedDict`."""
    entries = value.entries or {} if isinstance(value, Record) else value
    if not isinstance(entries, dict):
        raise ValueError("a dict is expected in a pickle, where there is something else")
    return entries


def as_shape(value: Any) -> tuple[int, ...]:
    """A pickled shape or strides, checked."""
    if len(value) > 8 or not all(type(size) is int and 0 <= size < 2**31 for size in value):
        raise ValueError("an array has an impossible shape")
    return tuple(value)


def as_dtype(value: Record) -> np.dtype:
    """A pickled NumPy dtype, which must be one of numbers."""
    if value.name != "numpy.dtype" or not _DTYPE.fullmatch(value.arguments[0]):
        raise ValueError("an array holds something other than numbers")
    return np.dtype((">" if value.state[1] == ">" else "<") + value.arguments[0])


def as_array(value: Any) -> np.ndarray:
    """A pickled number, or a NumPy array or scalar, as a view of the pickle's own bytes."""
    if isinstance(value, int | float):
        return np.array(value, np.float64 if isinstance(value, float) else np.int64)
    order: Any
    match value.name.rpartition(".")[2]:
        case "scalar":
            dtype, data = value.arguments
            return np.frombuffer(data, as_dtype(dtype)).reshape(())
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = value.state
            order, axes = "F" if is_fortran else "C", None
        case "_frombuffer":  # NumPy 2.3 added the axes, for a transposed array.
            data, dtype, shape, order, axes = (*value.arguments, None)[:5]
        case _:
            raise ValueError("an array is expected in a pickle, where there is something else")
    flat, shape = np.frombuffer(data, as_dtype(dtype)), as_shape(shape)
    if flat.size != math.prod(shape):
        raise ValueError("an array's size differs from its shape")
    array = flat.reshape(shape, order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(as_shape(axes))


@contextmanager
def blamed_on_file(path: Path, kind: str) -> Iterator[None]:
    """Turn the errors that unexpected content causes into a `UsageError` that names `path`.

    `kind` says what the file should have been.
    """
    try:
        yield
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(
            f"{path} is damaged, or is not {kind}: {reason:.200}. Copy it again, or save it again."
        ) from error
