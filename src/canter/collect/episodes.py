"""Adding steps up into episodes, on the host and in double precision."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from canter.core.records import UNKNOWABLE, Steps
from canter.envs.env_info import EnvInfo
from canter.envs.wrappers.endings import EndedBy


class StepOutcomes(NamedTuple):
    """The part of `Steps` that the books need, without the observations. All `[time, lane]`."""

    reward: Any
    """The task's own."""
    first: Any
    decided: Any
    faulty: Any
    last: Any
    success: Any
    ended_by: Any = None

    @classmethod
    def of(cls, steps: Steps) -> "StepOutcomes":
        outcomes = cls(*(getattr(steps, name) for name in cls._fields))
        return outcomes if steps.own_reward is None else outcomes._replace(reward=steps.own_reward)


class Episodes(NamedTuple):
    """Some finished episodes. Every field is `[episode]`."""

    returns: Any
    lengths: Any
    success: Any
    """1 or 0, or -1 where the environment did not say."""
    faulty: Any
    """A NaN or an infinity ended it."""
    cut: Any
    """It was given up, or shortened: see `was_shortened`."""

    @property
    def success_rate(self) -> float | None:
        """None if no episode said. Otherwise one that said nothing counts as a failure."""
        known = self.success[self.success != UNKNOWABLE]
        return float(np.mean(known == 1)) if np.any(known >= 0) else None


def was_shortened(env_info: EnvInfo, lengths: Any, terminal: Any, ended_by: Any = 0) -> Any:
    """`bool[episode]`: whether each ended before the task would have ended it.

    `ended_by` holds values of `EndedBy`. A wrapper that ends episodes is part of the task, unless
    the task has a reward threshold, which was registered for whole episodes.
    """
    is_full = (
        (ended_by == EndedBy.UNKNOWN.value) & (lengths >= (env_info.max_steps or 0)) & ~terminal
    )
    by_max_steps = env_info.is_shortened & (is_full | (ended_by == EndedBy.MAX_STEPS.value))
    by_wrapper = (env_info.reward_threshold is not None) & (ended_by == EndedBy.WRAPPER.value)
    return by_max_steps | by_wrapper


@dataclass
class EpisodeTracker:
    """The return and the length of each lane's unfinished episode."""

    returns: np.ndarray
    lengths: np.ndarray

    def add(self, outcomes: StepOutcomes, env_info: EnvInfo | None = None) -> Episodes:
        """Take in the next steps, and give the episodes that came to a proper end in them.

        With no `env_info`, no episode is marked as cut.
        """
        ticks, lanes = outcomes.first.shape
        kept = outcomes.decided & ~outcomes.faulty
        # Each lane has a bin for the episode that it is in, and one for each that it may open.
        carried = np.arange(lanes) * (ticks + 1)
        bins = carried + np.cumsum(outcomes.first, axis=0)
        size = lanes * (ticks + 1)
        returns = np.bincount(bins[kept], outcomes.reward[kept], size).astype(np.float64)
        lengths = np.bincount(bins[kept], minlength=size)
        returns[carried] += self.returns
        lengths[carried] += self.lengths
        self.returns, self.lengths = returns[bins[-1]], lengths[bins[-1]]
        ends = kept & outcomes.last
        never = np.zeros(ends.sum(), bool)
        ended_by = 0 if outcomes.ended_by is None else outcomes.ended_by[ends]
        cut = was_shortened(env_info, lengths[bins[ends]], never, ended_by) if env_info else never
        return Episodes(
            returns[bins[ends]], lengths[bins[ends]], outcomes.success[ends], never, cut
        )
