"""Rebuilding the Gym and Gymnasium spaces in SB3's pickles."""

from typing import Any

import numpy as np
from gymnasium import spaces

from canter.core.errors import UsageError
from canter.core.spaces import MAX_VALUES
from canter.sb3.pickles import Record, as_array, as_dict, as_shape

_MOST_CHOICES = 2**20
_MOST_ENTRIES = 1000


def as_space(record: Record) -> spaces.Space:
    """The Gymnasium space that a pickled space of Gym or Gymnasium stands for."""
    if _kind(record) != "Dict":
        return _leaf(record)
    entries, values = [], 0
    for key, child in as_dict(as_dict(record.state)["spaces"]).items():
        entries.append((key, leaf := _leaf(child)))
        values += spaces.flatdim(leaf)
        if values > MAX_VALUES or len(entries) > _MOST_ENTRIES:
            raise ValueError("its Dict space is too large")
    return spaces.Dict(entries)  # A list keeps the order, which is that of the network's inputs.


def is_image(space: spaces.Space) -> bool:
    """Whether SB3 takes `space` for an image, which it scales and gives its channels first."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8):
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def _kind(record: Record) -> str:
    return record.name.rpartition(".")[2]


def _leaf(record: Record) -> spaces.Space:
    kind, state = _kind(record), as_dict(record.state)
    if as_array(0 if state.get("start") is None else state["start"]).any():
        raise UsageError(
            f"the model has a {kind} space that does not start at 0. SB3 ignores `start`, and "
            "Canter does not, so they would act differently. Only spaces from 0 can be imported."
        )
    match kind:
        case "Box":
            low, high = as_array(state["low"]), as_array(state["high"])
            if low.shape != high.shape or not 0 < low.size <= MAX_VALUES or not (low <= high).all():
                raise ValueError("a Box has impossible bounds")
            dtype: Any = low.dtype.newbyteorder("=")
            return spaces.Box(low.astype(dtype), high.astype(dtype), low.shape, dtype)
        case "Discrete":
            return spaces.Discrete(_counts(as_array(state["n"])).item())
        case "MultiDiscrete":
            return spaces.MultiDiscrete(_counts(as_array(state["nvec"])))
        case "MultiBinary":
            is_shape = isinstance(size := state["n"], tuple | list)
            shape = _counts(np.array(as_shape(size)) if is_shape else as_array(size))
            _counts(shape.prod(dtype=float))
            return spaces.MultiBinary(shape.tolist())
    raise ValueError(f"it has a {kind!r:.40} space, which SB3's own policies do not read")


def _counts(counts: np.ndarray) -> np.ndarray:
    if not (counts.size and (counts >= 1).all() and counts.sum(dtype=float) <= _MOST_CHOICES):
        raise ValueError("a discrete space has an impossible size")
    return counts.astype(np.int64)
