"""The columns of a table that an agent was trained from, and their places in its spaces."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np
from pydantic import model_serializer, model_validator

from canter.core.errors import suggest
from canter.core.settings import Section, Values
from canter.core.spaces import Bounds, Leaf, Nest, Space


class Column(Section):
    """One column of observations or of actions. The field names are keys in stored files."""

    name: str
    shape: tuple[int, ...] = ()
    """The shape of one cell."""
    kind: Literal["box", "discrete"] = "box"
    dtype: Literal["float32", "float64", "int64", "uint8"] = "float32"
    low: Bounds = ()
    """As in `Leaf`, and empty for no bound. With words or levels, the bounds are their numbers'."""
    high: Bounds = ()
    words: tuple[str, ...] = ()
    """For a text column, the words that the discrete values stand for, from 0."""
    levels: tuple[float, ...] = ()
    """The same for a discrete action whose values are not consecutive whole numbers."""
    is_stated: bool = False
    """Whether the user gave the bounds or the words' order. Otherwise they come from the data."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def number_of(self, word: str) -> int:
        """The discrete value of `word`. Raises a `ValueError` if the column has no such word."""
        if len(found := places_of(word, self.words, plain_word)) != 1:
            raise ValueError(f"'{word:.60}' is not one of its words. {suggest(word, self.words)}")
        return found[0]

    @model_validator(mode="after")
    def _with_fitting_bounds(self) -> "Column":
        if self.kind == "discrete" and not (self.low and self.high):
            raise ValueError("should have bounds, since it is discrete")
        leaf_of([self], self.shape)  # For its errors.
        return self

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: Callable[["Column"], Values]) -> Values:
        fields = type(self).model_fields
        return {
            key: x for key, x in dump(self).items() if getattr(self, key) != fields[key].default
        }


class TableColumns(Section):
    """The columns that make up a behaviour's observation and action, in the user's order."""

    observation: tuple[Column, ...]
    action: tuple[Column, ...]

    def spaces(self) -> tuple[Space, Space]:
        """The observation and action spaces of an agent that has seen nothing but the table.

        An observation's plain numbers share one vector. Beside any other column, that vector is
        the entry `numbers` of a dict. Actions are one array if they are of one kind and have no
        words, and otherwise a dict with an entry for each column.
        """
        numbers = [x for x in self.observation if _is_plain(x)]
        entries = {x.name: leaf_of([x], x.shape) for x in self.observation if not _is_plain(x)}
        if numbers:
            key = "numbers"
            while places_of(key, list(entries)):
                key += "0"
            entries = {key: _vector(numbers)} | entries
        return _space("observation", entries), _space("action", _action_entries(self.action))

    def places(self, observation: Space, action: Space) -> Values:
        """Where each column lies in these spaces, and its words' numbers, as data for JSON."""
        found = {}
        for space, columns in ((observation, self.observation), (action, self.action)):
            for name, own in spread(space, columns).items():
                for column, start in zip(own, starts_of(own), strict=True):
                    place: Values = {"entry": name} | ({"index": start} if len(own) > 1 else {})
                    words = {word: number for number, word in enumerate(column.words)}
                    place |= {"words": words} if words else {}
                    place |= {"values": list(column.levels)} if column.levels else {}
                    found[column.name] = place
        return found


def leaf_of(columns: Sequence[Column], shape: tuple[int, ...]) -> Leaf:
    """The leaf of this `shape` whose elements are those of `columns`, which are of one kind."""

    def joined(bounds: Iterable[Bounds]) -> Bounds:
        each = [np.broadcast_to(x, c.size) for x, c in zip(bounds, columns, strict=True)]
        flat = np.concatenate(each)
        return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())

    low, high = [x.low or (-math.inf,) for x in columns], [x.high or (math.inf,) for x in columns]
    dtype = np.result_type(*(x.dtype for x in columns)).name
    if not any(x.levels for x in columns):
        return Leaf(columns[0].kind, shape, dtype, joined(low), joined(high))
    levels = tuple(values for column in columns for values in choices_of(column))
    last = tuple(len(values) - 1 for values in levels)
    return Leaf("discrete", shape, dtype, (0,), last, levels=levels)


def choices_of(column: Column) -> list[tuple[float, ...]]:
    """The values that each element of a discrete column can take."""
    if column.levels:
        return [column.levels] * column.size
    low, high = (np.broadcast_to(x, column.size).astype(int) for x in (column.low, column.high))
    return [
        tuple(map(float, range(least, most + 1))) for least, most in zip(low, high, strict=True)
    ]


def spread(space: Space, columns: Sequence[Column]) -> dict[str, list[Column]]:
    """Return the columns that fill each leaf of `space`, by leaf name.

    An entry of a dict that is named like a column of its size gets that column. The other leaves
    take the other columns in order. Raises a `ValueError` if the sizes do not add up.
    """
    rest, found = list(columns), {}
    for name, path in space.paths.items():
        named = places_of(".".join(map(str, path)), [x.name for x in rest])
        is_keyed = any(isinstance(key, str) for key in path)
        if is_keyed and len(named) == 1 and rest[named[0]].size == space.leaves[name].size:
            found[name] = [rest.pop(named[0])]
    for name, leaf in space.leaves.items():
        own = found.setdefault(name, [])
        while rest and sum(x.size for x in own) < leaf.size:
            own.append(rest.pop(0))
    sizes = {name: sum(x.size for x in own) for name, own in found.items()}
    if rest or any(sizes[name] != leaf.size for name, leaf in space.leaves.items()):
        shown = ", ".join(x.name + (str(list(x.shape)) if x.shape else "") for x in columns)
        held, needed = sum(x.size for x in columns), sum(x.size for x in space.leaves.values())
        problem = f"hold {held} value(s) where {needed} are needed"
        if held == needed:
            problem = "cannot be shared out whole among its entries"
        raise ValueError(f"the columns {shown} {problem}, for {space}")
    return {name: found[name] for name in space.leaves}


def starts_of(columns: Sequence[Column]) -> list[int]:
    """The index of each column's first element, when `columns` are laid end to end."""
    return np.cumsum([0, *(x.size for x in columns)])[:-1].tolist()


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column's name without letter case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


@functools.lru_cache(maxsize=4096)
def plain_word(word: str) -> str:
    """A cell's text without letter case, extra spaces, control characters and a final stop."""
    visible = "".join(x if x.isprintable() else " " for x in unicodedata.normalize("NFKC", word))
    return " ".join(visible.casefold().split()).removesuffix(".")


def places_of(
    wanted: str, options: Sequence[str], plain: Callable[[str], str] = plain_name
) -> list[int]:
    """The indices of the options that equal `wanted`, or else of those that do in `plain` form."""
    exact = [index for index, option in enumerate(options) if option == wanted]
    return exact or [n for n, option in enumerate(options) if plain(option) == plain(wanted)]


def word_for(number: float) -> str:
    """The word by which a number is known in a column of words, such as "3" for 3.0."""
    return str(int(number)) if float(number).is_integer() else f"{number:.7g}"


def _is_plain(column: Column) -> bool:
    return column.kind == "box" and len(column.shape) < 2 and column.dtype != "uint8"


def _vector(columns: Sequence[Column]) -> Leaf:
    return leaf_of(columns, (sum(x.size for x in columns),))


def _action_entries(columns: Sequence[Column]) -> dict[str, Leaf]:
    first = columns[0]
    if len(columns) == 1 and (first.shape or first.kind == "discrete"):
        return {first.name: leaf_of(columns, first.shape)}
    if all(x.kind == first.kind and not x.words for x in columns):
        return {first.name: _vector(columns)}
    return {x.name: leaf_of([x], x.shape) for x in columns}


def _space(name: str, entries: dict[str, Leaf]) -> Space:
    is_single = len(entries) == 1
    return Space(
        name, next(iter(entries.values())) if is_single else Nest("dict", (*entries.items(),))
    )
