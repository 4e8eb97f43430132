"""Collecting and then learning, as two separate calls."""

import time
from collections.abc import Mapping

from canter.core.ranks import all_lanes
from canter.training.executors.base import Executor
from canter.training.job import Iteration, Job


class SequentialExecutor(Executor):
    """Runs one job whose environments are stepped from Python, or one job that is offline."""

    def step(self) -> Mapping[Job, Iteration]:
        (job,) = self.jobs
        job.collector.begin(job.request())
        return {job: collect_and_learn(job)}


def collect_and_learn(job: Job) -> Iteration:
    """Finish the block that the job's collector has begun, learn from the block, and commit it."""
    trainer, counters, learner = job.trainer, job.counters, job.settings.learner
    with job.naming_step():
        block = job.collector.collect(job.interrupts.allowed)
        collected = time.perf_counter()
        outcomes = block.outcomes and all_lanes(block.outcomes)
        # An offline learner's steps are the samples that it draws.
        steps = int(outcomes.decided.sum()) if outcomes else learner.rollout * learner.batch
        args = trainer.update_args(counters.iterations, counters.step, steps)
        metrics = trainer.checked(trainer.learn(block.steps, args), counters.step)
        metrics |= job.collector.commit(lambda: trainer.policy)
    seconds = {**block.seconds, "updating": time.perf_counter() - collected}
    return Iteration(steps, block._replace(outcomes=outcomes, seconds=seconds), metrics)
