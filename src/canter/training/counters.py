"""A job's counters, and the sums from which its next row of metrics is made."""

import math
from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel

from canter.collect.base import Block
from canter.collect.episodes import Episodes, EpisodeTracker, StepOutcomes
from canter.config.evaluation import RETURN, is_evaluation
from canter.core.statistics import Statistic
from canter.envs.env_info import EnvInfo
from canter.envs.multiagent.base import UNKNOWABLE
from canter.selfplay.league import RATING

PHASES = ("environment", "acting", "updating", "evaluating", "saving")
"""What time is spent on. Each is the metric `time/PHASE`."""


class Counters(BaseModel):
    """A job's progress counts, and what it has measured since its last row of metrics.

    Every checkpoint stores the counters, so a resumed run writes the rows that an unbroken one
    would. The names of the fields are the keys in that file, and must not change.
    """

    step: int = 0
    iterations: int = 0
    updates: int = 0
    episodes: int = 0
    faults: int = 0
    seconds: float = 0.0
    seconds_by_phase: dict[str, float] = dict.fromkeys(PHASES, 0.0)
    reported_step: int = 0
    """The step of the last row of metrics."""
    reported_seconds: float = 0.0
    evaluated_step: int = 0
    score: float | None = None
    """The mean return of the evaluation at `evaluated_step`. None if that was an estimate."""
    score_cut: int = 0
    """How many of that evaluation's episodes a limit ended before the task did."""
    score_faults: int = 0
    """How many of that evaluation's episodes a NaN or an infinity ended."""
    trained_with_masks: bool = False
    rating: float | None = None
    """The policy's Elo rating, under self-play."""
    sums: dict[str, tuple[float, float]] = {}
    """For each metric, its total and its weight since `reported_step`."""
    tells_success: bool = False
    """Whether any episode so far has reported a success or a failure."""
    waited_steps: int = 0
    """The steps after which the policy was not trained, because its learning rate was zero."""
    open_returns: list[float] = []
    """For each lane, the return of its unfinished episode."""
    open_lengths: list[int] = []

    @property
    def mean_episode_length(self) -> float | None:
        """The mean length of all finished episodes, or None if none has finished."""
        return (self.step - sum(self.open_lengths)) / self.episodes if self.episodes else None

    def add_iteration(
        self, steps: int, block: Block, metrics: Mapping[str, float], env_info: EnvInfo
    ) -> None:
        """Count one iteration: its steps, finished episodes, metrics and time."""
        self.iterations, self.step = self.iterations + 1, self.step + steps
        if block.outcomes:
            self._add_outcomes(block.outcomes, env_info)
        self.rating = metrics.get(RATING)
        self.waited_steps += steps * (metrics.get("policy/learning_rate") == 0)
        for name in (name for name in metrics if name != RATING):
            self.add_metric(name, metrics[name])
        for phase, seconds in block.seconds.items():
            self.seconds_by_phase[phase] += seconds

    def add_metric(self, name: str, mean: float, weight: float = 1) -> None:
        """Add a value to the weighted mean of the metric `name`. NaN and infinity are ignored."""
        if math.isfinite(mean):
            total, so_far = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = (total + mean * weight, so_far + weight)

    def add_statistic(self, statistic: Statistic) -> None:
        """Accumulate a statistic that a Unity game has sent, as the metric `game/NAME`.

        Its `aggregation` selects the sum, the latest value or the mean since the last row of
        metrics. A row holds one number for each metric, so a histogram is reduced to its mean.
        """
        name, value = f"game/{statistic.name}", statistic.value
        if statistic.aggregation not in ("sum", "latest"):
            self.add_metric(name, value)
        elif math.isfinite(value):
            earlier = self.sums.get(name, (0.0, 0.0))[0] if statistic.aggregation == "sum" else 0.0
            self.sums[name] = (earlier + value, 1.0)

    def row(self) -> dict[str, float]:
        """Return the next row of metrics: counts, timings, and the means since the last row."""
        elapsed = max(self.seconds - self.reported_seconds, 1e-9)
        return {
            "step": self.step,
            "updates": self.updates,
            "seconds": round(self.seconds, 3),
            "episodes": self.episodes,
            "faults": self.faults,
            **{name: total / weight for name, (total, weight) in sorted(self.sums.items())},
            **({} if self.rating is None else {RATING: self.rating}),
            "time/steps_per_second": round((self.step - self.reported_step) / elapsed, 1),
            **{f"time/{phase}": round(spent, 3) for phase, spent in self.seconds_by_phase.items()},
        }

    def close_row(self, measured: Mapping[str, float]) -> None:
        """Reset the sums after a row of metrics has been written.

        If `measured` holds an evaluation's metrics, they are stored as the latest score.
        """
        self.reported_step, self.reported_seconds, self.sums = self.step, self.seconds, {}
        if is_evaluation(measured):
            self.evaluated_step, self.score = self.step, measured.get(RETURN)
            self.score_cut = int(measured.get("eval/cut", 0))
            self.score_faults = int(measured.get("eval/faults", 0))

    def _add_outcomes(self, outcomes: StepOutcomes, env_info: EnvInfo) -> None:
        tracker = EpisodeTracker(np.array(self.open_returns), np.array(self.open_lengths, int))
        has_wrappers = env_info.reward_threshold is not None and bool(np.any(outcomes.ended_by))
        self._add_episodes(
            tracker.add(outcomes, env_info), may_be_cut=env_info.is_shortened or has_wrappers
        )
        self.open_returns, self.open_lengths = tracker.returns.tolist(), tracker.lengths.tolist()
        if len(rewards := outcomes.reward[outcomes.decided]):
            share = np.count_nonzero(rewards) / len(rewards)
            self.add_metric("reward/nonzero_share", share, len(rewards))
        self.faults += int(outcomes.faulty.sum())

    def _add_episodes(self, episodes: Episodes, *, may_be_cut: bool) -> None:
        if count := len(episodes.returns):
            self.episodes += count
            self.add_metric("episode/return", float(episodes.returns.mean()), count)
            self.add_metric("episode/length", float(episodes.lengths.mean()), count)
            if may_be_cut:
                self.add_metric("episode/cut_share", float(episodes.cut.mean()), count)
            self.tells_success |= episodes.success_rate is not None
            if self.tells_success and (known := int((episodes.success != UNKNOWABLE).sum())):
                self.add_metric("episode/success_rate", episodes.success_rate or 0.0, known)
