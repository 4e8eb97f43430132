"""Watching a run's iterations for signs that its environment is wrong."""

import logging
import math
from collections import deque

from canter.collect.episodes import StepOutcomes
from canter.core.errors import RunError, setting_hint

log = logging.getLogger(__name__)


class FaultWatch:
    """Stops a run in which too many recent steps gave NaN or infinity. A resume starts afresh."""

    WINDOW = 1000
    LIMIT = 0.05

    def __init__(self, label: str, *, has_warned: bool) -> None:
        self._label, self._has_warned = label, has_warned
        self._blocks: deque[tuple[int, int]] = deque()
        self._steps = self._faults = 0

    def add(self, outcomes: StepOutcomes) -> None:
        self._blocks.append((int(outcomes.decided.sum()), int(outcomes.faulty.sum())))
        self._steps += self._blocks[-1][0]
        self._faults += self._blocks[-1][1]
        while self._steps - self._blocks[0][0] >= self.WINDOW:
            steps, faults = self._blocks.popleft()
            self._steps, self._faults = self._steps - steps, self._faults - faults
        if self._faults and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{self._label} gave NaN or infinity. Each such step is dropped, ends its "
                "episode, and is counted in the metric `faults`."
            )
        # Measured against a full window, so that one early fault does not end the run.
        if self._faults > self.LIMIT * max(self._steps, self.WINDOW):
            raise RunError(
                f"{self._label} gave NaN or infinity in {self._faults:,} of the last "
                f"{self._steps:,} steps, over the limit of {self.LIMIT:.0%}. "
                "The simulation is unstable: check its time step and the range of its actions."
            )


class GoalRewardWatch:
    """Watches for rewards that a goal environment pays, and its `compute_reward` does not give.

    The first such reward gets a warning. If most of `WINDOW` steps have one, the run stops.
    """

    WINDOW = 1000

    def __init__(self, label: str, *, may_stop: bool) -> None:
        self._label, self._may_stop, self._has_warned = label, may_stop, False
        self._steps, self._mismatched = 0, 0.0

    def add(self, outcomes: StepOutcomes, metrics: dict[str, float]) -> None:
        share = metrics.get("hindsight/mismatched_share", math.nan)
        if math.isnan(share):
            return
        if share and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{self._label} paid a reward that its compute_reward does not give, so steps "
                "with new goals are paid by another rule. Check for wrappers that change rewards "
                "or goals. If it reads `info` that only some steps have, set hindsight.info."
            )
        steps = int(outcomes.decided.sum())
        self._steps, self._mismatched = self._steps + steps, self._mismatched + share * steps
        if self._steps < self.WINDOW:
            return
        if self._may_stop and self._mismatched > self._steps / 2:
            raise RunError(
                f"in {self._mismatched:,.0f} of the last {self._steps:,} steps, {self._label} paid "
                "a reward that its compute_reward does not give, so hindsight would learn from two "
                "different rewards. Remove the wrapper that changes rewards or goals, or make the "
                "same change in compute_reward. If the difference is intended, give "
                f"{setting_hint('env.check_goal_rewards', False)}."
            )
        self._steps, self._mismatched = 0, 0.0
