"""What the checks read of a run: its settings, its spaces and its metrics."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from canter.core.behaviour import Behaviour
from canter.core.settings import Values
from canter.runs.metrics import Row


class Series(NamedTuple):
    """The finite values of one metric, with the step and the time of each. All are `[row]`."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray

    @property
    def recent_mean(self) -> float:
        """The mean of the last tenth of the values."""
        return float(self.values[-max(len(self.values) // 10, 1) :].mean())


@dataclass(frozen=True)
class History:
    """The settings, spaces and metrics of one run, or of one behaviour of a run."""

    settings: Values
    """Settings by dotted key."""
    behaviour: Behaviour | None
    """None until the run has saved an agent."""
    metrics: dict[str, Series]
    is_scene: bool
    """Whether the environment is a PettingZoo game or a Unity scene."""

    @property
    def success_rates(self) -> list[Series]:
        """The success rates of training and of evaluation, if the environment reports success."""
        names = ("episode/success_rate", "eval/success_rate")
        return [self.metrics[name] for name in names if name in self.metrics]

    @property
    def is_waiting(self) -> bool:
        """Whether PPO has yet to train its policy, because no reward has come."""
        rates = self.metrics.get("policy/learning_rate")
        waits = (
            self.settings.get("learner.wait_for_reward") and self.settings["learner.learning_rate"]
        )
        return bool(waits and rates and not rates.values.any())

    @property
    def is_unrewarded_of_late(self) -> bool:
        """Whether the last tenth of training had no reward at all."""
        paid = self.metrics.get("reward/nonzero_share")
        return bool(paid and paid.recent_mean == 0)

    def last(self, name: str) -> float | None:
        """The latest value of the metric `name`, or None if the run has none."""
        return float(self.metrics[name].values[-1]) if name in self.metrics else None

    def uses(self, section: str) -> bool:
        """Whether the settings have the optional `section`, such as `self_play`."""
        return any(key.startswith(f"{section}.") for key in self.settings)


def series_by_name(rows: Sequence[Row]) -> dict[str, Series]:
    """Turn rows of metrics into a `Series` for each metric that has a finite value."""

    def column(name: str) -> np.ndarray:
        cells = [row.get(name) for row in rows]
        return np.array([x if isinstance(x, int | float) else np.nan for x in cells], float)

    columns = {name: column(name) for name in set(itertools.chain.from_iterable(rows))}
    steps, seconds = column("step"), np.nan_to_num(column("seconds"))
    return {
        name: Series(steps[is_there], seconds[is_there], values[is_there])
        for name, values in sorted(columns.items())
        if (is_there := np.isfinite(values)).any()
    }
