"""Finding out at the start whether a Unity game will be able to run the policy that it trains."""

import logging

import jax

from canter.agent.exporting import unity_contract
from canter.core.errors import UsageError
from canter.training.hooks.base import Hook
from canter.training.job import Job

log = logging.getLogger(__name__)


def check_unity_model(job: Job) -> None:
    """Raise a `UsageError` if the package of the job's game cannot run the job's policy."""
    parts = job.parts
    unity_contract(jax.device_get(parts.pipeline.policy), parts.env_info.unity_package, None)


class UnityModelWatch(Hook):
    """Warns if the policy cannot be exported for its game. It may still be wanted outside Unity."""

    def on_start(self, job: Job) -> None:
        if job.parts.env_info.unity_package:
            try:
                check_unity_model(job)
            except UsageError as error:
                log.warning(f"`export --for unity` will refuse this run's agent: {error}")
