"""Short texts as arrays: each word becomes its number in a fixed vocabulary."""

import functools
import re

import numpy as np


def words_in(text: str) -> list[str]:
    """The words of `text` in lower case, without punctuation."""
    return re.findall(r"\w+", text.lower())


@functools.lru_cache(maxsize=4096)  # An episode repeats its text at every step.
def numbered(text: str, vocabulary: tuple[str, ...], length: int) -> np.ndarray:
    """Return `int32[length]`: each word's place in `vocabulary`, counted from 1, and then zeros.

    Raises a `ValueError` if the text is too long or has an unknown word.
    """
    words = words_in(text)
    if unknown := [word for word in words if word not in vocabulary]:
        raise ValueError(f"has the word '{unknown[0]}', which its space does not declare")
    if len(words) > length:
        raise ValueError(f"has {len(words)} words, and its space declares at most {length}")
    numbers = np.zeros(length, np.int32)
    numbers[: len(words)] = [vocabulary.index(word) + 1 for word in words]
    return numbers
