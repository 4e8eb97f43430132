"""Advice on slow steps, for an environment that could not be timed before the run."""

import logging

from canter.core.ranks import rank, rank_count
from canter.training.build.learner_advice import expected_step_interval, slow_steps_advice
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job

log = logging.getLogger(__name__)

_TIMED_ITERATION = 2
"""The first iteration may include the environment's start-up."""


class SlowStepsHook(Hook):
    """Times the steps of an early rollout, unless the run's first lines already had a timing."""

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        if job.counters.iterations != _TIMED_ITERATION or job.options.runner or rank():
            return
        if iteration.steps and expected_step_interval(job.parts) is None:
            seconds = iteration.block.seconds.get("environment", 0)
            if advice := slow_steps_advice(job.parts, seconds * rank_count() / iteration.steps):
                log.info(f"{job.parts.env_info.label}: {advice}.")
