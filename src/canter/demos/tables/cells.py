"""One column of one batch of rows, read as numbers, words, flags or times."""

import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from canter.core.errors import UsageError
from canter.demos.tables.notation import Notation, is_text
from canter.demos.tables.table import Batch, Table

_FLAGS = dict.fromkeys(("true", "t", "yes", "y"), 1.0)
_FLAGS |= dict.fromkeys(("false", "f", "no", "n"), 0.0)
_ISO_DAY = re.compile(r"\d{4}-")
_OTHER_DAYS = {r"^(\d{4})/(\d\d)/(\d\d)": r"\1-\2-\3", r"^(\d\d)\.(\d\d)\.(\d{4})": r"\3-\2-\1"}
"""The other ways to write a date in which the day and the month cannot be mistaken."""
_REMOVE = "remove the row and begin a new episode after it."
_EMPTY = f"the cell is empty. Fill it in, or {_REMOVE}"


@dataclass(frozen=True)
class Cells:
    """Cells of one column. Every error names the row and the column of the first bad one."""

    values: pa.Array
    rows: np.ndarray
    name: str
    table: Table
    notation: Notation

    @classmethod
    def of(cls, table: Table, batch: Batch, place: int, notation: Notation) -> "Cells":
        values = batch.columns[place]
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        return cls(values, batch.rows, table.names[place], table, notation)

    def error(self, index: int, problem: str) -> UsageError:
        """The error for the cell at `index`."""
        row = self.table.row_name(self.rows[index])
        return UsageError(f"{self.table.label}, {row}, column '{self.name}': {problem}")

    def require(self, fits: np.ndarray, problem: str) -> None:
        """Raise an error for the first cell where `fits[cell, ...]` is not all true.

        The message is the cell's content, followed by `problem`.
        """
        if not fits.all():
            index = int(fits.reshape(len(fits), -1).all(1).argmin())
            shown = self.shown(index)
            raise self.error(index, f"'{shown:.60}' {problem}" if shown else _EMPTY)

    def shown(self, index: int) -> str:
        """The cell at `index` as text, which is empty for a missing value."""
        cell = self.values[index]
        return str(cell).strip() if cell.is_valid else ""

    @property
    def holds_text(self) -> bool:
        """Whether the cells' type is neither a number nor an array."""
        kind = self.values.type
        return not (_is_number(kind) or _is_list(kind) or isinstance(kind, pa.FixedShapeTensorType))

    def numbers_or_nan(self) -> np.ndarray:
        """Return `[cell, *shape]`, with NaN wherever there is no number."""
        values, shape = self._flat()
        if not _is_number(values.type):
            return self.notation.parse(replace(self, values=values).text()).reshape(-1, *shape)
        if pa.types.is_decimal(values.type) or values.null_count:
            values = values.cast(pa.float64(), safe=False)
        return values.to_numpy(zero_copy_only=False).reshape(-1, *shape)

    def numbers(self) -> np.ndarray:
        """Return `[cell, *shape]`, all finite."""
        numbers = self.numbers_or_nan()
        if not (is_finite := np.isfinite(numbers)).all():
            raise self.not_a_number(int(is_finite.reshape(len(numbers), -1).all(1).argmin()))
        return numbers

    def not_a_number(self, index: int, advice: str = "") -> UsageError:
        """The error for a cell that should be a number. `advice` may give another fix."""
        if not (shown := self.shown(index)):
            return self.error(index, _EMPTY)
        what = "is not a number" if self.holds_text else "has a value that is missing or infinite"
        advice = self.notation.advice(shown) or advice
        return self.error(index, f"'{shown:.60}' {what}. Correct it, or {_REMOVE}{advice}")

    def single(self, values: np.ndarray) -> np.ndarray:
        """Return `values[cell, ...]` as `[cell]`, for a column that must have one in each cell."""
        if values.size != len(values):
            raise self.error(0, f"the cell holds {values[0].size} values. It should hold one.")
        return values.reshape(-1)

    def flags(self) -> np.ndarray:
        """Return `bool[cell, *shape]`."""
        numbers = self.numbers_or_nan()
        if self.holds_text and np.isnan(numbers).any():
            words, indices = self.words()
            written = np.array([_FLAGS.get(word.lower(), np.nan) for word in words])[indices]
            numbers = np.where(np.isnan(numbers), written, numbers)
        self.require((numbers == 0) | (numbers == 1), "should be true or false, 1 or 0, yes or no.")
        return numbers == 1

    def text(self) -> pa.Array:
        """The cells as Arrow's strings."""
        try:
            return self.values.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            problem = f"a cell of the type {self.values.type} cannot be read. Convert the column."
            raise self.error(0, problem) from None

    def distinct(self) -> tuple[pa.Array, np.ndarray]:
        """Return the cells' different values as trimmed text, and each cell's index among them."""
        values, shape = self._flat()
        self.single(np.broadcast_to(0, (len(self.rows), *shape)))
        if isinstance(values, pa.ExtensionArray):  # Such as a UUID, or a period of pandas.
            values = pa.array([None if x is None else str(x) for x in values.to_pylist()])
        elif pa.types.is_nested(values.type) or pa.types.is_null(values.type):
            values = replace(self, values=values).text()
        encoded = values.dictionary_encode(null_encoding="encode")
        text = replace(self, values=encoded.dictionary).text().fill_null("")
        text = pc.utf8_trim_whitespace(pc.utf8_trim(pc.utf8_trim_whitespace(text), '"'))
        indices = np.asarray(encoded.indices)
        if not (is_filled := np.asarray(pc.binary_length(text)) > 0).all():
            raise self.error(int(is_filled[indices].argmin()), _EMPTY)
        return text, indices

    def words(self) -> tuple[list[str], np.ndarray]:
        """Like `distinct`, as a list. The words are in the order in which they first appear."""
        text, indices = self.distinct()
        return [unicodedata.normalize("NFC", word) for word in text.to_pylist()], indices

    def times(self) -> np.ndarray:
        """Return `float64[cell]` that sort as the cells' numbers, or dates and times, do."""
        values = self.values
        if is_text(values) and np.isnan(self.notation.parse(self.text()[:1])[0]):
            values = self._as_timestamps()
        # A time of day would put the rows after midnight first.
        if pa.types.is_time(values.type) or not pa.types.is_temporal(values.type):
            return self.single(self.numbers()).astype(np.float64)
        self.require(np.asarray(values.is_valid()), "is no time.")
        ticks = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
        return np.asarray(ticks).astype(np.float64)

    def _as_timestamps(self) -> pa.Array:
        text = pc.utf8_trim_whitespace(self.text())
        if not _ISO_DAY.match(self.shown(0)):
            for written, meant in _OTHER_DAYS.items():
                text = pc.replace_substring_regex(text, written, meant)
        good = 0
        for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with suppress(pa.ArrowInvalid):
                return text.cast(kind)
            good = max(good, _castable(text, kind))
        problem = "is neither a number nor a time like 2024-03-01 13:30:00."
        fix = "Write all cells so, or leave out data.order if the rows are in order."
        raise self.error(good, f"'{self.shown(good):.60}' {problem} {fix}")

    def _flat(self) -> tuple[pa.Array, tuple[int, ...]]:
        """Return the values of all cells end to end, and the shape of one cell."""
        values, shape = self.values, tuple[int, ...]()
        if isinstance(kind := values.type, pa.FixedShapeTensorType):
            self.require(np.asarray(values.is_valid()), "")
            return pa.array(values.to_numpy_ndarray().reshape(-1)), tuple(kind.shape)
        while _is_list(values.type):
            lengths = np.asarray(pc.list_value_length(values).fill_null(0))
            fits = (lengths == lengths[0]) & (lengths > 0)
            problem = "is empty, or differs in length from the cell above."
            self.require(fits.reshape(-1, math.prod(shape)), problem)
            values, shape = values.flatten(), (*shape, int(lengths[0]))
        return values, shape


def _is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _castable(text: pa.Array, kind: pa.DataType) -> int:
    """The number of leading cells that can be cast to `kind`. Not all of them can."""
    good, bad = 0, len(text)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            text[good:middle].cast(kind)
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    return good
