"""What the training loop asks of a learner, and the settings that learners share."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import equinox as eqx
import jax

from canter.core.behaviour import Behaviour
from canter.core.records import Action, Batch, Metrics, Situation
from canter.core.settings import Count, Number, Section, setting
from canter.maths.schedules import Shape, anneal
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy


class LearnerSettings(Section):
    kind: str = setting("ppo", "The update rule.", fixed=True)
    learning_rate: Number = setting(1e-3, "Adam's step size for the actor.", ge=0)
    critic_learning_rate: Number | None = setting(
        None, "Adam's step size for the critic. Null means `learning_rate`.", ge=0
    )
    schedule: Shape = setting("linear", "How learning rates fall to zero over the run.")
    max_grad_norm: Number | None = setting(
        0.5, "Each network's gradient is scaled down to this length. Null turns it off.", gt=0
    )
    rollout: Count = setting(128, "Decisions by each environment between updates.", ge=1)
    batch: Count = setting(256, "Decisions in each gradient step.", ge=1)

    def rates(self, progress: jax.Array) -> tuple[jax.Array | float, jax.Array | float]:
        """The actor's and the critic's learning rates at this point of the run."""
        actor, critic = self.learning_rate, self.critic_learning_rate
        critic = actor if critic is None else critic
        return anneal(actor, 0, self.schedule, progress), anneal(critic, 0, self.schedule, progress)


class ReplayLearnerSettings(LearnerSettings):
    """A learner with these settings is given one batch of replayed windows for each update."""

    warmup: Count = setting(1000, "Steps of uniformly random actions before any update.", ge=0)
    updates_per_step: Number = setting(0.5, "Gradient steps for each agent decision.", gt=0)
    policy_delay: Count = setting(1, "Critic updates for each update of the actor.", ge=1)
    tau: Number = setting(0.01, "How far each update moves the target networks.", gt=0, le=1)


class Learner(eqx.Module):
    """An update rule with all its state: an immutable pytree, so saving it is a checkpoint."""

    Settings: ClassVar[type[LearnerSettings]]
    defaults: ClassVar[Mapping[str, Any]] = {}
    """What suits this learner in the other sections of the settings."""

    policy: eqx.AbstractVar[Policy]

    @classmethod
    def defaults_for(cls, behaviour: Behaviour, lanes: int) -> dict[str, Any]:
        """Further defaults, which depend on the spaces and on the number of environments."""
        return {}

    @classmethod
    @abc.abstractmethod
    def create(cls, settings: Any, policy: Policy, streams: int, rng: Initialiser) -> Self:
        """A new learner. Raises a `SettingError` if it cannot soundly train this policy."""

    @property
    @abc.abstractmethod
    def updates(self) -> jax.Array:
        """Gradient steps so far."""

    @abc.abstractmethod
    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> tuple[Self, Metrics]:
        """Learn from a whole rollout, or from one replayed batch. `progress` runs from 0 to 1."""

    @abc.abstractmethod
    def values(self, situation: Situation, action: Action | None) -> jax.Array:
        """The critic's estimate `[batch, stream]`; a Q-function's is for `action` or the mode."""
