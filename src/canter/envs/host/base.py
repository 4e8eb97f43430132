"""The interface through which a collector steps environments that run in Python."""

from typing import Protocol

import numpy as np

from canter.core.goals import GoalRewardFn
from canter.envs.env_info import EnvInfo
from canter.envs.final_info import Numbers

MAX_RESET_ATTEMPTS = 10
"""A reset whose observation is not finite is tried again, this many times in all."""


class HostEnvs(Protocol):
    """Several single-agent environments, one for each lane, that are stepped together.

    The caller writes actions into `records`, calls `step`, and reads the results from `records`.
    """

    env_info: EnvInfo
    records: np.ndarray
    """The step buffer: `[lane]`, of `step_buffer_dtype`. The methods change it in place."""
    replayable: bool
    """Whether each lane's episode follows from its own seed and actions alone."""
    placement: str
    """Where the environments run, in a few words for the log, such as "in 2 workers"."""

    @property
    def lanes(self) -> int: ...

    def reset(self, seed: int) -> None:
        """Start an episode in every lane, seeded with `seed` plus the record's `episode` number."""

    def step(self) -> None:
        """Apply each record's action. A lane whose episode ends is reset automatically."""

    def take_final_infos(self) -> dict[int, Numbers]:
        """By episode number, the numbers in the last `info` of episodes that have ended.

        An episode is returned only once, and `reset` forgets those that are left.
        """

    @property
    def goal_reward_fn(self) -> GoalRewardFn:
        """A function that calls the environment's `compute_reward` on relabelled goals."""

    def close(self) -> None: ...
