"""Waiting for a run's first update, before which `--force` must not replace an older run."""

from collections.abc import Callable

from canter.core.errors import RunError
from canter.core.tensors import Tensors
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job

_MOST_STEPS = 20_000
"""Once a behaviour has updated and taken this many steps, stop waiting for the others.

The other behaviours may act rarely, or may be waiting for their turn to learn.
"""


class FirstUpdateHook(Hook):
    """Calls its `actions` once, when every behaviour that has appeared has updated its weights.

    All jobs of a run share one instance. If the run finishes without any update while an action is
    waiting, the hook raises a `RunError`.
    """

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.actions: list[Callable[[], None]] = []

    def set_up(self, job: Job, checkpoint: Tensors | None) -> None:
        self.jobs.append(job)

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        steps = [job.counters.step for job in self.jobs if self.actions and job.counters.updates]
        if steps and (len(steps) == len(self.jobs) or max(steps) >= _MOST_STEPS):
            self._call_actions()

    def on_end(self, job: Job) -> None:
        if any(job.counters.updates for job in self.jobs):
            self._call_actions()
        elif self.actions and not any(job.is_stopping for job in self.jobs):
            raise RunError(
                f"the new run ended after {max(job.counters.step for job in self.jobs):,} steps "
                "without an update, so the old run is kept. Train for more steps than the "
                "learner's warm-up, or choose another folder."
            )

    def stop_jobs(self) -> None:
        """Ask every job to stop. Add this to `actions` to end a run at its first update."""
        for job in self.jobs:
            job.is_stopping = True

    def _call_actions(self) -> None:
        while self.actions:
            self.actions.pop(0)()
