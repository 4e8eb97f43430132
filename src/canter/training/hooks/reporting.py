"""Showing a job's metrics to the user: in a callback, and on the terminal."""

import logging

from canter.training.display import Display
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job
from canter.training.reports import Callback, Report

log = logging.getLogger(__name__)


class CallbackHook(Hook):
    """Calls the user's callback with each row of metrics."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def on_report(self, job: Job, report: Report) -> None:
        with job.interrupts.allowed():
            if self._callback(report) is False:
                report.stop()


class ProgressHook(Hook):
    """Keeps the progress display up to date."""

    def __init__(self, display: Display) -> None:
        self._display = display

    def on_start(self, job: Job) -> None:
        self._display.begin(
            job.counters.step, job.settings.total_steps, job.settings.evaluation.metric
        )

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        self._display.advance(job.counters.step)

    def between_iterations(self, job: Job, report: Report | None) -> None:
        if report:
            self._display.report(report.metrics, is_last=job.is_finished or job.is_stopping)
            if job.is_solved:
                log.info(f"Reached the reward threshold of {job.reward_threshold:g}.")
