"""The interface of a hook."""

from collections.abc import Mapping

from canter.core.tensors import Tensors
from canter.training.job import Iteration, Job
from canter.training.reports import Report


class Hook:
    """Does one thing around a job's iterations. A subclass overrides the methods that it needs.

    The methods are listed in the order in which they are called. Each goes through the hooks in
    the order of `job_hooks`, except `on_end` and `on_failure`, which go in reverse. Every rank of a
    multi-host run calls every method, so decide from `job.counters` and never from the clock.
    """

    def set_up(self, job: Job, checkpoint: Tensors | None) -> None:
        """Called before the environments are reset.

        `checkpoint` is None for a new job. On resume, it includes the tensors that `state`
        returned.
        """

    def on_start(self, job: Job) -> None:
        """Called once the job is ready to train, for a new job and for a resumed one."""

    def before_iteration(self, job: Job) -> None:
        """Called before the job's next block is requested."""

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        """Called once an iteration is counted. `job.counters.add_metric` adds to the next row."""

    def measure(self, job: Job) -> Mapping[str, float]:
        """Called after each iteration. If it returns any metrics, a row is written with them."""
        return {}

    def on_report(self, job: Job, report: Report) -> None:
        """Called before a row of metrics is written. It may call `report.log` or `report.stop`."""

    def between_iterations(self, job: Job, report: Report | None) -> None:
        """Called last after each iteration, with the row that has just been written, if any."""

    def state(self) -> Tensors:
        """Arrays to store in each checkpoint, under names that no other hook uses."""
        return {}

    def on_checkpoint(self, job: Job) -> None:
        """Called after a checkpoint has been written."""

    def on_end(self, job: Job) -> None:
        """Called when the job has finished, or has been asked to stop."""

    def on_failure(self, job: Job) -> None:
        """Called when an error or a signal ends the job. It must not raise."""
