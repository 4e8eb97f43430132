"""The description of an environment that the rest of Canter works from."""

from dataclasses import dataclass, field

from canter.core.behaviour import Behaviour
from canter.core.settings import Values
from canter.envs.step_info import InfoLayout


@dataclass(frozen=True)
class EnvInfo:
    """An environment's spaces and limits, as known before any episode is played."""

    behaviour: Behaviour
    """The observation and action spaces, and whether there are action masks."""
    label: str
    """The environment's name in messages."""
    max_steps: int | None = None
    """No episode has more decisions than this."""
    reward_threshold: float | None = None
    """The return at which the environment counts as solved."""
    info: InfoLayout = field(default_factory=dict)
    """The keys of each step's `info` that are stored for hindsight, with their shapes and types."""
    start_size: int = 0
    """The length of the vector by which a curriculum chooses an episode's start."""
    own_limit: int | None = None
    """The environment's own episode limit in decisions, whatever `env.max_steps` says."""
    normalized: frozenset[str] = frozenset()
    """Holds "observation" or "reward" if Canter has switched off a wrapper that normalised that
    signal. The agent then has to normalise it."""
    inputs: Values | None = field(default=None, compare=False)
    """The defaults for `network.inputs` that a single-agent environment declares."""
    unity_package: str | None = None
    """For a Unity game, the version of its ML-Agents package, such as "2.0.1"."""

    @property
    def is_shortened(self) -> bool:
        """Whether `env.max_steps` ends episodes before the environment's own limit would."""
        return bool(self.max_steps and self.own_limit and self.max_steps < self.own_limit)
