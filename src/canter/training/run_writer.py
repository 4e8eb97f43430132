"""What a training run writes into its folder, and how it is read back."""

import logging
from pathlib import Path

from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

from canter.agent.file import AgentMetadata, Provenance, read_agent, write_agent
from canter.config.layers import SettingLayers
from canter.config.settings import OPTIONAL_SECTIONS, Settings, each_setting, is_fixed
from canter.core.errors import UsageError, for_caller, resume_hint
from canter.core.ranks import rank, rank_count, wait_for_all
from canter.core.settings import Values
from canter.core.system.threads import thread_count
from canter.distributed.layouts import DeviceLayout
from canter.networks.policy import Policy
from canter.runs.checkpoints import Checkpoint
from canter.runs.folder import RunFolder
from canter.runs.metrics import MetricsWriter
from canter.runs.seed_folder import SeedFolder
from canter.training.counters import Counters

log = logging.getLogger(__name__)

COMPOSED = "compose"
"""The value of `Provenance.learner` for an agent that `canter compose` made."""


class Manifest(BaseModel):
    """The JSON part of a checkpoint. The names of the fields are its keys, and must not change."""

    agent: AgentMetadata
    counters: Counters = Field(alias="ledger")
    fixed: Values
    """The settings that shaped the checkpoint's tensors, by dotted key."""
    demonstrations: dict[str, int] = {}
    """The checksums of the demonstrations, by the settings section that reads them."""
    layout: DeviceLayout = DeviceLayout()
    threads: int | None = None
    """XLA's CPU threads. Version 0.1.0 did not store the count."""


def manifest_body(
    settings: Settings,
    policy: Policy,
    provenance: Provenance,
    counters: Counters,
    checksums: dict[str, int],
    layout: DeviceLayout,
) -> Values:
    """The data of a checkpoint's `Manifest`. `checksums` are the demonstrations'."""
    return {
        "agent": AgentMetadata.of(policy, provenance).plain(),
        "ledger": counters.model_dump(),
        "fixed": fixed_settings(settings),
        "demonstrations": checksums,
        "layout": layout.model_dump(),
        "threads": thread_count(),
    }


class RunWriter:
    """Writes one job's metrics, agents and checkpoints into a run folder that has been locked.

    In a multi-host run, ranks other than 0 write only their own parts of each checkpoint.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        reported_step: int,
        *,
        writes_events: bool = True,
    ) -> None:
        """Rows of metrics past `reported_step` are dropped."""
        self.folder, self._settings = folder, settings
        self._metrics = None
        if rank() == 0:
            self._metrics = MetricsWriter(folder.path, reported_step, has_events=writes_events)

    @property
    def resume_command(self) -> str:
        flag = for_caller(command=" --distributed", python="")
        ranks = f"{flag}, on {rank_count()} ranks" * (rank_count() > 1)
        run, seeds = self.folder.root, SeedFolder(self.folder.root.parent)
        is_seed = seeds.exists and run in (each.path for each in seeds.runs.values())
        return resume_hint(seeds.path if is_seed else run) + ranks

    def save(self, policy: Policy, provenance: Provenance, checkpoint: Checkpoint) -> None:
        """Write the latest agent and a checkpoint, and only then remove older checkpoints."""
        checkpoints = self.folder.checkpoints
        if rank():
            checkpoints.stage(rank(), checkpoint.tensors)
        wait_for_all()
        if self._metrics:
            self._metrics.sync()
            # The agent goes first, so that a run whose last checkpoint exists is wholly finished.
            self.write_latest(policy, provenance)
            checkpoints.save(checkpoint.step, checkpoint.tensors, checkpoint.body, rank_count())
            checkpoints.prune(self._settings.checkpoint.keep)
        wait_for_all()  # A launcher may end all ranks as soon as one has left.

    def append(self, row: dict[str, float]) -> None:
        if self._metrics:
            self._metrics.append(row)

    def write_latest(self, policy: Policy, provenance: Provenance) -> None:
        if rank() == 0:
            write_agent(self.folder.agent, policy, provenance)

    def write_best(self, policy: Policy, provenance: Provenance) -> None:
        if rank() == 0:
            write_agent(self.folder.best, policy, provenance)

    def read_best(self) -> tuple[Policy, Provenance] | None:
        """The stored best agent, or None if the run has none or its file is damaged.

        After a kill, the best agent can be from a later step than the newest checkpoint.
        """
        if self.folder.best.exists():
            try:
                return read_agent(self.folder.best)
            except UsageError as error:
                log.warning(f"{error}. The next evaluation replaces it.")
        return None

    def clip(self, step: int) -> Path:
        """Where the video of the evaluation at this step goes."""
        return self.folder.claim_clip(f"{step}.{self._settings.evaluation.video}")

    def newest_checkpoint(self) -> int | None:
        return max(self.folder.checkpoints.steps(), default=None)

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()


def read_config(folder: RunFolder) -> SettingLayers:
    """The settings in a run's `config.yaml`, to which a caller may add changes."""
    layers = SettingLayers()
    layers.add_file(folder.config)
    return layers


def fixed_settings(settings: Settings) -> Values:
    """The settings that cannot change on resume, as plain data by dotted key."""
    fixed: Values = {"rewards": list(settings.streams)}
    fixed |= {name: "on" if getattr(settings, name) else None for name in OPTIONAL_SECTIONS}
    del fixed["data"]  # It shapes no tensor, and a resume may take its demonstrations elsewhere.
    fixed |= {key: value for key, field, value in each_setting(settings) if is_fixed(field)}
    # The whole section, so that a critic that comes or goes changes a key that both runs have.
    fixed["network.critic"] = settings.network.critic_overrides or None
    return to_jsonable_python(fixed)
