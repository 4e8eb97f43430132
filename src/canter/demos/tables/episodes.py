"""Putting a table's rows into episodes, and finding each row's place in a `Recording`."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from canter.core.columns import plain_word
from canter.core.errors import UsageError
from canter.demos.tables.cells import Cells


class Timeline(NamedTuple):
    """A table's episodes, end to end and in the order of their ids, as a `Recording` has them.

    A terminated episode gains one last row, so that its final action and reward have a place.
    """

    places: np.ndarray
    """`int32[table row]`: the row of the recording that holds this row's observation."""
    first: np.ndarray
    terminal: np.ndarray


class EpisodeIds:
    """Numbers the ids of a column, so that the numbers sort as the ids do."""

    def __init__(self) -> None:
        self._texts: dict[str, int] = {}
        """The ids that are not small whole numbers, each with a negative number of its own."""

    def numbers(self, cells: Cells) -> np.ndarray:
        """Return a provisional `int32[cell]`, which is equal where the ids are."""
        text, indices = cells.distinct()
        cells.require(np.asarray(pc.not_equal(pc.utf8_lower(text), "nan"))[indices], "is no id.")
        # Small whole numbers stand for themselves, so millions of them need no dictionary.
        is_small = np.asarray(pc.match_substring_regex(text, r"^\d{1,9}([.,]0{1,2}|\.0{4,})?$"))
        numbers = np.zeros(len(text), np.int32)
        whole = pc.replace_substring_regex(text.filter(is_small), r"[.,]0+$", "")
        numbers[is_small] = whole.cast(pa.int32())
        others = text.filter(~is_small).to_pylist()
        numbers[~is_small] = [self._texts.setdefault(x, -1 - len(self._texts)) for x in others]
        return numbers[indices]

    def sorted(self, numbers: np.ndarray, where: str) -> np.ndarray:
        """Convert all rows' provisional `numbers` to final ones. `where` names the column."""
        if not self._texts:
            return numbers
        self._check_spelling(numbers, where)
        ranks = np.zeros(len(self._texts), np.int32)
        ranks[[self._texts[x] for x in sorted(self._texts, key=_natural)]] = range(-len(ranks), 0)
        is_text = numbers < 0
        numbers[is_text] = ranks[numbers[is_text]]
        return numbers

    def _check_spelling(self, numbers: np.ndarray, where: str) -> None:
        """Refuse an id in a single row that differs from another only as a slip of typing does."""
        known: dict[str, str] = {}
        for text in self._texts:
            other = known.setdefault(plain_word(text), text)
            if other != text and any((numbers == self._texts[x]).sum() == 1 for x in (text, other)):
                raise UsageError(
                    f"{where}: the ids '{other}' and '{text}' are nearly the same, and one of them "
                    "has a single row. Spell them alike, or name that episode otherwise."
                )


def _natural(text: str) -> list[tuple[int, str]]:
    """A key by which `run-2` sorts before `run-10`."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(x.lstrip("0")), x.lstrip("0")) if n % 2 else (0, x) for n, x in enumerate(parts)]


def stray_row(ids: np.ndarray, terminated: np.ndarray | None) -> int | None:
    """Return a row whose id looks mistyped, which would join the steps on its two sides, or None.

    Such an id has one row, which does not terminate, between four rows of one other id.
    """
    before, own = ids[1:-3], ids[2:-2]
    is_inside = (own != before) & (before == ids[3:-1]) & (before == ids[:-4]) & (before == ids[4:])
    rows = np.flatnonzero(is_inside if terminated is None else is_inside & ~terminated[2:-2]) + 2
    if not len(rows):
        return None
    suspects, counts = np.unique(ids[np.isin(ids, ids[rows])], return_counts=True)
    return next(iter(rows[np.isin(ids[rows], suspects[counts == 1])].tolist()), None)


def timeline_of(count: int, columns: dict[str, np.ndarray]) -> Timeline:
    """Arrange `count` rows. `columns` is emptied, so that each array is freed once it is used.

    Its keys are those of `data` that are set: `episode` (whole numbers), `order`,
    `termination` and `truncation`. Rows that nothing orders stay in the table's order.
    """
    order = _sorted_rows(columns.get("episode"), columns.pop("order", None))

    def take(key: str, dtype: type) -> np.ndarray:
        column = columns.pop(key) if key in columns else np.zeros(count, dtype)
        return column if order is None else column[order]

    terminated = take("termination", bool)
    is_cut = take("truncation", bool) | _are_last(take("episode", np.int32))
    is_cut &= ~terminated
    places = np.cumsum(terminated, dtype=np.int32)
    places -= terminated
    places += np.arange(count, dtype=np.int32)
    terminal = np.zeros(count + np.count_nonzero(terminated), bool)
    terminal[places[terminated] + 1] = True
    last = terminal.copy()
    last[~terminal] = is_cut
    if order is not None:
        places[order] = places.copy()
    return Timeline(places, np.roll(last, 1), terminal)


def _are_last(ids: np.ndarray) -> np.ndarray:
    return np.append(ids[1:] != ids[:-1], True)


def _sorted_rows(ids: np.ndarray | None, times: np.ndarray | None) -> np.ndarray | None:
    """The rows' stable order by id and then by time, as `int32[row]`. None if they are in it."""
    keys = [key for key in (times, ids) if key is not None]
    is_in_order = np.array(True)
    for key in keys:
        is_in_order = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & is_in_order)
    return None if is_in_order.all() else np.lexsort(keys).astype(np.int32)
