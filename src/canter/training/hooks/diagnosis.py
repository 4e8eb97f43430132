"""Warning at the end of a run that it has not learned, or that its updates are too large."""

import logging

from canter.config.settings import each_setting
from canter.core.ranks import rank
from canter.training.diagnosis.checks import closing_warning
from canter.training.diagnosis.history import History, series_by_name
from canter.training.hooks.base import Hook
from canter.training.job import Job

log = logging.getLogger(__name__)


class DiagnosisHook(Hook):
    """Applies the report's checks to all of a finished job's metrics, also from before a resume."""

    def on_end(self, job: Job) -> None:
        if rank() or job.counters.step < job.settings.total_steps:
            return
        env_info = job.parts.env_info
        history = History(
            {key: value for key, _, value in each_setting(job.settings)},
            env_info.behaviour,
            series_by_name(job.history()),
            is_scene=job.options.runner is not None,
        )
        if finding := closing_warning(history):
            name = f"{env_info.label}, seed {job.settings.seed}"
            log.warning(f"{name}: {finding.title}. {finding.text}")
