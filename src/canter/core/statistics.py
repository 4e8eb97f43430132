"""Custom metrics that an environment reports, as Unity's `StatsRecorder` does."""

from typing import Literal, NamedTuple, get_args

Aggregation = Literal["mean", "latest", "sum", "histogram"]
AGGREGATIONS: tuple[Aggregation, ...] = get_args(Aggregation)
"""The ways to combine a metric's values between two rows of metrics, indexed by Unity's codes."""


class Statistic(NamedTuple):
    """One value of a custom metric, and how to combine it with others of the same name."""

    name: str
    value: float
    aggregation: Aggregation = "mean"
