"""Checking an environment's observations, and converting them to the form that is stored."""

import numpy as np

from canter.core.spaces import Leaf, SpaceValue
from canter.core.words import numbered


def as_stored(name: str, leaf: Leaf, values: SpaceValue) -> np.ndarray:
    """Check a batch of one observation leaf, and return it as `stored_dtype[batch, *shape]`.

    The leaf's offset is subtracted, a large image is shrunk, and a ragged leaf is padded. Raises a
    `ValueError` that says what does not fit. NaN and infinity in a float leaf are accepted, and so
    is a float outside its Box: simulators often overstep the bounds that they declare.
    """
    if leaf.ragged:
        return _padded(name, leaf, values)
    if leaf.words:
        values = [_as_words(name, leaf, x) if isinstance(x, str) else x for x in values]
    if leaf.full_shape:
        return leaf.shrunk(as_stored(name, leaf.unshrunk, values))
    try:
        batch = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} is ragged, but its space has shape {leaf.shape}") from None
    if batch.dtype.kind == "f" and batch.shape[1:] == leaf.shape and leaf.is_real:
        # The common case, which runs at every tick.
        return leaf.without_offset(batch).astype(np.float32, copy=False)
    if batch.dtype == object:
        batch = _as_numbers(batch)
    if batch.dtype.kind not in "fiub":
        raise ValueError(f"{name} holds {_first_value_text(batch)}, but its space holds numbers")
    if batch.shape[1:] != leaf.shape:
        # A scalar is accepted for a one-element array, and the other way round.
        if leaf.size != 1 or batch.size != len(batch):
            raise ValueError(f"{name} has shape {batch.shape[1:]}, but its space has {leaf.shape}")
        batch = batch.reshape(-1, *leaf.shape)
    if leaf.kind == "discrete" or not (leaf.is_real or batch.dtype == np.uint8):
        low, high = leaf.bounds if leaf.kind == "discrete" else (0, 255)
        flat = batch.reshape(len(batch), leaf.size)
        fits = (flat >= low) & (flat <= high)
        if batch.dtype.kind == "f":
            fits &= flat == np.floor(flat)
        if not fits.all():
            raise ValueError(
                f"{name} holds {_first_value_text(flat[~fits])}, but its space is {leaf}"
            )
    return leaf.without_offset(batch).astype(leaf.stored_dtype, copy=False)


def _as_words(name: str, leaf: Leaf, text: str) -> np.ndarray:
    try:
        return numbered(text, leaf.words, leaf.size)
    except ValueError as error:
        raise ValueError(f"{name} is {text!r:.80}, and {error}") from None


def _as_numbers(batch: np.ndarray) -> np.ndarray:
    """Convert an array of objects, such as a table's row, to floats.

    If an item is not a number, returns the objects from that item on, for the error message.
    """
    values = np.empty(batch.size)
    for index, item in enumerate(batch.flat):
        try:
            if item is None or isinstance(item, str | bytes):  # NumPy would convert these.
                raise TypeError
            values[index] = np.asarray(item, np.float64).item()
        except (TypeError, ValueError, OverflowError):
            return batch.ravel()[index:]
    return values.reshape(batch.shape)


def _padded(name: str, leaf: Leaf, sequences: SpaceValue) -> np.ndarray:
    batch = np.zeros((len(sequences), *leaf.shape), np.float32)
    most, width = leaf.shape[0], leaf.shape[1] - 1
    for rows, sequence in zip(batch, sequences, strict=True):
        try:
            entities = np.asarray(sequence, np.float32).reshape(len(sequence), width)
        except (ValueError, TypeError):
            raise ValueError(f"{name} should be a sequence of {width} values each") from None
        if len(entities) > most:
            raise ValueError(
                f"{name} holds {len(entities)} entities, and there is room for {most}. "
                "Train with a larger env.max_entities, or leave out the least important"
            )
        rows[: len(entities), :width], rows[: len(entities), width] = entities, 1
    return batch


def _first_value_text(values: np.ndarray) -> str:
    return repr(values.ravel()[:1].tolist())[1:-1][:40]
