"""Action masks: one flag for each choice, branch after branch. True means allowed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MASK_KEY = "action_mask"


def as_mask(value: Any, branches: Sequence[int]) -> np.ndarray:
    """One mask as `bool[sum(branches)]`, from a flat array or from one array for each branch."""
    flags = _flatten(value)
    if flags.size != sum(branches):
        raise ValueError(
            f"the action mask has {flags.size} entries, but should have {sum(branches)}: "
            f"one for each choice of branches {list(branches)}, true where it is allowed"
        )
    return flags != 0


def check_open(masks: np.ndarray, branches: Sequence[int]) -> None:
    """Raise a `ValueError` if any of `bool[batch, sum(branches)]` leaves a branch no choice."""
    starts = np.cumsum([0, *branches[:-1]])
    is_open = np.logical_or.reduceat(masks, starts, axis=1)
    if not is_open.all():
        raise ValueError(
            f"the action mask forbids every choice of branch {np.argwhere(~is_open)[0, 1]}; "
            "allow at least one, such as a 'do nothing' action, or end the episode"
        )


def _flatten(value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        return np.concatenate([_flatten(part) for part in value])
    return np.ravel(value)
