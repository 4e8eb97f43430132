"""The interface that every learner implements, built in or a plugin."""

import abc
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.errors import SettingError
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.settings import Values, merge
from canter.core.trees import select, updated
from canter.experience.demonstrations import Demonstrations
from canter.learners.settings import LearnerSettings
from canter.networks.inputs import plan_inputs
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.settings import NetworkSettings

State = TypeVar("State")

FEW_DIMENSIONS = 3
"""With more continuous dimensions than this, the noise of exploration weighs on every return."""
_SMALLEST_CAMERA = 64


@dataclass(frozen=True)
class Problem:
    """What a learner is built for: the spaces, the network, and the lanes and streams."""

    behaviour: Behaviour
    network: NetworkSettings
    lanes: int
    streams: int
    """The number of reward streams. A critic has one output for each."""
    relabels: bool = False
    """Whether hindsight gives replayed steps new goals."""
    steps: int = 1_000_000
    """The run's budget of decisions."""
    max_steps: int | None = None
    """The most decisions in an episode. None if there is no limit, and in `create`."""

    @property
    def image_sides(self) -> list[int]:
        """The heights and widths of all leaves of the observation that are read as images."""
        plan = plan_inputs(self.behaviour, self.network)
        return [side for each in plan if each.form == "image" for side in each.shape[:2]]

    @property
    def has_images(self) -> bool:
        """Whether any leaf of the observation is read as an image."""
        return bool(self.image_sides)

    @property
    def has_only_cameras(self) -> bool:
        """Whether there are images, and all are large. A small one may be a board or a map."""
        return min(self.image_sides, default=0) >= _SMALLEST_CAMERA

    @property
    def is_plain(self) -> bool:
        """Whether the task is learned without images, memory or hindsight."""
        return not (self.has_images or self.network.has_memory or self.relabels)

    @property
    def suitable_hold(self) -> int:
        """A default for `learner.hold`: up to 64 decisions, and at most a third of an episode.

        With many continuous dimensions, held noise topples a body more often than it finds a
        reward, so none is held.
        """
        if self.behaviour.codec.continuous > FEW_DIMENSIONS:
            return 1
        return 64 if self.max_steps is None else min(max(self.max_steps // 3, 1), 64)

    def rollout_for(self, decisions: int) -> int:
        """Return the `learner.rollout` with which all lanes together make about `decisions`.

        It is at least 16, since a return needs some steps of rewards before it bootstraps.
        """
        return max(decisions // self.lanes, 16)


class Update(NamedTuple, Generic[State]):
    """The result of `Learner.update`: the new learner, its metrics, and any TD errors."""

    learner: State
    metrics: Metrics
    errors: jax.Array | None = None
    """`[time * batch]`: a replay learner's TD errors, from which replay priorities are set."""


class MemoryTrunk(Protocol):
    """The part of a critic that may be recurrent: a `Trunk`, or anything called like one."""

    @property
    def memory_size(self) -> int: ...

    def __call__(self, inputs: Inputs, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the features `[time * batch, size]`, and the memory after the last row."""


class Learner(eqx.Module):
    """An update rule together with all its state: networks, targets and optimisers.

    A learner is an immutable pytree, so `update` returns a new learner, and a checkpoint is the
    learner's pytree leaves. A subclass needs a `policy` field, `create`, `updates` and `update`.
    """

    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    """The schema of the `learner` section of the settings."""
    defaults: ClassVar[Values] = {}
    """The learner's own defaults for any section of the settings, as nested dicts."""
    warm_defaults: ClassVar[Values] = {}
    """Defaults for the `learner` section that apply only after a warm start."""
    actions: ClassVar[tuple[str, ...]] = ("continuous", "discrete")
    """The kinds of action that the learner can learn."""
    head: ClassVar[str] = "stochastic"
    """The kind of the policy's head: one of Canter's own, or a registered `Head`."""
    refuses_cloning: ClassVar[str | None] = None
    """If the learner cannot be combined with a `cloning` section, the reason to give the user."""

    why_no_critic: ClassVar[str] = "it builds no Critic or QCritic"
    """The reason in the error when `network.critic` is set but the learner has no critic."""
    reads_groups: ClassVar[bool] = False
    """Whether the learner needs groups of agents. Rows then hold the columns of `core.groups`."""
    offline: ClassVar[bool] = False
    """Whether the learner trains on the demonstrations in `cloning.demos` alone, and never acts."""
    needs_rewards: ClassVar[bool] = False
    """Whether an offline learner refuses demonstrations whose rewards are all zero."""
    follows_anchor: ClassVar[bool] = False
    """Whether a replay learner has a loss for `Transitions.anchor`, as `replay.anchor` needs."""

    policy: eqx.AbstractVar[Policy]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.offline:
            cls.defaults = merge(cls.defaults, {"cloning": {}})

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        """Return more defaults, which may depend on the spaces, the network and the lanes."""
        return {}

    @classmethod
    @abc.abstractmethod
    def create(cls, settings: Any, problem: Problem, policy: Policy, rng: Initialiser) -> Self:
        """Build a learner that trains `policy`. Raise a `SettingError` for unsuitable settings."""

    @property
    @abc.abstractmethod
    def updates(self) -> jax.Array:
        """The number of gradient steps so far, as an int32 scalar."""

    @abc.abstractmethod
    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        """Learn from a whole rollout, or from one replayed batch. `progress` runs from 0 to 1."""

    def assess(self, demos: Demonstrations) -> Metrics:
        """Return metrics on the held-out demonstrations.

        This is called after each iteration of an offline learner.
        """
        return {}

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array | None:
        """Return the critic's estimates `[time * batch, stream]`, or None if there is no critic.

        `inputs` is `policy.read(rows)`. A Q-function scores `action[time * batch]`, or the policy's
        most likely action if `action` is None.
        """
        return None

    def baselines(self, inputs: Inputs, rows: Rows) -> jax.Array | None:
        """Return the baselines `[time * batch, stream]` that advantages are measured from.

        None means that the result of `values` is the baseline, as in all learners but POCA.
        """
        return None

    @property
    def mates(self) -> int:
        """The number of an agent's groupmates whose observations and actions the learner reads."""
        return 0

    @property
    def holds_normaliser(self) -> bool:
        """Whether the running statistics of the observations are frozen."""
        return False

    def inherits(self, name: str) -> bool:
        """Whether a warm start should copy the tensor that is stored under `name`."""
        return True

    def check_inherited(self, names: Collection[str]) -> None:
        """Raise a `SettingError` if a warm start did not copy a tensor that the learner needs.

        `names` holds the stored names of the tensors that were copied.
        """

    def with_lanes(self, lanes: int) -> Self:
        """Return the learner with any per-lane state resized, for a new number of lanes."""
        return self

    def with_targets_level(self) -> Self:
        """Return the learner with target networks equal to the online ones, after a warm start."""
        return self

    @property
    def critic_trunks(self) -> Sequence[MemoryTrunk]:
        """The critics' trunks. `Rows.critic_memory` is split equally among their memories."""
        return ()

    @property
    def critic_memory_size(self) -> int:
        """The width of `Rows.critic_memory`: the memories of all `critic_trunks`, end to end."""
        return sum(trunk.memory_size for trunk in self.critic_trunks)

    def critic_memory_after(self, inputs: Inputs, memory: jax.Array) -> jax.Array:
        """Return the critics' `memory[batch, critic_memory_size]` after they read `inputs`."""
        if not self.critic_memory_size:
            return memory
        trunks = self.critic_trunks
        shares = jnp.split(memory, len(trunks), axis=-1)
        after = [trunk(inputs, share)[1] for trunk, share in zip(trunks, shares, strict=True)]
        return jnp.concatenate(after, axis=-1)

    def burned_in(self, lead: Rows, has_lead: jax.Array, rows: Rows) -> Rows:
        """Return `rows` with the actor's and critics' memory in the first row refreshed by burn-in.

        The networks run over `lead`, the rows just before the window, because a stored recurrent
        state goes stale as the weights change (Kapturowski et al. 2019). Where `has_lead[batch]` is
        false, no rows precede the window, and the stored state is kept.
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


def refuse_critic_only(policy: Policy, kind: str) -> None:
    """Raise a `SettingError` if any observation leaf is `critic_only`.

    This check is for learners whose Q-network is part of the policy. `kind` names the learner in
    the message.
    """
    if policy.unseen:
        raise SettingError(
            "network.inputs",
            f"{kind} acts by its critic, so nothing can be critic_only. "
            "Use sac or ppo, or drop the entry with env.drop.",
        )
