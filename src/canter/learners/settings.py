"""The settings that learners share."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

import jax
from pydantic import Field

from canter.core.settings import Count, Number, Section, Values, setting
from canter.maths.schedules import Shape, anneal


class StepFootprint(NamedTuple):
    """What one gradient step holds in memory, for the estimate that is made before a run."""

    decisions: int
    passes: int = 1
    """How many times each decision goes through the policy."""
    floats: int = 0
    """The further floats for each decision."""


class LearnerSettings(Section):
    """The keys of the `learner` section that every learner has."""

    in_reward_units: ClassVar[tuple[str, ...]] = ()
    """The names of the settings whose values are in the units of the environment's reward."""

    kind: str = setting("ppo", "The update rule.", fixed=True)
    learning_rate: Number = setting(1e-3, "Adam's step size.", traced=True, ge=0)
    critic_learning_rate: Number | None = setting(
        None, "Adam's step size for the critic. Null means `learning_rate`.", traced=True, ge=0
    )
    schedule: Shape = setting("linear", "How learning rates fall over the run.")
    final_rate_share: Number = setting(
        0.0, "The share of each learning rate that `schedule` ends at.", traced=True, ge=0, le=1
    )
    max_grad_norm: Number | None = setting(
        0.5, "Each network's gradient is scaled down to this length. Null turns it off.",
        traced=True, gt=0,
    )  # fmt: skip
    rollout: Count = setting(128, "Decisions by each environment between updates.", ge=1)
    batch: Count = setting(256, "Decisions in each gradient step.", ge=1)

    @classmethod
    def implied_defaults(cls, given: Mapping[str, object]) -> Values:
        """Return the defaults of other sections that follow from the `given` keys of this section.

        If `given` sets any key in `in_reward_units`, reward normalisation defaults to off, because
        normalising would change what that value means.
        """
        needs_raw_rewards = any(given.get(name) for name in cls.in_reward_units)
        return {"rewards": {"extrinsic": {"normalize": False}}} if needs_raw_rewards else {}

    def rates(self, progress: jax.Array) -> tuple[jax.Array | float, jax.Array | float]:
        """Return the actor's and the critic's learning rates at `progress`, from 0 to 1."""
        actor, critic = self.learning_rate, self.critic_learning_rate
        critic = actor if critic is None else critic

        def scheduled(rate: float) -> jax.Array | float:
            return anneal(rate, rate * self.final_rate_share, self.schedule, progress)

        return scheduled(actor), scheduled(critic)

    def step_footprint(self, collected: int) -> StepFootprint:
        """Return the size of a gradient step, if an iteration has `collected` this many steps."""
        return StepFootprint(self.batch)


class ExploringLearnerSettings(LearnerSettings):
    """The settings of a learner that collects its own experience."""

    hold: Count = setting(
        1, "Exploration noise is held for up to this many decisions. 1 draws it anew each time.",
        ge=1, le=2**20,
    )  # fmt: skip
    hold_until: Number | None = setting(
        None, "The share of the run over which holds shrink to one decision. Null: they never do.",
        gt=0,
    )  # fmt: skip
    hold_share: Number | None = setting(
        None, "Holds last at most this share of the mean episode so far. Null: no such limit.",
        gt=0,
    )  # fmt: skip


class RolloutLearnerSettings(ExploringLearnerSettings):
    """The settings of an on-policy learner, whose `update` gets each whole rollout."""

    epochs: Count = setting(10, "Passes over each rollout.", ge=1)
    gae_lambda: Number = setting(
        0.95, "GAE's lambda: 0 trusts the critic, and 1 the rewards.", traced=True, ge=0, le=1
    )
    horizon: Count | None = setting(
        None,
        "Decisions after which an advantage bootstraps wholly from the critic. Null: never.",
        ge=1,
    )

    def step_footprint(self, collected: int) -> StepFootprint:
        return StepFootprint(min(self.batch, collected))


class OfflineLearnerSettings(LearnerSettings):
    """The settings of a learner that trains on demonstrations alone."""

    rollout: Count = setting(32, "Gradient steps in each iteration.", ge=1)
    held_out: Number = setting(
        0.1,
        "The share of the demonstrations that is scored, and not trained on.",
        fixed=True,
        ge=0,
        lt=1,
    )


class ReplayLearnerSettings(ExploringLearnerSettings):
    """The settings of an off-policy learner, whose `update` gets one batch from the replay."""

    warmup: Count = setting(1000, "Steps of uniformly random actions before any update.", ge=0)
    random_share: Number = setting(
        0.0, "The share of uniformly random actions after the warm-up.", traced=True, ge=0, le=1
    )
    updates_per_step: Number = setting(0.5, "Gradient steps for each agent decision.", gt=0)
    tau: Number = setting(
        0.01, "How far each update moves the target networks.", traced=True, gt=0, le=1
    )


class ActorCriticSettings(ReplayLearnerSettings):
    """The settings that SAC and TD3 share."""

    critic_optimiser: Literal["adam", "muon"] = setting(
        "adam", "With `muon`, Muon steps the critics' hidden layers, and Adam all the rest."
    )
    policy_delay: Count = setting(2, "Critic updates for each update of the actor.", ge=1)
    atoms: Annotated[Count, Field(ge=3, le=1001)] | None = setting(
        None,
        "Each critic learns the return's distribution over this many values. Null: only its mean.",
        fixed=True,
    )
