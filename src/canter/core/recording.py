"""Demonstrations as a file holds them, before they meet an environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.spaces import Space

Columns = dict[str, np.ndarray]

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Recording:
    """Episodes end to end. As on a tape, a row holds the action and the reward that led to it."""

    label: str
    observation_space: Space
    action_space: Space
    observation: Columns
    """By leaf name, each `[row, *leaf.shape]`, like `action`, which is in the world's units."""
    action: Columns
    reward: np.ndarray
    first: np.ndarray
    terminal: np.ndarray
    mask: np.ndarray | None = None
    """`bool[row, choice]`, true where allowed."""
    info: Columns = field(default_factory=dict)
    action_repeat: int | None = None
    """None if the file does not say."""
    dropped: tuple[str, ...] = ()
    """Paths of the environment's observation that it lacks."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """What the file says that `network.inputs` would otherwise have to guess."""
    own_reward: np.ndarray | None = None
    """The task's reward, if this was played under wrappers that may have changed `reward`."""
    ended_by: int = 0
    """For an episode that was just played, the value of an `EndedBy`."""

    @property
    def last(self) -> np.ndarray:
        return np.append(self.first[1:], True)

    @property
    def returns(self) -> np.ndarray:
        """`[episode]`."""
        reward = self.reward if self.own_reward is None else self.own_reward
        return np.bincount(np.cumsum(self.first) - 1, reward * ~self.first)


def refuse_lfs_pointer(file: Path) -> None:
    """A clone without Git LFS holds a few lines of text in place of each large file."""
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UsageError(
                f"{file} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
            )
