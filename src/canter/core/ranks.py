"""Collective calls between the processes (ranks) of a distributed run.

All ranks must make the same calls in the same order, and each call waits for every rank. With a
single process the calls return at once.
"""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from canter.core.trees import Tree


def rank() -> int:
    return jax.process_index()


def rank_count() -> int:
    return jax.process_count()


def gather(value: Any) -> list[Any]:
    """Every rank's `value`, in rank order. Values travel as JSON, so tuples arrive as lists."""
    if rank_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    # Each message length needs its own compilation, so round up to a power of two.
    length = max(1 << greatest(len(text)).bit_length(), 256)
    rows = _all_gather(np.frombuffer(text.ljust(length), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def greatest(number: int) -> int:
    """The maximum of `number` over all ranks."""
    return number if rank_count() == 1 else int(_all_gather(np.array([number], np.int32)).max())


def wait_for_all() -> None:
    greatest(0)


def all_lanes(tree: Tree) -> Tree:
    """Join every rank's `[time, lane]` arrays along the lane axis, in one message."""
    if rank_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    own = np.asarray(np.rec.fromarrays(leaves))
    records = np.concatenate(_all_gather(own.view(np.uint8)), 1).view(own.dtype)
    return jax.tree.unflatten(structure, [records[name] for name in own.dtype.names or ()])


def own_lanes(array: Tree, axis: int = 1) -> Tree:
    """This rank's equal share of `array`, split along the lane axis `axis`. None stays None."""
    return jax.tree.map(lambda leaf: np.split(leaf, rank_count(), axis)[rank()], array)


def _all_gather(array: np.ndarray) -> np.ndarray:
    return multihost_utils.process_allgather(array)
