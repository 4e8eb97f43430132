"""Recorded episodes in one common form, whichever file format they are read from or written to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from canter.core.errors import UsageError
from canter.core.spaces import Space

Columns = dict[str, np.ndarray]

_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Recording:
    """Whole episodes, stored end to end as rows.

    As on a tape, a row holds one observation with the action and the reward that led to it. So an
    episode's `first` row has no real action or reward.
    """

    label: str
    observation_space: Space
    action_space: Space
    observation: Columns
    """Arrays by leaf name, each `[row, *leaf.shape]`."""
    action: Columns
    """Laid out like `observation`, and in the environment's units rather than the policy's."""
    reward: np.ndarray
    first: np.ndarray
    terminal: np.ndarray
    mask: np.ndarray | None = None
    """`bool[row, choice]`, true where allowed."""
    info: Columns = field(default_factory=dict)
    action_repeat: int | None = None
    """Simulator steps for each recorded action, or None if the file does not say."""
    dropped: tuple[str, ...] = ()
    """Paths of the environment's observation that the recording lacks."""
    inputs: Mapping[str, object] = field(default_factory=dict)
    """Values for the `network.inputs` setting that the file states, so they need no guessing."""

    @property
    def last(self) -> np.ndarray:
        """`bool[row]`: true at the final row of each episode."""
        return np.append(self.first[1:], True)

    @property
    def pays_alike(self) -> bool:
        """Whether all steps have one reward and none terminates, so that no action is better."""
        rewards = self.reward[~self.first]
        return not self.terminal.any() and bool((rewards == rewards[:1]).all())

    @property
    def has_rewards(self) -> bool:
        """Whether any step has a reward other than zero."""
        return bool(np.any(self.reward, where=~self.first))

    @property
    def returns(self) -> np.ndarray:
        """Each episode's undiscounted return, in the rewards that the file holds."""
        return np.bincount(np.cumsum(self.first) - 1, self.reward * ~self.first)


def refuse_lfs_pointer(file: Path) -> None:
    """Raise a `UsageError` if `file` is the stub that a clone without Git LFS leaves."""
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UsageError(
                f"{file} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`."
            )
