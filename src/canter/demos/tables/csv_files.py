"""CSV files as people save them: with any usual separator, a title, and empty rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from canter.core.columns import plain_name
from canter.core.errors import UsageError
from canter.demos.tables.table import Batch, Table

_SEPARATORS = "\t;|,"
"""In the order of preference. A comma is last, since it may be a decimal mark."""
_HEAD_LINES = 200
"""The header must lie within this many lines."""
_BLOCK_BYTES, _CELL_BYTES = 2**20, 2**10
"""A batch is a block of the file, which must hold a whole row even if there are many columns."""
_NUMBER = re.compile(r"[+-]?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
_SUMMARY = re.compile(
    r"(.*\d.*\n(sum|mean|average)|(?!.*total).*\n(grand )?totals?):?", re.IGNORECASE
)
"""Matches the first cells of the last two rows, if the last row only sums up the others."""


class _Line(NamedTuple):
    """One row near the top of a file, as one separator splits it."""

    cells: list[str]
    row: int
    """Its number in a spreadsheet."""
    end: int
    """The number of its last line. A quoted cell may hold line breaks."""


class CsvTable(Table):
    """A text file. Every cell is read as text, so that no type is guessed from the first rows."""

    format = "CSV"
    separator: str

    def __init__(self, path: Path, label: str, wanted: Sequence[str] = ()) -> None:
        """The header is the row that has most of the `wanted` names, or else the most names."""
        super().__init__(path, label)
        with self._reading(), io.TextIOWrapper(pa.input_stream(path), "utf-8-sig") as file:
            head = list(itertools.islice(file, _HEAD_LINES))
            splits = {x: lines for x in _SEPARATORS if (lines := _split(head, x))}
        if len(splits) < len(_SEPARATORS):
            raise UsageError(f"{label} is empty. It should have a header, and a row for each step.")
        self.separator, self._header = _named_header(splits, wanted) or _likely_header(splits)
        below = next((x.cells for x in splits[self.separator] if x.row > self._header.row), [])
        self.names = self._header.cells
        self._has_rows = bool(below) or len(head) == _HEAD_LINES
        # The header alone, or the rows alone, may end with a separator.
        if below and not any(self.names[len(below) :] + below[len(self.names) :]):
            self.names = (self.names + below[len(self.names) :])[: len(below)]

    def row_name(self, row: int) -> str:
        return f"row {row}"

    def _batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        skipped: list[int] = []  # For each skipped row, how many rows were read before it.
        count, first_cells = 0, list[str]()
        for read in self._records(skipped):
            places = np.arange(count, count := count + len(read))
            rows = self._header.row + 1 + places + np.searchsorted(skipped, places, "right")
            self._check_quotes(read, rows)
            if (is_empty := _is_empty(read)).any():
                rows, read = rows[~is_empty], read.filter(~is_empty)
            if len(rows):
                first_cells, last = first_cells[-1:] + read.column(0)[-2:].to_pylist(), rows[-1]
            yield Batch(rows, {place: read.column(place) for place in columns})
        if _SUMMARY.fullmatch("\n".join(map(str.strip, first_cells[-2:]))):
            problem = f"begins with '{first_cells[-1]}', so it is no step. Remove it."
            raise UsageError(f"{self.label}, {self.row_name(last)} {problem}")

    def _records(self, skipped: list[int]) -> Iterator[pa.RecordBatch]:
        """Read the rows below the header. Empty ones of another width are noted in `skipped`."""
        misfits = []

        def on_other_width(row: pa.csv.InvalidRow) -> str:
            if row.text.replace(self.separator, "").replace('""', "").strip():
                misfits.append(row)
                return "error"
            skipped.append(row.number - self._header.end - 1 - len(skipped))
            return "skip"

        names = list(map(str, range(len(self.names))))
        options = (
            pa.csv.ReadOptions(
                use_threads=False,  # Threads would not know a row's number.
                block_size=max(_BLOCK_BYTES, _CELL_BYTES * len(names)),
                skip_rows=self._header.end,
                column_names=names,
            ),
            pa.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,  # They count in the rows' numbers.
                invalid_row_handler=on_other_width,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        try:
            if self._has_rows:
                with pa.input_stream(self.path) as file, pa.csv.open_csv(file, *options) as reader:
                    yield from reader
        except pa.ArrowInvalid as error:
            if misfits:
                raise self._other_width(misfits[0]) from None
            raise (UnicodeError if "UTF8" in str(error) else error) from None

    def _other_width(self, row: pa.csv.InvalidRow) -> UsageError:
        number = row.number - self._header.end + self._header.row
        fix = "Complete the row, or remove it."
        if row.actual_columns > row.expected_columns:
            fix = f"Put quotes around any cell that holds {self.separator!r}."
        return UsageError(
            f"{self.label}, {self.row_name(number)} has {row.actual_columns} cell(s), and the "
            f"header has {row.expected_columns}: {row.text!r:.100}. {fix}"
        )

    def _check_quotes(self, read: pa.RecordBatch, rows: np.ndarray) -> None:
        """Refuse a cell that has swallowed the rows below it, since its quote is not closed."""
        gap = re.escape(self.separator)
        whole_row = rf"\n[^\n{gap}]*({gap}[^\n{gap}]*){{{min(len(self.names) - 1, 100)},}}"
        for name, cells in zip(self.names, read.columns, strict=True):
            if (text := cells.buffers()[2]) and b"\n" in text.to_pybytes():
                has_row = pc.match_substring_regex(cells, whole_row)
                has_number = pc.match_substring_regex(cells, rf"\d{gap}|{gap}-?\d")
                if len(found := np.flatnonzero(pc.and_(has_row, has_number))):
                    raise UsageError(
                        f"{self.label}, {self.row_name(rows[found[0]])}, column '{name}': the cell "
                        "opens a quote that takes in the rows below. Close the quote, or remove it."
                    )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with super()._reading():
                yield
        except UnicodeError:
            raise UsageError(
                f"{self.label} is not UTF-8 text. Save it again as UTF-8, which Excel calls "
                "'CSV UTF-8'."
            ) from None
        except csv.Error as error:
            raise UsageError(f"{self.label} is not CSV: {error}. Check its quotes.") from None


def _split(head: list[str], separator: str) -> list[_Line]:
    """The rows of `head` that are not empty, with their cells trimmed."""
    reader, lines = csv.reader(head, delimiter=separator, skipinitialspace=True), []
    for row, cells in enumerate(reader, 1):
        if any(cells := [cell.strip() for cell in cells]):
            cells[0] = cells[0].removeprefix("# ")  # NumPy writes a header as a comment.
            lines.append(_Line(cells, row, reader.line_num))
    return lines


def _named_header(splits: dict[str, list[_Line]], names: Sequence[str]) -> tuple[str, _Line] | None:
    """The separator and the first row that has the most of `names`, if any row has two."""
    wanted = set(map(plain_name, names))

    def matches(pair: tuple[str, _Line]) -> int:
        return len(wanted.intersection(map(plain_name, pair[1].cells)))

    best = max(((key, line) for key, lines in splits.items() for line in lines), key=matches)
    return best if matches(best) > 1 else None


def _likely_header(splits: dict[str, list[_Line]]) -> tuple[str, _Line]:
    """The separator that gives most rows of one width, and its first row with the most names."""

    def rows_alike(separator: str) -> int:
        widths = Counter(len(line.cells) for line in splits[separator])
        return max(count * (width > 1) for width, count in widths.items())

    def names_in(line: _Line) -> int:
        return sum(bool(cell) and not _NUMBER.fullmatch(cell) for cell in line.cells)

    separator = max(splits, key=rows_alike)
    return separator, max(splits[separator], key=names_in)


def _is_empty(read: pa.RecordBatch) -> np.ndarray:
    """`bool[row]`: whether every cell of the row is empty, or holds only spaces."""
    is_empty = np.ones(len(read), bool)
    for cells in read.columns:
        if is_empty.any():
            is_empty &= np.asarray(pc.binary_length(pc.utf8_trim_whitespace(cells))) == 0
    return is_empty
