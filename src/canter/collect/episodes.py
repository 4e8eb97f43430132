"""Accumulating episodes' returns and lengths from steps, in NumPy and in double precision."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from canter.core.records import Steps
from canter.envs.env_info import EnvInfo
from canter.envs.multiagent.base import UNKNOWABLE
from canter.envs.wrappers.endings import EndedBy


class StepOutcomes(NamedTuple):
    """The rewards and flags of some `Steps`, without observations or actions. All `[time, lane]`.

    `Steps` explains each field. Inside a compiled function the fields are JAX arrays.
    """

    reward: np.ndarray
    """The environment's original reward, from which episode returns are computed.

    The learner's reward differs from this one if a wrapper scales or clips rewards.
    `envs/wrappers/own_reward.py` decides where among the wrappers this reward is read.
    """
    first: np.ndarray
    decided: np.ndarray
    faulty: np.ndarray
    last: np.ndarray
    success: np.ndarray
    ended_by: np.ndarray | None = None
    terminal: np.ndarray | None = None
    final_info: Mapping[str, np.ndarray] = {}

    @classmethod
    def of(cls, steps: Steps) -> "StepOutcomes":
        reward = "reward" if steps.own_reward is None else "own_reward"
        return cls._make(getattr(steps, name) for name in (reward, *cls._fields[1:]))

    @property
    def ends(self) -> np.ndarray:
        """`bool[time, lane]`: the steps that end an episode, normally or with a fault."""
        return self.decided & (self.last | self.faulty)


class Episodes(NamedTuple):
    """The results of some finished episodes. Every field is `[episode]`."""

    returns: np.ndarray
    lengths: np.ndarray
    success: np.ndarray
    """1 or 0 as the environment reported it, -1 if it reported nothing, or `UNKNOWABLE`."""
    faulty: np.ndarray
    """Whether a NaN or an infinity ended the episode. That step adds to no return or length."""
    cut: np.ndarray
    """Whether a limit ended the episode before the task did."""
    games: np.ndarray | None = None
    """In an evaluation of a PettingZoo environment, the game that each agent's episode was in."""
    info: Mapping[str, np.ndarray] = {}
    """The numbers in each episode's last `info` by key, or NaN if it did not report one."""

    @property
    def success_rate(self) -> float | None:
        """The share of successful episodes, or None if none reported a success or a failure.

        Otherwise an episode that reported nothing counts as a failure. `UNKNOWABLE` episodes are
        left out.
        """
        known = self.success[self.success != UNKNOWABLE]
        return float(np.mean(known == 1)) if np.any(known >= 0) else None

    @property
    def reported(self) -> dict[str, np.ndarray]:
        """For each key of `info` that has any, the finite values that the episodes reported."""
        finite = {key: values[np.isfinite(values)] for key, values in self.info.items()}
        return {key: values for key, values in finite.items() if len(values)}

    def count_where(self, flags: np.ndarray) -> int:
        """Count the episodes whose `flags[episode]` is true.

        If `games` is set, count the games that have at least one such episode instead.
        """
        return int(flags.sum()) if self.games is None else len(np.unique(self.games[flags]))

    def at(self, index: np.ndarray) -> "Episodes":
        return jax.tree.map(lambda column: column[index], self)

    @staticmethod
    def joined(parts: Sequence["Episodes"]) -> "Episodes":
        keys = dict.fromkeys(key for part in parts for key in part.info)
        alike = (x._replace(info=with_keys(x.info, keys, x.returns.shape)) for x in parts)
        return jax.tree.map(lambda *columns: np.concatenate(columns), *alike)


def with_keys(
    columns: Mapping[str, np.ndarray], keys: Iterable[str], shape: tuple[int, ...]
) -> Mapping[str, np.ndarray]:
    """Return a column for each of `keys`: the one in `columns`, or else NaN of this `shape`."""
    # JAX keeps the order of an `OrderedDict`, and would sort that of a plain one.
    absent = np.full(shape, np.nan)
    return OrderedDict((key, columns.get(key, absent)) for key in keys)


_NO_EPISODES = Episodes(
    np.zeros(0), np.zeros(0, int), np.zeros(0, np.int8), np.zeros(0, bool), np.zeros(0, bool)
)


@dataclass
class EpisodeTracker:
    """Keeps the return and the length of each lane's unfinished episode, from block to block.

    Training metrics, curricula and evaluation all count episodes with this class. The names of the
    two fields are tensor names in checkpoints.
    """

    returns: np.ndarray = field(default_factory=lambda: np.zeros(0))
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def add(
        self, outcomes: StepOutcomes, env_info: EnvInfo | None = None, *, with_faults: bool = False
    ) -> Episodes:
        """Add the next block of steps to the running totals. The number of lanes may have grown.

        Returns the episodes that ended in these steps, ordered by time and then by lane. Episodes
        that a fault ended are left out, unless `with_faults` is set. Without an `env_info`, no
        episode is marked as cut.
        """
        ticks, lanes = outcomes.first.shape
        kept = outcomes.decided & ~outcomes.faulty
        # Each lane has a bin for the episode that it is in, and one for each that it may open.
        carried = np.arange(lanes) * (ticks + 1)
        bins = carried + np.cumsum(outcomes.first, axis=0)
        size = lanes * (ticks + 1)
        returns = np.bincount(bins[kept], outcomes.reward[kept], size).astype(np.float64)
        lengths = np.bincount(bins[kept], minlength=size)
        returns[carried[: len(self.returns)]] += self.returns
        lengths[carried[: len(self.lengths)]] += self.lengths
        self.returns, self.lengths = returns[bins[-1]], lengths[bins[-1]]
        ends = outcomes.ends if with_faults else kept & outcomes.last
        if not np.count_nonzero(ends):  # As in most of a replay learner's blocks.
            return _NO_EPISODES
        returns, lengths, faulty = returns[bins[ends]], lengths[bins[ends]], outcomes.faulty[ends]
        cut = ~faulty & (env_info is not None and _was_shortened(env_info, outcomes, ends, lengths))
        success = np.where(faulty, -1, outcomes.success[ends])
        info = {k: np.where(faulty, np.nan, x[ends]) for k, x in outcomes.final_info.items()}
        return Episodes(returns, lengths, success, faulty, cut, info=info)

    def give_up(self, lanes: np.ndarray) -> Episodes:
        """Return these lanes' unfinished episodes, marked as cut. The tracker is not changed."""
        cut = np.ones(len(lanes), bool)
        return Episodes(self.returns[lanes], self.lengths[lanes], np.full(len(cut), -1), ~cut, cut)


def _was_shortened(
    env_info: EnvInfo, outcomes: StepOutcomes, ends: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return `bool[episode]`: whether each episode that ends at `ends[time, lane]` was cut.

    An episode is cut if `env.max_steps` ended it before the environment's own limit. An episode
    that a wrapper ended is cut only if the task has a reward threshold, since the threshold was
    registered for whole episodes. Otherwise the wrapper counts as part of the task.
    """
    ended_by = EndedBy.UNKNOWN.value if outcomes.ended_by is None else outcomes.ended_by[ends]
    is_at_limit = (ended_by == EndedBy.UNKNOWN.value) & (lengths >= (env_info.max_steps or 0))
    if outcomes.terminal is not None:
        is_at_limit &= ~outcomes.terminal[ends]
    by_max_steps = env_info.is_shortened & (is_at_limit | (ended_by == EndedBy.MAX_STEPS.value))
    by_wrapper = (env_info.reward_threshold is not None) & (ended_by == EndedBy.WRAPPER.value)
    return by_max_steps | by_wrapper
