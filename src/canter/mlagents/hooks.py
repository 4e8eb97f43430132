"""The hooks that make a job of `canter unity` write what `mlagents-learn` would."""

import logging
import shutil
from collections.abc import Mapping

from canter.agent.exporting import export_policy
from canter.agent.file import read_agent
from canter.core.errors import CanterError
from canter.core.tensors import Tensors
from canter.mlagents.results import ResultsFolder, final_model, models_in
from canter.mlagents.summaries import Summaries
from canter.runs.files import replacing
from canter.training.hooks.base import Hook
from canter.training.hooks.unity_model import check_unity_model
from canter.training.job import Job
from canter.training.reports import Report

log = logging.getLogger(__name__)


class SummaryHook(Hook):
    """Writes the learner's metrics to TensorBoard under ML-Agents' tags."""

    def __init__(self, summaries: Summaries) -> None:
        self._summaries = summaries

    def on_report(self, job: Job, report: Report) -> None:
        is_continuous = bool(job.parts.env_info.behaviour.codec.continuous)
        self._summaries.report(job.settings, is_continuous, report)


class ModelHook(Hook):
    """Exports a model for Unity with each checkpoint, and lists it in `training_status.json`."""

    def __init__(
        self, results: ResultsFolder, summaries: Summaries, lessons: Mapping[str, int]
    ) -> None:
        """`lessons` holds each parameter's lesson number, which its owner keeps up to date."""
        self._results, self._summaries, self._lessons = results, summaries, lessons
        self._exported: int | None = None
        self._own_steps: set[int] = set()
        """The steps whose models Canter wrote. Only these are deleted, never a user's file."""

    def set_up(self, job: Job, checkpoint: Tensors | None) -> None:
        check_unity_model(job)

    def on_start(self, job: Job) -> None:
        self._own_steps = set(self._results.behaviour(job.behaviour).checkpoints.steps())

    def on_checkpoint(self, job: Job) -> None:
        if job.counters.step:
            self._export(job)

    def on_end(self, job: Job) -> None:
        if job.writer and job.writer.newest_checkpoint() is not None:
            self._export(job)

    def on_failure(self, job: Job) -> None:
        try:
            self.on_end(job)
        except CanterError as error:  # It must not hide why the run has ended.
            log.warning(str(error))

    def _export(self, job: Job) -> None:
        """Export the latest saved agent, unless its step has been exported already.

        This also deletes the models of pruned checkpoints, and updates `training_status.json`.
        """
        run = self._results.behaviour(job.behaviour)
        policy, provenance = read_agent(run.agent)
        if self._exported == (step := provenance.step):
            return
        self._exported, model = step, run.path / f"{run.path.name}-{step}.onnx"
        log.debug(agreement := export_policy(policy, provenance, model, "unity"))
        with replacing(final_model(run)) as scratch:
            shutil.copyfile(model, scratch)
        pruned = self._own_steps - {*run.checkpoints.steps(), step}
        self._own_steps = (self._own_steps - pruned) | {step}
        for old, file in models_in(run).items():
            if old in pruned:
                try:
                    file.unlink()
                except OSError:  # Windows refuses while it is open. The next export tries again.
                    self._own_steps.add(old)
        pool = job.options.runner and job.options.runner.league.pools.get(job.behaviour)
        rating = {"elo": pool.latest.rating} if pool else {}
        notes = {"reward": self._summaries.mean_reward, **rating}
        self._results.record_model(job.behaviour, step, notes)
        self._results.write_status(self._lessons)
        purpose = f"for ML-Agents package {agreement.packages}"
        log.info(f"Exported {final_model(run)} at step {step:,}, {purpose}.")
