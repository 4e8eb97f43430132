"""Observations and actions by a table's column names, for an agent that was trained from one."""

from collections.abc import Container, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from canter.core.columns import Column, places_of, spread, word_for
from canter.core.spaces import Space, SpaceValue


class ColumnReader:
    """Converts rows of a table, and words, to the values of one space."""

    def __init__(
        self, space: Space, columns: Sequence[Column], ignoring: Container[str] = ()
    ) -> None:
        """The leaves that `ignoring` names are not read, and so their columns may be missing."""
        self._space, self._ignored = space, ignoring
        self._shares = {k: x for k, x in spread(space, columns).items() if k not in ignoring}
        self._columns = [x for x in columns if any(x in own for own in self._shares.values())]

    def __call__(self, value: Any, *, batched: bool) -> SpaceValue:
        """Return `value` in the form of the space, with numbers in place of words.

        `value` is in that form already, or has an entry for each column, as a dict, a DataFrame
        and a row of one do. Raises a `ValueError` for a missing column or an unknown word.
        """
        value = value._asdict() if hasattr(value, "_asdict") else value
        cells = self._cells(value) if hasattr(value, "keys") else None
        if cells is None:
            if len(self._shares) > 1 and not isinstance(value, Mapping | tuple):
                raise ValueError(f"the {self._space.name} should be a dict of {self._names}")
            parts = self._space.split(value, self._ignored)
            for name, own in self._shares.items():
                if len(own) == 1 and own[0].words:
                    parts[name] = _numbers(own[0], parts[name])
        else:
            parts = {name: self._joined(name, cells, batched) for name in self._shares}
        return self._space.join(dict.fromkeys(self._space.leaves) | parts, gap=0)

    def with_words(self, parts: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return a batch of values by leaf name, with words for the numbers of text columns."""
        words = {name: x[0].words for name, x in self._shares.items() if len(x) == 1}
        return {
            name: np.array(words[name], object)[x.astype(int)] if words.get(name) else x
            for name, x in parts.items()
        }

    @property
    def _names(self) -> str:
        return ", ".join(x.name for x in self._columns)

    def _cells(self, row: Any) -> dict[str, Any] | None:
        """The entries of `row` by column name, or None if it has the space's own keys instead."""
        keys = list(row.keys())
        names = list(map(str, keys))
        found = {x.name: places_of(x.name, names) for x in self._columns}
        if not (missing := [name for name, places in found.items() if len(places) != 1]):
            return {name: row[keys[places[0]]] for name, places in found.items()}
        if all(set(self._space.paths[name][:1]) & set(keys) for name in self._shares):
            return None
        raise ValueError(
            f"the {self._space.name} has no single entry '{missing[0]}'. It needs {self._names}"
        )

    def _joined(self, name: str, cells: Mapping[str, Any], batched: bool) -> np.ndarray:
        """The values of the leaf `name`, as `[*shape]` or with a leading batch axis."""
        parts = []
        for column in self._shares[name]:
            values = _numbers(column, cells[column.name])
            count = len(values) if batched and values.ndim else 1
            if values.size != count * column.size or (batched and not values.ndim):
                shape = ["batch"] * batched + list(map(str, column.shape))
                raise ValueError(
                    f"'{column.name}' has shape {list(values.shape)}, not [{', '.join(shape)}]"
                )
            parts.append(values.reshape(count, column.size))
        if len({len(part) for part in parts}) > 1:
            raise ValueError("the columns differ in their batch size")
        joined = np.hstack(parts).reshape(-1, *self._space.leaves[name].given_shape)
        return joined if batched else joined[0]


def _numbers(column: Column, cells: Any) -> np.ndarray:
    """Return one cell or a batch of cells as numbers, in the same shape."""
    try:
        if column.words:
            items = np.asarray(cells, object)
            return np.reshape([_number_of(column, x) for x in items.flat], items.shape)
        values = np.asarray(cells)
        if values.dtype == object:  # A DataFrame holds each cell's array as an object.
            values = np.array(values.tolist())
        values = values if values.dtype.kind in "fiub" else values.astype(np.float64)
        if not np.isfinite(values).all():
            raise ValueError("a value is missing, NaN or infinite")
    except (TypeError, ValueError) as error:
        raise ValueError(f"in the column '{column.name}', {error}") from None
    return values


def _number_of(column: Column, cell: Any) -> int:
    """The discrete value of a word. A number is that value itself, unless words are numbers too."""
    if not isinstance(cell, Real):
        return column.number_of(str(cell))
    has_numbers = any(word.lstrip("-").replace(".", "").isdigit() for word in column.words)
    is_value = cell in range(len(column.words)) and not has_numbers
    return int(float(cell)) if is_value else column.number_of(word_for(float(cell)))
