"""What the processes of a distributed run tell each other. Alone, a process hears only itself.

All must make the same calls in the same order, and each call waits for them all.
"""

import json
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

Tree = TypeVar("Tree")


def rank() -> int:
    return jax.process_index()


def rank_count() -> int:
    return jax.process_count()


def gather(value: Any) -> list[Any]:
    """Each rank's plain data."""
    if rank_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    # Each length is compiled, so there are few.
    length = max(1 << greatest(len(text)).bit_length(), 256)
    rows = _stacked(np.frombuffer(text.ljust(length), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def greatest(number: int) -> int:
    return number if rank_count() == 1 else int(_stacked(np.array([number], np.int32)).max())


def wait_for_all() -> None:
    greatest(0)


def all_lanes(tree: Tree) -> Tree:
    """Each rank's `[time, lane]` arrays, side by side. They travel as one message."""
    if rank_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    records: Any = np.rec.fromarrays(leaves)
    records = np.concatenate(_stacked(np.asarray(records).view(np.uint8)), 1).view(records.dtype)
    return jax.tree.unflatten(structure, [records[name] for name in records.dtype.names])


def own_lanes(array: Any, axis: int = 1) -> Any:
    """This rank's share of all lanes."""
    return None if array is None else np.split(array, rank_count(), axis)[rank()]


def _stacked(array: np.ndarray) -> Any:
    return multihost_utils.process_allgather(array)
