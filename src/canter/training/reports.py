"""What a callback is given."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from types import MappingProxyType

from canter.agent.agent import Agent
from canter.core.errors import UsageError


class Report:
    """One row of a run's metrics, which a callback is given just before the row is written."""

    def __init__(
        self, row: dict[str, float], make_agent: Callable[[], Agent], seed: int, behaviour: str
    ) -> None:
        self._row, self._own_names = row, set(row)
        self._make_agent = make_agent
        self.seed = seed
        """The seed that the row belongs to, for a run of several."""
        self.behaviour = behaviour
        """The name of the behaviour that the row belongs to, for a scene that has several."""
        self.stop_requested = False

    @property
    def step(self) -> int:
        return int(self._row["step"])

    @property
    def metrics(self) -> Mapping[str, float]:
        """The row, as in `metrics.jsonl`."""
        return MappingProxyType(self._row)

    @cached_property
    def agent(self) -> Agent:
        """A copy of the agent, made on first access. Read it during the callback, not later.

        Further training does not change the copy.
        """
        return self._make_agent()

    def log(self, name: str, value: float) -> None:
        """Add a number to this row, for `metrics.jsonl` and TensorBoard. NaN is left out."""
        if name in self._own_names:
            raise UsageError(f"'{name}' is one of Canter's own metrics. Log under another name.")
        if math.isfinite(value):
            self._row[str(name)] = float(value)

    def stop(self) -> None:
        """Save and end the run after this row of metrics. The run can be resumed.

        In a run of several seeds, only this row's seed stops.
        """
        self.stop_requested = True


Callback = Callable[[Report], object]
"""Called for each row of metrics. Returning False is the same as calling `stop`."""
