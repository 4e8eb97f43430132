"""Combines the curves of several seeds into one with an interval (Agarwal et al. 2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

_POINTS, _RESAMPLES = 120, 500


class Curve(NamedTuple):
    """The points of one line on a chart."""

    x: np.ndarray
    y: np.ndarray


class Band(NamedTuple):
    """A curve over several seeds, with the bounds of its 95% confidence interval."""

    x: np.ndarray
    middle: np.ndarray
    """The interquartile mean."""
    low: np.ndarray
    high: np.ndarray


def thinned(x: np.ndarray, y: np.ndarray) -> Curve:
    """Reduce a curve to at most `_POINTS` points, by averaging runs of consecutive points."""
    if len(x) <= _POINTS:
        return Curve(x, y)
    starts = np.arange(_POINTS) * len(x) // _POINTS
    counts = np.diff(starts, append=len(x))
    return Curve(np.add.reduceat(x, starts) / counts, np.add.reduceat(y, starts) / counts)


def band(curves: Sequence[Curve]) -> Band | None:
    """The interquartile mean and 95% interval of `curves`, which are one for each seed.

    Returns None if there is only one curve, or if the curves do not overlap. The band spans only
    the x range that all curves cover, so that it does not jump where one seed's curve ends.
    """
    start, end = max(curve.x[0] for curve in curves), min(curve.x[-1] for curve in curves)
    if len(curves) < 2 or start > end:
        return None
    x = np.linspace(start, end, _POINTS if start < end else 1)
    return Band(x, *estimate(np.array([np.interp(x, *curve) for curve in curves])))


def estimate(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the interquartile mean of `values[seed, ...]` over seeds, and a low and high bound.

    The bounds are those of the mean's 95% percentile bootstrap interval.
    """
    drawn = np.random.default_rng(0).integers(len(values), size=(len(values), _RESAMPLES))
    low, high = np.percentile(stats.trim_mean(values[drawn], 0.25), [2.5, 97.5], axis=0)
    return stats.trim_mean(values, 0.25), low, high
