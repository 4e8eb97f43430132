"""Numbers that are written as text, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from canter.core.errors import SettingError, setting_hint
from canter.demos.tables.table import Table

_MARKS = {"point": ".", "comma": ","}
_PADDING = ' \t"'
"""A quote that follows a space is still part of the cell."""
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}"
_AMBIGUOUS = _THOUSANDS + r"[.,]\d{3}$"


class Notation(NamedTuple):
    """How one table writes its numbers."""

    mark: str = "."
    is_stated: bool = False
    """Whether the user gave the mark. Only then can 1,234 be a thousand and more."""

    def parse(self, text: pa.Array) -> np.ndarray:
        """Return `float64[cell]`, with NaN for each cell that is no number, true or false."""
        text = pc.ascii_trim(text, _PADDING)
        plain = self._with_point(text)
        with suppress(pa.ArrowInvalid):
            plain[:1].cast(pa.float64())  # A column of words would fail slowly, cell by cell.
            return plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
        encoded = text.fill_null("").dictionary_encode()
        return self._parse_unusual(encoded.dictionary)[np.asarray(encoded.indices)]

    def advice(self, cell: str) -> str:
        """A sentence for a message, if `cell` would be a number with the other decimal mark."""
        if not re.fullmatch(r"[+-]?[\d., ]*\d[\d., ]*", cell) or self._other not in cell:
            return ""
        name = next(name for name, mark in _MARKS.items() if mark == self.mark)
        advice = f" The table's decimal mark is a {name}."
        if re.fullmatch(_AMBIGUOUS, cell):
            hint = setting_hint("data.decimal", name)
            advice += f" If '{self._other}' separates thousands, add {hint}."
        return advice

    @property
    def _other(self) -> str:
        return "," if self.mark == "." else "."

    def _with_point(self, text: pa.Array) -> pa.Array:
        """Replace decimal commas. Any point then becomes a character that no number has."""
        if self.mark == ".":
            return text
        return pc.replace_substring(pc.replace_substring(text, ".", "?"), ",", ".")

    def _parse_unusual(self, text: pa.Array) -> np.ndarray:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(text, "NFKC")))
        text = pc.replace_substring(pc.replace_substring(text, "\u2212", "-"), "\u2019", "'")
        mark, other = re.escape(self.mark), re.escape(self._other)
        is_grouped = pc.match_substring_regex(
            text, rf"{_THOUSANDS}(([ ']\d{{3}})+|({other}\d{{3}})+)({mark}\d*)?$"
        )
        if not self.is_stated:
            is_grouped = pc.and_not(is_grouped, pc.match_substring_regex(text, _AMBIGUOUS))
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, f"[ '{other}]", ""), text)
        text = self._with_point(text)
        numbers = pc.if_else(pc.match_substring_regex(text, _PLAIN), text, None)
        numbers = np.array(numbers.cast(pa.float64()).to_numpy(zero_copy_only=False))
        if np.isin(numbers[~np.isnan(numbers)], (0, 1)).all():  # Or else `true` is a stray word.
            for number, word in enumerate(("false", "true")):
                numbers[np.asarray(pc.equal(text, word))] = number
        return numbers


def is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string(), pa.string_view())


def notation_of(table: Table, columns: Sequence[int], stated: str | None) -> Notation:
    """Return the notation that `data.decimal` states, or else the one that `columns` show.

    The first batch with a number that can be read in only one way decides. Raises a
    `SettingError` if all fractions are like 1.234, in a file that is not separated by commas.
    """
    if stated:
        return Notation(_MARKS[stated], is_stated=True)
    doubt = ""
    with closing(table.batches(columns)) as batches:
        for batch in batches:
            votes = dict.fromkeys(_MARKS.values(), 0)
            for place in (place for place in columns if is_text(batch.columns[place])):
                text = pc.utf8_trim(batch.columns[place].cast(pa.string()), _PADDING + "\u00a0")
                is_ambiguous = pc.match_substring_regex(text, _AMBIGUOUS)
                for mark in votes:
                    has_mark = pc.match_substring_regex(text, _with_fraction(mark))
                    votes[mark] += pc.sum(pc.and_not(has_mark, is_ambiguous)).as_py() or 0
                if not doubt and (index := pc.index(is_ambiguous, True).as_py()) >= 0:
                    cell = f"{table.row_name(batch.rows[index])}, column '{table.names[place]}'"
                    doubt = f"{table.label}, {cell}: '{text[index]}'"
            if any(votes.values()) or table.separator in (",", None):
                return Notation(max(votes, key=votes.__getitem__))
    if doubt:
        raise SettingError(
            "data.decimal",
            f"{doubt} may have three decimals, or be a thousand times as large, and no other "
            "number shows the decimal mark. Set this to point or comma.",
        )
    return Notation()


def _with_fraction(mark: str) -> str:
    """The pattern of a number that has this decimal mark, and perhaps groups of thousands."""
    groups = "[^\\w" + re.escape(mark) + "-]"
    return rf"^[+\x{{2212}}-]?(\d*|\d{{1,3}}({groups}\d{{3}})+){re.escape(mark)}\d+([eE][+-]?\d+)?$"
