"""What a collector needs of environments that run outside the compiled program."""

import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.errors import CanterError
from canter.core.goals import GoalBatch, GoalRewards
from canter.envs.step_info import InfoLayout

MAX_RESET_ATTEMPTS = 10
"""A reset whose observation is not finite is tried again, this many times in all."""

_PACKAGE = str(Path(__file__).parents[1])


@dataclass(frozen=True)
class EnvInfo:
    """What is known about an environment before it is played."""

    behaviour: Behaviour
    label: str
    max_steps: int | None = None
    """No episode has more decisions than this."""
    reward_threshold: float | None = None
    info: InfoLayout = field(default_factory=dict)
    """The entries of each step's `info` that are kept."""
    opening_size: int = 0
    own_limit: int | None = None
    """The environment's own limit in decisions, whatever `env.max_steps` says."""
    normalized: frozenset[str] = frozenset()
    """Of "observation" and "reward", those whose normalising wrappers the agent stands in for."""

    @property
    def is_shortened(self) -> bool:
        """Whether `env.max_steps` ends episodes before the environment's own limit would."""
        return bool(self.max_steps and self.own_limit and self.max_steps < self.own_limit)


class HostEnvs(Protocol):
    env_info: EnvInfo
    records: np.ndarray
    """`[lane]`, of `step_buffer_dtype`. Every method reads and writes it in place."""
    replayable: bool
    """Whether each lane's episode follows from its own seed and actions alone."""
    placement: str
    """Where the environments run, in a few words."""

    @property
    def lanes(self) -> int: ...

    def reset(self, seed: int) -> None:
        """Start the episode that each record names, seeded with `seed` plus its number."""

    def step(self) -> None:
        """Apply each record's action. A lane whose episode ends goes on to another by itself."""

    def goal_reward_fn(self, goal_batch: GoalBatch) -> GoalRewards:
        """Only a goal environment can."""

    def close(self) -> None: ...


def user_traceback(error: BaseException) -> str:
    """The error's traceback, without the frames that are Canter's own."""
    if isinstance(error, CanterError):  # A built-in environment has said all that there is to say.
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE)]
    return "".join(report.format()).rstrip()
