"""The settings that learners share."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from pydantic import Field, ValidationInfo, field_validator

from canter.core.settings import Count, Number, Section, Values, setting
from canter.learners.schedule_setting import Schedule
from canter.maths.schedules import anneal, interpolate, progress_since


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
    schedule: Schedule = setting(
        "linear",
        "How learning rates fall over the run: a shape, or `[step, rate]` points that replace "
        "`learning_rate`.",
        traced=True,
    )
    final_learning_rate: Number | None = setting(
        None, "The rate that `schedule` ends at. Null: see `final_rate_share`.", traced=True, ge=0
    )
    final_rate_share: Number = setting(
        0.0, "The share of each learning rate that `schedule` ends at.", traced=True, ge=0, le=1
    )
    schedule_start: Count = setting(
        0, "The step at which `learning_rate` starts to fall. A resume with a new rate sets it.",
        traced=True, ge=0,
    )  # fmt: skip
    critic_schedule_start: Count = setting(
        0, "The same for `critic_learning_rate`, if that is not null.", traced=True, ge=0
    )
    max_grad_norm: Number | None = setting(
        0.5, "Each network's gradient is scaled down to this length. Null turns it off.",
        traced=True, gt=0,
    )  # fmt: skip
    rollout: Count = setting(128, "Decisions by each environment between updates.", ge=1)
    batch: Count = setting(256, "Decisions in each gradient step.", ge=1)

    @field_validator("final_learning_rate")
    @classmethod
    def _fits_the_schedule(cls, rate: float | None, info: ValidationInfo) -> float | None:
        if rate is not None and info.data.get("schedule", "linear") not in ("linear", "cosine"):
            raise ValueError("should be null unless learner.schedule is linear or cosine")
        return rate

    @classmethod
    def implied_defaults(cls, given: Mapping[str, object]) -> Values:
        """Return the defaults that follow from the `given` keys of this section.

        If `given` sets any key in `in_reward_units`, reward normalisation defaults to off, because
        normalising would change what that value means. With a final rate, the rate has to move.
        """
        implied: Values = {}
        if any(given.get(name) for name in cls.in_reward_units):
            implied["rewards"] = {"extrinsic": {"normalize": False}}
        if given.get("final_learning_rate") is not None:
            implied["learner"] = {"schedule": "linear"}
        return implied

    def for_run_of(self, steps: int) -> Self:
        """Return a copy in which the schedule's steps are shares of a run of this many `steps`.

        A learner is built from this copy, because an update knows its `progress` and not its step.
        """
        shares: Values = {
            "schedule_start": self.schedule_start / steps,
            "critic_schedule_start": self.critic_schedule_start / steps,
        }
        if not isinstance(self.schedule, str):
            shares["schedule"] = tuple((step / steps, rate) for step, rate in self.schedule)
        return self.model_copy(update=shares)

    @property
    def base_rate(self) -> jax.Array | float:
        """`learning_rate`, or the highest rate of the points that replace it."""
        if isinstance(self.schedule, str):
            return self.learning_rate
        return jnp.array([rate for _, rate in self.schedule]).max()

    def rates(self, progress: jax.Array | float) -> tuple[jax.Array | float, jax.Array | float]:
        """Return the actor's and the critic's learning rates at `progress`, from 0 to 1."""
        schedule, critic, final = self.schedule, self.critic_learning_rate, self.final_learning_rate
        if not isinstance(schedule, str):
            rate, base = interpolate(schedule, progress), self.base_rate
            return rate, rate if critic is None else critic * jnp.where(base > 0, rate / base, 1)

        def scheduled(rate: float, start: float) -> jax.Array | float:
            end = rate * self.final_rate_share if final is None else final
            return anneal(rate, end, schedule, progress_since(start, progress))

        actor = scheduled(self.learning_rate, self.schedule_start)
        return actor, actor if critic is None else scheduled(critic, self.critic_schedule_start)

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
    held_out_part: Literal["last", "random"] = setting(
        "last", "Which episodes are held out: the `last` ones, or `random` ones.", fixed=True
    )


class ClonedPolicySettings(OfflineLearnerSettings):
    """The settings that cloning and IQL share."""

    dropout: Number = setting(
        0.0,
        "The share of the policy's hidden units that dropout zeroes in training.",
        traced="unless zero",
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
