"""The training loop. Every kind of run goes through `run`."""

import logging
from collections.abc import Callable, Iterable

from canter.core.errors import RunError
from canter.training.executors.base import Executor
from canter.training.interrupts import Interrupts
from canter.training.job import Job

log = logging.getLogger(__name__)


def run(executor: Executor, interrupts: Interrupts) -> None:
    """Train the executor's jobs until they end. Each job's `result` then holds its agent.

    Everything periodic is decided from step counts, never from the clock. So a resumed run
    continues with the action that an unbroken run would have taken next, and all ranks of a
    multi-host run take the same actions. On an error or a signal, every job saves what it can.
    """

    def for_each(jobs: Iterable[Job], action: Callable[[Job], None]) -> None:
        for job in list(jobs):
            try:
                action(job)
            except RunError as error:
                if not executor.has_independent_jobs:
                    raise
                log.warning(f"seed-{job.settings.seed} has failed: {error}")
                job.fail()

    def record(job: Job) -> None:
        if isinstance(iteration := iterations[job], RunError):
            raise iteration
        job.record(iteration)

    try:
        while True:
            for_each(executor.jobs_that_are("new"), Job.start)
            # All are saved first, because choosing a job's result can take long.
            for_each(executor.jobs_to_end(), Job.save)
            for_each(executor.jobs_to_end(), Job.end)
            if executor.jobs and not executor.jobs_that_are("running"):
                return
            interrupts.check()
            for_each(executor.jobs_that_are("running"), Job.prepare)
            iterations = executor.step()
            # All jobs count their steps first, because an evaluation can be interrupted.
            for_each(iterations, record)
            for_each((job for job in iterations if job.status == "running"), Job.do_what_is_due)
    except BaseException:
        for job in executor.jobs_that_are("new", "running"):
            job.fail()
        raise
