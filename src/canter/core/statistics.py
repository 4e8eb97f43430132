"""Numbers that a game reports about itself."""

from typing import Literal, NamedTuple, get_args

Aggregation = Literal["mean", "latest", "sum", "histogram"]
AGGREGATIONS: tuple[Aggregation, ...] = get_args(Aggregation)
"""In the order of Unity's codes."""


class Statistic(NamedTuple):
    name: str
    value: float
    aggregation: Aggregation = "mean"
