"""Action masks: one flag for each choice, with all branches concatenated. True means allowed."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from canter.core.actions import ActionCodec
from canter.core.spaces import Array, Leaf, Nest

MASK_KEY = "action_mask"


def as_mask(value: object, codec: ActionCodec, xp: ModuleType = np) -> Any:
    """Convert one of an environment's masks to `bool[choices]`.

    `value` is a flat array, or arrays nested like the action space. `xp` is `numpy` or `jax.numpy`.
    Raises a `ValueError` if the size is wrong.
    """
    parts = [xp.ravel(xp.asarray(part)) for part in _parts(value, codec.space.root)]
    flags = xp.concatenate(parts) if parts else xp.zeros(0)
    if flags.size != sum(codec.branches):
        raise ValueError(
            f"the action mask has {flags.size} entries, but should have {sum(codec.branches)}: "
            f"one for each choice of branches {list(codec.branches)}, true where it is allowed"
        )
    return flags != 0


def check_open(masks: np.ndarray, branches: Sequence[int]) -> None:
    """Raise a `ValueError` if any mask in `bool[batch, sum(branches)]` forbids a whole branch."""
    starts = [0, *itertools.accumulate(branches[:-1])]
    is_open = np.logical_or.reduceat(masks, starts, axis=1)
    if not is_open.all():
        raise ValueError(closed_branch(np.argwhere(~is_open)[0, 1]))


def chosen_flags(
    masks: Array, choices: Array, branches: Sequence[int], xp: ModuleType = np
) -> Array:
    """Look up the chosen action of each branch in the masks. Returns `bool[..., branch]`.

    `masks` is `[..., sum(branches)]` and `choices` is `[..., branch]`. True means allowed.
    """
    return xp.take_along_axis(masks, np.cumsum([0, *branches[:-1]]) + choices, axis=-1)


def allows(masks: np.ndarray, actions: np.ndarray, codec: ActionCodec) -> np.ndarray:
    """Whether the masks allow every discrete choice of each action, as `bool[...]`.

    `masks` is `[..., choices]`. `actions` is `[..., codec.width]`: the continuous values, followed
    by one choice for each branch.
    """
    choices = actions[..., codec.continuous :].astype(int)
    return np.asarray(chosen_flags(masks, choices, codec.branches).all(-1))


def most_preferred(preferences: Array, branches: Sequence[int], xp: ModuleType = np) -> Array:
    """The argmax within each branch of `preferences[..., sum(branches)]`, as `[..., branch]`."""
    parts = xp.split(preferences, np.cumsum(branches[:-1], dtype=int), axis=-1)
    return xp.stack([part.argmax(-1) for part in parts], axis=-1)


def closed_branch(branch: int) -> str:
    """The error message for a mask that forbids every choice of `branch`."""
    return (
        f"the action mask forbids every choice of branch {branch}; "
        "allow at least one, such as a 'do nothing' action, or end the episode"
    )


def unbatch(masks: Any, index: int) -> Any:
    """One environment's mask from a vector environment's batch, which may be a dict or a tuple."""
    if isinstance(masks, Mapping):
        return {key: unbatch(part, index) for key, part in masks.items()}
    return (
        tuple(unbatch(part, index) for part in masks) if isinstance(masks, tuple) else masks[index]
    )


def _parts(value: object, node: Leaf | Nest) -> Iterator[object]:
    """Yield a nested mask's arrays in the action space's order, whatever its dicts' key order."""
    children = node.children if isinstance(node, Nest) else ()
    if isinstance(value, Mapping):
        for key, child in children:
            yield from _parts(value.get(key), child)
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        for index, part in enumerate(value):
            yield from _parts(part, children[index][1] if len(children) == len(value) else node)
    elif value is not None:
        yield value
