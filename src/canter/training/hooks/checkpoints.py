"""Deciding when a job is saved."""

import logging

from canter.core.errors import RunError
from canter.core.ranks import rank
from canter.training.hooks.base import Hook
from canter.training.job import Job
from canter.training.reports import Report

log = logging.getLogger(__name__)


class CheckpointHook(Hook):
    """Saves a job at its start, every `checkpoint.every` steps, and however the job ends."""

    def on_start(self, job: Job) -> None:
        if job.writer and job.is_resumed:
            # The agent file may be from past the checkpoint, or may have been lost.
            job.writer.write_latest(job.trainer.policy, job.provenance())
        job.save()

    def between_iterations(self, job: Job, report: Report | None) -> None:
        if job.has_passed(job.settings.checkpoint.every, job.saved_step):
            job.save()

    def on_end(self, job: Job) -> None:
        job.save(always=job.collector.changes_between_blocks)

    def on_failure(self, job: Job) -> None:
        if not job.writer or job.is_staged:
            return
        try:
            if job.trainer.is_sound and job.interrupts.may_save:
                self.on_end(job)
        except RunError as error:
            log.warning(f"The run could not be saved: {error}")
        if rank() == 0 and (step := job.writer.newest_checkpoint()) is not None:
            log.warning(
                f"The run stopped early. Its last checkpoint is of step {step:,}; "
                f"continue with: {job.options.resume_command or job.writer.resume_command}"
            )
