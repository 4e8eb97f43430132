"""The facts about an environment on which default settings depend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from canter.config.settings import Settings
from canter.core.behaviour import Behaviour


@dataclass(frozen=True)
class EnvTraits:
    """What the resolver is told about an environment, as far as that is known yet.

    The fields up to `max_instances` are known before the environment is opened. A default that
    depends on a field which is still None is not applied.
    """

    is_object: bool = False
    """Whether the user gave a ready environment, and no way to build more."""
    is_unity: bool = False
    is_multiagent: bool = False
    goal_behaviour: Behaviour | None = None
    """The spaces of a goal environment, whose steps hindsight can relabel."""
    max_instances: int | None = None
    """How many instances can run at a time, if the environment declares a limit."""

    behaviour: Behaviour | None = None
    """The spaces that the policy is built for."""
    max_steps: int | None = None
    """No episode has more decisions than this."""
    count: int | None = None
    """How many single-agent environments were opened, over all ranks."""
    inputs: Mapping[str, object] | None = None
    """The `network.inputs` that the environment or a dataset declares."""
    agents: int = 0
    """How many agents of the behaviour play at once, in all games of a scene together."""
    group_size: int = 0
    """The number of agents in the behaviour's largest group."""
    is_dataset: bool = False
    """Whether there is no environment, so that `behaviour` comes from demonstrations."""
    data_steps: int = 0
    """The number of transitions that an offline learner has to learn from."""
    can_estimate: bool = False
    """Whether the data of a run with no environment has rewards that vary, and held-out steps."""
    row_bytes: Callable[[Settings], int] | None = None
    """Returns the bytes in one row of the tape, which also depends on the networks' memory."""
