"""Fitting a table's columns to the leaves of a space, and reading a leaf's values from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.columns import Column, places_of, spread, starts_of
from canter.core.errors import SettingError
from canter.core.spaces import FINITE_LIMIT, Leaf, Space
from canter.demos.fitting import as_leaf, axis_order
from canter.demos.tables.cells import Cells
from canter.demos.tables.survey import Survey, is_within, word_numbers


@dataclass(frozen=True)
class LeafReader:
    """Reads one leaf of an observation or an action from the cells of its columns."""

    name: str
    leaf: Leaf
    columns: list[Column]
    """What the behaviour expects of the columns, such as the numbers of their words."""
    surveys: list[Survey]
    has_firm_bounds: bool
    """False if the bounds are only the range of another table, which this one may exceed."""

    def observation(self, cells: Mapping[int, Cells]) -> np.ndarray:
        """Return `stored_dtype[row, *leaf.shape]`, given a batch's cells by column."""
        leaf, recorded = self.leaf, self._recorded
        values = self._values(cells)
        if leaf.kind == "discrete":
            self._require(cells, self._are_choices(values), f"is not a value of {self._shown}.")
        elif not leaf.is_real and recorded.high != (1,):
            is_byte = values.dtype == np.uint8 or (values == np.clip(np.rint(values), 0, 255))
            self._require(cells, np.asarray(is_byte), f"is not a byte, as in {self._shown}.")
        elif values.dtype != np.uint8:
            fits = np.abs(values - np.array(leaf.offset or 0.0)) < FINITE_LIMIT
            self._require(cells, fits, "is too large to learn from. Scale the column.")
        return as_leaf(values.reshape(-1, *recorded.shape), recorded, leaf)

    def action(self, cells: Mapping[int, Cells]) -> np.ndarray:
        """Return `[row, leaf.size]`, in the environment's units."""
        values, leaf = self._values(cells), self.leaf
        if leaf.kind == "discrete":
            self._require(cells, self._are_choices(values), f"is not a choice of {self._shown}.")
            return values
        problem = f"is outside {self._shown}. Log the actions in these units, and within bounds."
        bounds = leaf.bounds if self.has_firm_bounds else (-np.inf, np.inf)
        low, high = np.clip(bounds, -FINITE_LIMIT, FINITE_LIMIT)
        self._require(cells, is_within(values, low, high), problem)
        values = np.clip(values, low, high)
        return values.astype(np.float32) if leaf.dtype == "float32" else values

    @property
    def _shown(self) -> str:
        return f"the {self.name}, which is {self.leaf}"

    @property
    def _recorded(self) -> Leaf:
        """The leaf as the table holds it. An image may differ in its axes' order and its scale."""
        leaf, first = self.leaf.unshrunk, self.surveys[0]
        if len(self.surveys) > 1 or len(first.shape) < 2 or leaf.kind != "box":
            return leaf
        high = (255,) if first.holds_bytes else leaf.high
        if not (leaf.is_real or first.is_whole) and first.low.min() >= 0 and first.high.max() <= 1:
            high = (1,)
        shape = first.shape if axis_order(first.shape, leaf.shape) else leaf.shape
        return replace(leaf, shape=shape, high=high, offset=())

    def _values(self, cells: Mapping[int, Cells]) -> np.ndarray:
        parts = [
            word_numbers(cells[x.place], column) if column.words else cells[x.place].numbers()
            for column, x in zip(self.columns, self.surveys, strict=True)
        ]
        is_bytes = all(part.dtype == np.uint8 for part in parts)
        flat = [part.reshape(len(part), -1) for part in parts]
        return np.hstack(flat, dtype=np.uint8 if is_bytes else np.float64)

    def _are_choices(self, values: np.ndarray) -> np.ndarray:
        if self.leaf.levels:
            return self.leaf.level_numbers(values) >= 0
        low, high = self.leaf.bounds
        return (values >= low) & (values <= high) & (values % 1 == 0)

    def _require(self, cells: Mapping[int, Cells], fits: np.ndarray, problem: str) -> None:
        """Raise the error of the first column in which `fits[row, leaf.size]` is false."""
        if not fits.all():
            parts = np.split(fits, starts_of(self.columns)[1:], axis=1)
            for survey, part in zip(self.surveys, parts, strict=True):
                cells[survey.place].require(part, problem)


def leaf_readers(behaviour: Behaviour, key: str, surveys: Sequence[Survey]) -> list[LeafReader]:
    """Return a reader for each leaf of the behaviour's `observation` or `action`, as `key` says.

    Raises a `SettingError` if the surveyed columns do not fit that space.
    """
    space: Space = getattr(behaviour, key)
    known = getattr(behaviour.columns, key) if behaviour.columns else ()
    try:
        pairs = _paired(known, surveys)
        shares = spread(space, list(pairs))
        for name, columns in shares.items():
            _check_leaf(name, space.leaves[name], {x: pairs[x] for x in columns})
    except ValueError as error:
        raise SettingError(f"data.{key}", f"{error}.") from None
    is_firm = not known or all(column.is_stated for column in known)
    return [
        LeafReader(name, space.leaves[name], own, [pairs[x] for x in own], is_firm)
        for name, own in shares.items()
        if own
    ]


def _paired(known: Sequence[Column], surveys: Sequence[Survey]) -> dict[Column, Survey]:
    """Pair the columns that an agent knows with a table's: by name, and the rest in order.

    If it knows none, or only numbers that are grouped otherwise, the table's own stand for them.
    """
    if len(known) == len(surveys):
        rest, named = list(surveys), {}
        for column in known:
            if len(found := places_of(column.name, [x.name for x in rest])) == 1:
                named[column] = rest.pop(found[0])
        pairs = {column: named.get(column) or rest.pop(0) for column in known}
        if all(column.size == math.prod(x.shape) for column, x in pairs.items()):
            return pairs
    if any(column.words for column in known):
        raise ValueError(f"the agent needs the columns {', '.join(x.name for x in known)}")
    return {
        Column(name=x.name, shape=x.shape, words=x.words * x.has_stated_words, is_stated=True): x
        for x in surveys
    }


def _check_leaf(name: str, leaf: Leaf, columns: Mapping[Column, Survey]) -> None:
    if leaf.ragged or leaf.words:
        raise ValueError(f"a table cannot hold the {name}, {leaf}. Leave it out with env.drop")
    for column, survey in columns.items():
        if survey.words and not column.words:
            fix = "List its words with data.words, in the order of their numbers there"
            raise ValueError(
                f"'{survey.name}' holds text, such as '{survey.words[0]}', and the {name} is "
                f"{leaf}. {fix if leaf.kind == 'discrete' else 'Name a column of numbers'}"
            )
        if column.words and leaf.kind == "discrete" and any(leaf.low):
            raise ValueError(f"words are numbered from 0, and the {name} is {leaf}. Log numbers")
        sides = [tuple(n for n in shape if n > 1) for shape in (survey.shape, leaf.given_shape)]
        is_same = sides[0] == sides[1] or axis_order(survey.shape, leaf.given_shape)
        if len(columns) == 1 and min(map(len, sides)) > 1 and not is_same:
            raise ValueError(f"'{survey.name}' has shape {survey.shape}, and the {name} is {leaf}")
