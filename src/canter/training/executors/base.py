"""The interface between the training loop and the ways of running an iteration."""

import abc
from collections.abc import Mapping, Sequence

from canter.core.errors import RunError
from canter.training.job import Iteration, Job, Status


class Executor(abc.ABC):
    """Holds a run's jobs, and takes them through iterations of collecting and learning."""

    has_independent_jobs = False
    """Whether the other jobs go on when one fails, as the seeds of a run do."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = list(jobs)
        """One for each seed or behaviour. A scene's executor adds jobs during `step`."""

    @abc.abstractmethod
    def step(self) -> Mapping[Job, Iteration | RunError]:
        """Run one iteration of some running jobs, and return each one's result or failure."""

    def jobs_that_are(self, *statuses: Status) -> list[Job]:
        return [job for job in self.jobs if job.status in statuses]

    def jobs_to_end(self) -> list[Job]:
        """The running jobs that are to take no more steps."""
        return [job for job in self.jobs_that_are("running") if job.is_finished or job.is_stopping]
