"""What a training run writes into its folder, and how it is read back."""

import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from canter.agent.file import Card, Provenance, read_agent, write_agent
from canter.core.errors import UsageError
from canter.core.ranks import rank, rank_count, wait_for_all
from canter.core.tensors import Tensors
from canter.networks.policy import Policy
from canter.runs.folder import RunFolder
from canter.runs.metrics import MetricsWriter
from canter.training.draft import Draft
from canter.training.layouts import Layout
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
    demonstrations: dict[str, int] = {}
    """Their checksums, by the section that reads them."""
    layout: Layout = Layout()


class Archive:
    """A run folder that this process has locked."""

    has_events = True

    def __init__(
        self, folder: RunFolder, settings: Settings, checksums: dict[str, int], reported_step: int
    ) -> None:
        """`checksums` are those of the run's demonstrations."""
        self.path = folder.path
        self._folder, self._settings, self._checksums = folder, settings, checksums
        self._metrics = MetricsWriter(folder.path, reported_step, has_events=self.has_events)
        self._best_score = _stored_best_score(folder)

    @property
    def resume_command(self) -> str:
        ranks = f" --distributed, on {rank_count()} ranks" * (rank_count() > 1)
        return f"canter resume {self._folder.root}{ranks}"

    def save(
        self,
        policy: Policy,
        provenance: Provenance,
        tensors: Tensors,
        ledger: Ledger,
        layout: Layout,
    ) -> None:
        """Write the latest agent and a checkpoint, and only then remove older checkpoints."""
        body = {
            "agent": Card.of(policy, provenance).plain(),
            "ledger": ledger.model_dump(),
            "fixed": fixed_settings(self._settings),
            "demonstrations": self._checksums,
            "layout": layout.model_dump(),
        }
        wait_for_all()  # Every other rank has then staged its part.
        self._metrics.sync()
        # The agent goes first, so that a run whose last checkpoint exists is wholly finished.
        self.publish(policy, provenance)
        self._folder.checkpoints.save(ledger.step, tensors, body, layout.ranks)
        self._folder.checkpoints.prune(self._settings.checkpoint.keep)
        wait_for_all()  # A launcher may end all ranks as soon as one has left.

    def append(self, row: dict[str, Any]) -> None:
        self._metrics.append(row)

    def publish(self, policy: Policy, provenance: Provenance) -> None:
        write_agent(self._folder.agent, policy, provenance)

    def offer_best(self, policy: Policy, provenance: Provenance) -> None:
        """Keep this agent unless an earlier one scored more. A tie goes to the better trained."""
        assert provenance.merit is not None
        if (provenance.merit, provenance.step) > self._best_score:
            write_agent(self._folder.best, policy, provenance)
            self._best_score = (provenance.merit, provenance.step)

    def clip(self, step: int) -> Path:
        """Where the video of the evaluation at this step goes."""
        return self._folder.videos / f"{step}.{self._settings.evaluation.video}"

    def newest_checkpoint(self) -> int | None:
        return max(self._folder.checkpoints.steps(), default=None)

    def close(self) -> None:
        self._metrics.close()


class PartArchive(Archive):
    """That of a further rank, which writes its part of each checkpoint and nothing else."""

    def __init__(self, folder: RunFolder, *_: Any) -> None:
        self.path, self._folder = folder.path, folder

    def save(self, policy: Policy, provenance: Provenance, tensors: Tensors, *_: Any) -> None:
        self._folder.checkpoints.stage(rank(), tensors)
        wait_for_all()
        wait_for_all()  # Now rank 0 has made the checkpoint whole.

    def _leave_to_first_rank(self, *_: Any) -> None:
        pass

    append = publish = offer_best = close = _leave_to_first_rank  # type: ignore[assignment]


def read_config(folder: RunFolder) -> Draft:
    draft = Draft()
    draft.add_file(folder.config)
    return draft


def fixed_settings(settings: Settings) -> dict[str, Any]:
    """As plain data, by dotted key."""
    fixed: dict[str, Any] = {"rewards": list(settings.streams)}
    fixed |= {name: "on" if getattr(settings, name) else None for name in OPTIONAL_SECTIONS}
    fixed |= {key: value for key, field, value in each_setting(settings) if is_fixed(field)}
    return to_jsonable_python(fixed)


def _stored_best_score(folder: RunFolder) -> tuple[float, int]:
    """From the file itself, which may be newer than the checkpoint that a run resumes from."""
    if folder.best.exists():
        try:
            provenance = read_agent(folder.best)[1]
            if provenance.merit is not None:
                return provenance.merit, provenance.step
        except UsageError as error:
            log.warning(f"{error}. The next evaluation replaces it.")
    return float("-inf"), 0
