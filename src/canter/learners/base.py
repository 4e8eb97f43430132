"""What the training loop asks of a learner."""

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.settings import merge
from canter.core.trees import select, updated
from canter.experience.demonstrations import Demonstrations
from canter.learners.settings import LearnerSettings
from canter.networks.heads import HeadKind
from canter.networks.inputs import plan_inputs
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.settings import NetworkSettings

State = TypeVar("State")


@dataclass(frozen=True)
class Problem:
    """What a learner is asked to solve."""

    behaviour: Behaviour
    network: NetworkSettings
    lanes: int
    streams: int
    relabels: bool = False
    """Whether hindsight gives replayed steps new goals."""

    @property
    def has_images(self) -> bool:
        return any(each.form == "image" for each in plan_inputs(self.behaviour, self.network))


class Update(NamedTuple, Generic[State]):
    learner: State
    metrics: Metrics
    errors: jax.Array | None = None
    """A replay learner's TD error for each of the batch's weights, flattened, for priorities."""


class Remembers(Protocol):
    """A trunk, or something that is called like one."""

    @property
    def memory_size(self) -> int: ...

    def __call__(self, inputs: Inputs, memory: jax.Array) -> tuple[jax.Array, jax.Array]: ...


class Learner(eqx.Module):
    """An update rule with all its state: an immutable pytree, so saving it is a checkpoint."""

    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    defaults: ClassVar[Mapping[str, Any]] = {}
    """What suits this learner in the other sections of the settings."""
    warm_defaults: ClassVar[Mapping[str, Any]] = {}
    """What suits it in its own section after a warm start."""
    actions: ClassVar[tuple[str, ...]] = ("continuous", "discrete")
    """The halves of an action that it can learn."""
    head: ClassVar[HeadKind] = "stochastic"
    refuses_cloning: ClassVar[str | None] = None
    """Why nothing else may step its policy, if that is so."""

    reads_groups: ClassVar[bool] = False
    """Whether it needs a scene, whose rows then hold the columns of `core.groups`."""
    offline: ClassVar[bool] = False
    """Whether the learner trains on the demonstrations in `cloning.demos` alone, and never acts."""

    policy: eqx.AbstractVar[Policy]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.offline:
            cls.defaults = merge(cls.defaults, {"cloning": {}})

    @classmethod
    def defaults_for(cls, problem: Problem) -> dict[str, Any]:
        """Further defaults, which depend on the spaces, the network and the number of lanes."""
        return {}

    @classmethod
    @abc.abstractmethod
    def create(cls, settings: Any, problem: Problem, policy: Policy, rng: Initialiser) -> Self:
        """A new learner. Raises a `SettingError` if it cannot soundly train this policy."""

    @property
    @abc.abstractmethod
    def updates(self) -> jax.Array:
        """Gradient steps so far."""

    @abc.abstractmethod
    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        """Learn from a whole rollout, or from one replayed batch. `progress` runs from 0 to 1."""

    def assess(self, shown: Demonstrations) -> Metrics:
        """An offline learner's metrics on the held-out demonstrations, after each iteration."""
        return {}

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array | None:
        """The critic's estimates `[time * batch, stream]`, or None if there is no critic.

        `inputs` is `policy.read(rows)`. A Q-function scores `action[time * batch]`, or else the
        policy's mode.
        """
        return None

    def baselines(self, inputs: Inputs, rows: Rows) -> jax.Array | None:
        """Like `values`: what a rollout's advantages are measured from, if not from those."""
        return None

    @property
    def mates(self) -> int:
        """How many of an agent's group it reads."""
        return 0

    @property
    def holds_normaliser(self) -> bool:
        """Whether the statistics of the observations must stay as they are."""
        return False

    def inherits(self, name: str) -> bool:
        """Whether a warm start is to take over the tensor with this stored name."""
        return True

    def check_inherited(self, names: Collection[str]) -> None:
        """Raise a `SettingError` if its settings need a warm start to have given more tensors."""

    def with_lanes(self, lanes: int) -> Self:
        """For a learner that keeps something for each lane, when their number changes."""
        return self

    def with_targets_level(self) -> Self:
        """With its copies of the policy equal to the policy, which a warm start has replaced."""
        return self

    @property
    def critic_trunks(self) -> Sequence[Remembers]:
        """Those whose memory the tape is to store, each in an equal share of `critic_memory`."""
        return ()

    @property
    def critic_memory_size(self) -> int:
        return sum(trunk.memory_size for trunk in self.critic_trunks)

    def critic_memory_after(self, inputs: Inputs, memory: jax.Array) -> jax.Array:
        """The critics' `memory[batch, critic_memory_size]` once they have seen `inputs`."""
        if not self.critic_memory_size:
            return memory
        trunks = self.critic_trunks
        shares = jnp.split(memory, len(trunks), axis=-1)
        after = [trunk(inputs, share)[1] for trunk, share in zip(trunks, shares, strict=True)]
        return jnp.concatenate(after, axis=-1)

    def burned_in(self, lead: Rows, has_lead: jax.Array, rows: Rows) -> Rows:
        """`rows`, starting from what today's weights remember of the `lead` rows before them.

        A stored state goes stale as the weights move (Kapturowski et al. 2019). A window that
        lacks its lead keeps it all the same.
        """
        inputs = self.policy.read(lead)
        _, memory = self.policy.actor.trunk(inputs, lead.policy_input.memory[0])
        critic_memory = self.critic_memory_after(inputs, lead.critic_memory[0])

        def refreshed(column: jax.Array, fresh: jax.Array) -> jax.Array:
            return column.at[0].set(select(has_lead, fresh, column[0]))

        return updated(
            rows,
            policy_input=updated(
                rows.policy_input, memory=refreshed(rows.policy_input.memory, memory)
            ),
            critic_memory=refreshed(rows.critic_memory, critic_memory),
        )
