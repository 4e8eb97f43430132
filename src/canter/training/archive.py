"""What a training run writes into its folder, and how it is read back."""

import logging
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from canter.agent.file import Card, Provenance, read_agent, write_agent
from canter.core.errors import UsageError
from canter.core.tensors import Tensors
from canter.networks.policy import Policy
from canter.runs.folder import RunFolder
from canter.runs.metrics import MetricsWriter
from canter.training.draft import Draft
from canter.training.ledger import Ledger
from canter.training.settings import OPTIONAL_SECTIONS, Settings, each_setting, is_fixed

log = logging.getLogger(__name__)

COMPOSED = "compose"
"""What stands in place of the learner's kind in the agent of `canter compose`."""


class Manifest(BaseModel):
    """The body of a checkpoint."""

    agent: Card
    ledger: Ledger
    fixed: dict[str, Any]
    """The settings that shaped its tensors, by dotted key."""


class Archive:
    """A run folder that this process has locked."""

    def __init__(self, folder: RunFolder, settings: Settings, reported_step: int) -> None:
        self.path = folder.path
        self._folder, self._settings = folder, settings
        self.metrics = MetricsWriter(folder.path, reported_step)
        self._best_score = _stored_best_score(folder)

    def save(
        self, policy: Policy, provenance: Provenance, tensors: Tensors, ledger: Ledger
    ) -> None:
        """Write the latest agent and a checkpoint, and only then remove older checkpoints."""
        body = {
            "agent": Card.of(policy, provenance).plain(),
            "ledger": ledger.model_dump(),
            "fixed": fixed_settings(self._settings),
        }
        self.metrics.sync()
        # The agent goes first, so that a run whose last checkpoint exists is wholly finished.
        self.publish(policy, provenance)
        self._folder.checkpoints.save(ledger.step, tensors, body)
        self._folder.checkpoints.prune(self._settings.checkpoint.keep)

    def publish(self, policy: Policy, provenance: Provenance) -> None:
        write_agent(self._folder.agent, policy, provenance)

    def offer_best(self, policy: Policy, provenance: Provenance) -> None:
        """Keep this agent unless an earlier one scored more. A tie goes to the better trained."""
        assert provenance.score is not None
        if (provenance.score, provenance.step) > self._best_score:
            write_agent(self._folder.best, policy, provenance)
            self._best_score = (provenance.score, provenance.step)

    def newest_checkpoint(self) -> int | None:
        return max(self._folder.checkpoints.steps(), default=None)

    def close(self) -> None:
        self.metrics.close()


def read_config(folder: RunFolder) -> Draft:
    draft = Draft()
    draft.add_file(folder.config)
    return draft


def fixed_settings(settings: Settings) -> dict[str, Any]:
    """As plain data, by dotted key."""
    fixed = {key: value for key, field, value in each_setting(settings) if is_fixed(field)}
    fixed |= {name: None for name in OPTIONAL_SECTIONS if getattr(settings, name) is None}
    return to_jsonable_python(fixed)


def _stored_best_score(folder: RunFolder) -> tuple[float, int]:
    """From the file itself, which may be newer than the checkpoint that a run resumes from."""
    if folder.best.exists():
        try:
            provenance = read_agent(folder.best)[1]
            if provenance.score is not None:
                return provenance.score, provenance.step
        except UsageError as error:
            log.warning(f"{error}. The next evaluation replaces it.")
    return float("-inf"), 0
