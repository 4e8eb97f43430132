"""What a run without a folder keeps in memory, so that it can be resumed."""

from dataclasses import dataclass

from canter.agent.file import Provenance
from canter.config.layers import SettingLayers
from canter.config.settings import Settings
from canter.networks.policy import Policy
from canter.runs.checkpoints import Checkpoint
from canter.runs.metrics import Row


@dataclass(frozen=True)
class Snapshot:
    """One job when it stopped: all that a run folder would hold of it. Resuming changes nothing."""

    settings: Settings
    checkpoint: Checkpoint
    best: tuple[Policy, Provenance] | None
    rows: list[Row]

    def layers(self) -> SettingLayers:
        """The job's settings, as `read_config` would give them from a folder."""
        values = self.settings.model_dump()
        # The arguments may be the user's own objects, which a dump would take apart.
        env = self.settings.env
        values["env"] |= {"kwargs": env.kwargs, "wrappers": [dict(x) for x in env.wrappers]}
        values["evaluation"]["env"] = self.settings.evaluation.env
        return SettingLayers().over(values)
