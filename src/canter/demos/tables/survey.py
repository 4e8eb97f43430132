"""What a column of observations, actions or rewards holds, as the first pass finds it."""

import re

import numpy as np

from canter.core.columns import Column, plain_word, word_for
from canter.core.errors import UsageError, for_caller
from canter.core.spaces import FINITE_LIMIT
from canter.demos.tables.cells import Cells

MOST_CHOICES = 1000
"""The most values that a discrete column may have."""
_LIKE_A_NUMBER = re.compile(r"\W*\d.*|[+-]?(nan|inf|infinity)|n/?a|null|#.*", re.IGNORECASE)
"""Such as 12 kg, a date, n/a or #DIV/0!: a measurement or a gap in one, and not a choice."""


class Survey:
    """The shape of a column's cells, and either its words or the range of its numbers.

    Attributes:
        name: The column's name as the settings spell it.
        place: Its place in the header.
        words: The words that it holds, or that `data.words` states. Empty for numbers.
        low, high: Its least and greatest numbers, as `float64[*shape]`. Empty for words.
        values: Its different numbers, or None if they are too many or were not counted.
    """

    def __init__(
        self,
        name: str,
        place: int,
        words: tuple[str, ...] = (),
        bounds: tuple[float, float] | None = None,
        *,
        counts_values: bool = False,
    ) -> None:
        """`words` and `bounds` are what the user has stated, and every cell must keep to."""
        self.name, self.place, self.bounds = name, place, bounds
        self.words, self.has_stated_words = words, bool(words)
        self.shape: tuple[int, ...] = ()
        self.low = self.high = np.zeros(0)
        self.values = np.zeros(0) if counts_values else None
        self.is_whole = self.holds_bytes = True
        self._first_word: UsageError | None = None
        """What to raise if a column with words turns out to hold numbers too."""

    def add(self, cells: Cells) -> None:
        """Take in the column's next cells, or raise a `UsageError` for one that does not fit."""
        if self.has_stated_words:
            word_numbers(cells, Column(name=self.name, words=self.words))
            return
        if not cells.holds_text:
            self._add_numbers(cells, cells.numbers())
            return
        numbers = cells.numbers_or_nan()
        is_number = np.isfinite(numbers)
        if not (self._first_word or is_number.all()):
            self._first_word = cells.not_a_number(int(is_number.argmin()), self._words_advice)
        if not self._first_word:
            self._add_numbers(cells, numbers)
        elif self.low.size or is_number.any():
            is_rare = not self.low.size and (len(self.words) > 1 or is_number.mean() < 0.5)
            if is_rare and not _LIKE_A_NUMBER.fullmatch(cells.shown(int(is_number.argmin()))):
                cells.require(
                    ~is_number, f"is a number among words. Correct it.{self._words_advice}"
                )
            raise self._first_word
        else:
            self._add_words(cells)

    @property
    def _words_advice(self) -> str:
        hint = for_caller(
            command=f'--set "data.words={{{self.name}: [WORD, ...]}}"',
            python=f"settings={{'data.words': {{{self.name!r}: [WORD, ...]}}}}",
        )
        return f" If the column holds discrete values, list them all with {hint}."

    def _add_numbers(self, cells: Cells, numbers: np.ndarray) -> None:
        if not self.low.size:
            self.shape = numbers.shape[1:]
            self.low = self.high = np.array(numbers[0], np.float64)
        if numbers.shape[1:] != self.shape:
            raise cells.error(0, f"the cell has shape {numbers.shape[1:]}, and not {self.shape}.")
        if self.bounds:
            low, high = self.bounds
            problem = f"is outside its data.bounds, {low:g} to {high:g}. Correct one of the two."
            cells.require(is_within(numbers, np.array(low), np.array(high)), problem)
        self.low = np.minimum(self.low, numbers.min(0))
        self.high = np.maximum(self.high, numbers.max(0))
        self.holds_bytes &= numbers.dtype == np.uint8
        if self.is_whole and numbers.dtype.kind == "f":
            self.is_whole = bool((numbers == np.rint(numbers)).all())
        if self.values is not None:
            values = np.union1d(self.values, numbers)
            self.values = values if len(values) <= MOST_CHOICES else None

    def _add_words(self, cells: Cells) -> None:
        words, indices = cells.words()
        known = {plain_word(word): word for word in self.words}
        for number, word in enumerate(words):
            usual = known.setdefault(plain_word(word), word)
            if usual == word and len(known) <= MOST_CHOICES and not _LIKE_A_NUMBER.fullmatch(word):
                continue
            index = int((indices == number).argmax())
            if _LIKE_A_NUMBER.fullmatch(word):
                raise cells.not_a_number(index, self._words_advice)
            problem = f"'{word:.60}' is nearly '{usual:.60}'. Spell them alike.{self._words_advice}"
            if usual == word:
                problem = f"the column has over {MOST_CHOICES:,} different words. Leave it out."
            raise cells.error(index, problem)
        self.words = tuple(sorted(known.values(), key=plain_word))


class RewardSurvey:
    """The sum of a table's rewards, and the least and the greatest of them."""

    def __init__(self, place: int) -> None:
        self.place, self.total, self.low, self.high = place, 0.0, np.inf, -np.inf

    def add(self, cells: Cells) -> None:
        rewards = self.read(cells)
        self.total += float(rewards.sum())
        self.low, self.high = rewards.min(initial=self.low), rewards.max(initial=self.high)

    @staticmethod
    def read(cells: Cells) -> np.ndarray:
        """Return `float64[cell]`."""
        rewards = cells.single(cells.numbers()).astype(np.float64)
        cells.require(np.abs(rewards) < FINITE_LIMIT, "is too large to learn from. Correct it.")
        return rewards


def word_numbers(cells: Cells, column: Column) -> np.ndarray:
    """Return `int[cell]`: the discrete value of each cell's word in `column`."""
    words, indices = cells.words()
    if not set(words) <= set(column.words):
        words = _with_plain_numbers(cells, words, indices, column)
    numbers = np.zeros(len(words), int)
    for number, word in enumerate(words):
        try:
            numbers[number] = column.number_of(word)
        except ValueError as error:
            raise cells.error(int((indices == number).argmax()), str(error)) from None
    return numbers[indices]


def _with_plain_numbers(
    cells: Cells, words: list[str], indices: np.ndarray, column: Column
) -> list[str]:
    """Respell those `words` that `column` lacks and that are numbers, such as 3.0 as 3."""
    numbers = np.zeros(len(words))
    numbers[indices] = cells.single(cells.numbers_or_nan())
    known = set(map(plain_word, column.words))
    return [
        word_for(number) if np.isfinite(number) and plain_word(word) not in known else word
        for word, number in zip(words, numbers, strict=True)
    ]


def is_within(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether each value lies between the bounds, but for the rounding of a written number."""
    slack = 1e-4 * np.minimum(high - low, np.maximum(np.minimum(np.abs(low), np.abs(high)), 1))
    return (values >= low - slack) & (values <= high + slack)
