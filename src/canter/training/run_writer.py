"""What a training run writes into its folder, and how it is read back."""

import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from canter.agent.file import AgentMetadata, Provenance, read_agent, write_agent
from canter.agent.result import Comparison, read_comparison, write_comparison
from canter.config.layers import SettingLayers
from canter.config.settings import OPTIONAL_SECTIONS, Settings, each_setting, is_fixed
from canter.core.errors import UsageError, for_caller, resume_hint
from canter.core.ranks import rank, rank_count, wait_for_all
from canter.core.system.threads import thread_count
from canter.core.tensors import Tensors
from canter.distributed.layouts import DeviceLayout
from canter.networks.policy import Policy
from canter.runs.folder import RunFolder
from canter.runs.metrics import MetricsWriter
from canter.training.counters import Counters

log = logging.getLogger(__name__)

COMPOSED = "compose"
"""What stands in place of the learner's kind in the agent of `canter compose`."""


class Manifest(BaseModel):
    """The body of a checkpoint."""

    agent: AgentMetadata
    ledger: Counters
    fixed: dict[str, Any]
    """The settings that shaped its tensors, by dotted key."""
    demonstrations: dict[str, int] = {}
    """Their checksums, by the section that reads them."""
    layout: DeviceLayout = DeviceLayout()
    threads: int | None = None
    """XLA's CPU threads. Version 0.1.0 did not store the count."""


class RunWriter:
    """A run folder that this process has locked."""

    has_events = True

    def __init__(
        self, folder: RunFolder, settings: Settings, checksums: dict[str, int], reported_step: int
    ) -> None:
        """`checksums` are those of the run's demonstrations."""
        self.path = folder.path
        self._folder, self._settings, self._checksums = folder, settings, checksums
        self._metrics = MetricsWriter(folder.path, reported_step, has_events=self.has_events)

    @property
    def resume_command(self) -> str:
        flag = for_caller(command=" --distributed", python="")
        ranks = f"{flag}, on {rank_count()} ranks" * (rank_count() > 1)
        return resume_hint(self._folder.root) + ranks

    def save(
        self,
        policy: Policy,
        provenance: Provenance,
        tensors: Tensors,
        ledger: Counters,
        layout: DeviceLayout,
    ) -> None:
        """Write the latest agent and a checkpoint, and only then remove older checkpoints."""
        body = {
            "agent": AgentMetadata.of(policy, provenance).plain(),
            "ledger": ledger.model_dump(),
            "fixed": fixed_settings(self._settings),
            "demonstrations": self._checksums,
            "layout": layout.model_dump(),
            "threads": thread_count(),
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

    def write_best(self, policy: Policy, provenance: Provenance) -> None:
        write_agent(self._folder.best, policy, provenance)

    def read_best(self) -> tuple[Policy, Provenance] | None:
        """The stored best agent, or None if the run has none or its file is damaged.

        After a kill, the best agent can be from a later step than the newest checkpoint.
        """
        if self._folder.best.exists():
            try:
                return read_agent(self._folder.best)
            except UsageError as error:
                log.warning(f"{error}. The next evaluation replaces it.")
        return None

    def write_comparison(self, comparison: Comparison | None) -> None:
        write_comparison(self._folder, comparison)

    def read_comparison(self) -> Comparison | None:
        return read_comparison(self._folder)

    def clip(self, step: int) -> Path:
        """Where the video of the evaluation at this step goes."""
        return self._folder.claim_clip(f"{step}.{self._settings.evaluation.video}")

    def newest_checkpoint(self) -> int | None:
        return max(self._folder.checkpoints.steps(), default=None)

    def close(self) -> None:
        self._metrics.close()


class RankWriter(RunWriter):
    """That of a further rank, which writes its part of each checkpoint and nothing else."""

    def __init__(self, folder: RunFolder, *_: Any) -> None:
        self.path, self._folder = folder.path, folder

    def save(self, policy: Policy, provenance: Provenance, tensors: Tensors, *_: Any) -> None:
        self._folder.checkpoints.stage(rank(), tensors)
        wait_for_all()
        wait_for_all()  # Now rank 0 has made the checkpoint whole.

    def _leave_to_first_rank(self, *_: Any) -> None:
        pass

    append = publish = write_best = close = _leave_to_first_rank  # type: ignore[assignment]


def read_config(folder: RunFolder) -> SettingLayers:
    layers = SettingLayers()
    layers.add_file(folder.config)
    return layers


def fixed_settings(settings: Settings) -> dict[str, Any]:
    """As plain data, by dotted key."""
    fixed: dict[str, Any] = {"rewards": list(settings.streams)}
    fixed |= {name: "on" if getattr(settings, name) else None for name in OPTIONAL_SECTIONS}
    fixed |= {key: value for key, field, value in each_setting(settings) if is_fixed(field)}
    return to_jsonable_python(fixed)
