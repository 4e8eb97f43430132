"""Action masks: one flag for each choice, branch after branch. True means allowed."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from canter.core.actions import ActionCodec
from canter.core.spaces import Leaf, Nest

MASK_KEY = "action_mask"


def as_mask(value: Any, codec: ActionCodec, xp: ModuleType = np) -> Any:
    """One mask as `bool[choices]`: from a flat array, or from arrays nested like the actions."""
    parts = [xp.ravel(xp.asarray(part)) for part in _parts(value, codec.space.root)]
    flags = xp.concatenate(parts) if parts else xp.zeros(0)
    if flags.size != sum(codec.branches):
        raise ValueError(
            f"the action mask has {flags.size} entries, but should have {sum(codec.branches)}: "
            f"one for each choice of branches {list(codec.branches)}, true where it is allowed"
        )
    return flags != 0


def check_open(masks: np.ndarray, branches: Sequence[int]) -> None:
    """Raise a `ValueError` if any of `bool[batch, sum(branches)]` leaves a branch no choice."""
    starts = [0, *itertools.accumulate(branches[:-1])]
    is_open = np.logical_or.reduceat(masks, starts, axis=1)
    if not is_open.all():
        raise ValueError(closed_branch(np.argwhere(~is_open)[0, 1]))


def chosen_flags(masks: Any, choices: Any, branches: Sequence[int], xp: ModuleType = np) -> Any:
    """`bool[..., branch]`: whether `masks[..., sum(branches)]` allow `choices[..., branch]`."""
    return xp.take_along_axis(masks, np.cumsum([0, *branches[:-1]]) + choices, axis=-1)


def allows(masks: np.ndarray, actions: np.ndarray, codec: ActionCodec) -> np.ndarray:
    """`bool[...]`: whether `masks[..., choices]` allow stored `actions[..., codec.width]`."""
    choices = actions[..., codec.continuous :].astype(int)
    return chosen_flags(masks, choices, codec.branches).all(-1)


def most_preferred(preferences: Any, branches: Sequence[int], xp: ModuleType = np) -> Any:
    """From `[..., sum(branches)]` to each branch's choice with the highest, `[..., branch]`."""
    parts = xp.split(preferences, np.cumsum(branches[:-1], dtype=int), axis=-1)
    return xp.stack([part.argmax(-1) for part in parts], axis=-1)


def closed_branch(branch: int) -> str:
    """What is wrong with a mask that leaves a branch no choice."""
    return (
        f"the action mask forbids every choice of branch {branch}; "
        "allow at least one, such as a 'do nothing' action, or end the episode"
    )


def unbatch(masks: Any, index: int) -> Any:
    """One mask from a batch, in which a vector environment keeps any nesting outermost."""
    if isinstance(masks, Mapping):
        return {key: unbatch(part, index) for key, part in masks.items()}
    return (
        tuple(unbatch(part, index) for part in masks) if isinstance(masks, tuple) else masks[index]
    )


def _parts(value: Any, node: Leaf | Nest) -> Iterator[Any]:
    """In the order of the action space, which need not be that of a dict's own keys."""
    children = node.children if isinstance(node, Nest) else ()
    if isinstance(value, Mapping):
        for key, child in children:
            yield from _parts(value.get(key), child)
    elif isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        for index, part in enumerate(value):
            yield from _parts(part, children[index][1] if len(children) == len(value) else node)
    elif value is not None:
        yield value
