"""Waiting for a run's first update, before which it must not replace an older run."""

from collections.abc import Callable

from canter.core.errors import RunError
from canter.training.counters import Counters

_MOST_STEPS = 20_000
"""How long a behaviour that learns waits for others, which may act rarely or learn in turns."""


class FirstUpdate:
    """Calls its `actions` once, when every behaviour that has appeared has updated its weights."""

    def __init__(self) -> None:
        self.ledgers: list[Counters] = []
        self.actions: list[Callable[[], None]] = []

    def check(self) -> None:
        """Call this after each iteration."""
        if not self.actions:
            return
        steps = [ledger.step for ledger in self.ledgers if ledger.updates]
        if steps and (len(steps) == len(self.ledgers) or max(steps) >= _MOST_STEPS):
            self.release()

    def require(self) -> None:
        """Call this when the run has ended, to refuse an untrained agent in an old run's place."""
        if self.actions:
            steps = max((ledger.step for ledger in self.ledgers), default=0)
            raise RunError(
                f"the new run ended after {steps:,} steps without an update, so the old run is "
                "kept. Train for more steps than the learner's warm-up, or choose another folder."
            )

    def release(self) -> None:
        """Call the actions that are still waiting."""
        while self.actions:
            self.actions.pop(0)()
