"""Copying NumPy's structured records quickly."""

from collections.abc import Sequence

import numpy as np


def opaque(records: np.ndarray) -> np.ndarray:
    """A view in which each record is a block of bytes. `.view(records.dtype)` undoes it.

    NumPy copies a structured record field by field, and a field's array value by value. With an
    image in the record, copying the block is much faster.
    """
    return records.view((np.void, records.dtype.itemsize))


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate arrays of one type of record, along their first axis."""
    return np.concatenate([opaque(part) for part in parts]).view(parts[0].dtype)
