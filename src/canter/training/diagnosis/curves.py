"""Telling a rise in a run's returns from their noise."""

import math
from typing import NamedTuple

import numpy as np

from canter.training.diagnosis.history import History

_STANDARD_ERRORS = 2
"""One mean is above another if it leads by more than this many standard errors."""
_STANDARD_ERRORS_OF_BEST = 3.5
"""The same for the best single point, which is the luckiest of many."""
_FEWEST_POINTS = 3
"""Fewer points cannot tell a trend from noise."""
_ROUNDING = 1e-6
"""Means that differ by less than this share of their size are equal."""


class Estimate(NamedTuple):
    """A mean return, and its standard error."""

    mean: float
    error: float

    def is_above(self, other: "Estimate", errors: float = _STANDARD_ERRORS) -> bool:
        """Whether this mean is higher than `other` by more than `errors` standard errors."""
        noise = errors * math.hypot(self.error, other.error)
        return self.mean - other.mean > noise + _ROUNDING * abs(other.mean)


class ReturnCurve(NamedTuple):
    """Mean returns over the course of a run."""

    means: np.ndarray
    """`[point]`: the mean return of each evaluation, or of each row of training episodes."""
    counts: np.ndarray
    """`[point]`: the number of episodes in each mean."""
    deviation: float
    """The standard deviation of one episode's return."""

    @property
    def first(self) -> Estimate:
        """The first point."""
        return self._over(0, 1)

    @property
    def recent(self) -> Estimate:
        """The mean over the last tenth of the points."""
        return self._over(-max(len(self.means) // 10, 1), None)

    @property
    def has_risen(self) -> bool:
        """Whether any later stretch is above the start, even if returns then fell again.

        Stretches of several lengths are compared, because long ones show a slow rise and short ones
        a rise that was over early. That errs towards finding a rise.
        """
        if (points := len(self.means)) == 1:
            return False
        quarter = max(points // 4, 1)
        starts = [self._over(0, end) for end in (1, max(points // 10, 1), quarter)]
        later = [self._over(quarter, 2 * quarter), self._over(points // 2, None), self.recent]
        peak = int(self.means.argmax())
        best = self._over(peak, peak + 1)
        return any(
            best.is_above(start, _STANDARD_ERRORS_OF_BEST) or any(x.is_above(start) for x in later)
            for start in starts
        )

    def _over(self, start: int, end: int | None) -> Estimate:
        counts = self.counts[start:end]
        mean = float(np.average(self.means[start:end], weights=counts))
        return Estimate(mean, self.deviation / math.sqrt(counts.sum()))


def training_curve(run: History) -> ReturnCurve | None:
    """The returns of the run's training episodes, or None if too few rows have any."""
    returns, totals = run.metrics.get("episode/return"), run.metrics.get("episodes")
    if not (returns and totals and len(returns.values) >= _FEWEST_POINTS):
        return None
    so_far = np.interp(returns.steps, totals.steps, totals.values)
    counts = np.maximum(np.diff(so_far, prepend=0), 1)
    return ReturnCurve(returns.values, counts, _deviation(returns.values, counts))


def evaluation_curve(run: History) -> ReturnCurve | None:
    """The returns of the run's evaluations, or None if it has none or has stopped them."""
    returns, spreads = run.metrics.get("eval/mean_return"), run.metrics.get("eval/std_return")
    if not (returns and run.settings.get("evaluation.every")):
        return None
    counts = np.full(len(returns.values), run.settings.get("evaluation.episodes", 1))
    deviation = float(np.median(spreads.values)) if spreads else 0.0
    if len(counts) >= _FEWEST_POINTS:
        # All evaluations play the same seeds, so they may differ far less than their episodes do.
        deviation = min(deviation, _deviation(returns.values, counts))
    return ReturnCurve(returns.values, counts, deviation)


def _deviation(means: np.ndarray, counts: np.ndarray) -> float:
    """Estimate one episode's standard deviation from `means[point]` of `counts[point]` episodes.

    It uses the differences between neighbours in the later half of the points, so that neither a
    trend nor an early jump is taken for noise.
    """
    variances = np.diff(means) ** 2 / (1 / counts[1:] + 1 / counts[:-1])
    return math.sqrt(variances[len(variances) // 2 :].mean())
