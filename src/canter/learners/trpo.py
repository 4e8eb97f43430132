"""Trust region policy optimisation (Schulman et al. 2015)."""

from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.devices import weighted_mean
from canter.core.errors import SettingError
from canter.core.hyperparameters import is_nonzero, traced
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.settings import Count, Number, Values, setting
from canter.core.tensors import stored
from canter.core.trees import updated
from canter.learners.base import Learner, MemoryTrunk, Problem, Update
from canter.learners.baselines import LinearBaseline, NeuralBaseline
from canter.learners.kl_schedule import KLSchedule
from canter.learners.rollout import Minibatch, Rollout
from canter.learners.settings import RolloutLearnerSettings, StepFootprint
from canter.learners.trust_region import StepSearch, trusted_step
from canter.maths.distributions import ActionDistribution
from canter.maths.optimiser import moved, size_of
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs


class TRPOSettings(RolloutLearnerSettings):
    """TRPO's `learner` section. `learning_rate`, `batch` and `epochs` apply to the critic only."""

    target_kl: Number = setting(
        0.01, "The bound on each step's mean KL divergence.", traced=True, gt=0
    )
    damping: Number = setting(0.1, "Added to the diagonal of the Fisher matrix.", traced=True, ge=0)
    solver_steps: Count = setting(10, "Steps of conjugate gradient.", ge=1)
    backtracks: Count = setting(
        15, "Step lengths that the line search tries before giving up.", ge=1
    )
    shrink: Number = setting(
        0.8,
        "The line search multiplies the step length by this at each backtrack.",
        traced=True,
        gt=0,
        lt=1,
    )
    critic: Literal["neural", "linear"] = setting(
        "neural",
        "The critic: a network, or a linear regression on the inputs, the time and their squares.",
        fixed=True,
    )
    kl_step: Number = setting(
        0.0,
        "Every 10 updates, the KL bound rises by this if returns have risen, and otherwise falls "
        "by this.",
        traced="unless zero",
        ge=0,
    )
    min_kl: Number = setting(
        0.001, "The least that `kl_step` takes the bound to.", traced=True, gt=0
    )
    max_kl: Number = setting(0.02, "The most that `kl_step` takes the bound to.", traced=True, gt=0)

    def step_footprint(self, collected: int) -> StepFootprint:
        return StepFootprint(collected)  # The policy's step reads the whole rollout.


class TRPO(Learner):
    """TRPO: for each rollout, one natural-gradient step of the policy and a fit of the critic."""

    Settings = TRPOSettings
    defaults: ClassVar[Values] = {"learner": {"batch": 128, "epochs": 5}}
    refuses_cloning = "only a step within its trust region may move its policy"
    why_no_critic = "with learner.critic set to linear, its baseline is a regression"

    policy: Policy = stored("policy")
    baseline: NeuralBaseline | LinearBaseline = stored("critic")
    schedule: KLSchedule = stored("optimiser.kl_schedule")
    settings: TRPOSettings = traced()

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        network = {"hidden": [128], "activation": "relu"} if problem.has_images else {}
        return {"learner": {"rollout": problem.rollout_for(2048)}, "network": network}

    @classmethod
    def create(
        cls, settings: TRPOSettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        if settings.kl_step and not settings.min_kl <= settings.target_kl <= settings.max_kl:
            limits = f"min_kl ({settings.min_kl:g}) and max_kl ({settings.max_kl:g})"
            raise SettingError("learner.target_kl", f"with kl_step it must lie between {limits}.")
        kind = NeuralBaseline if settings.critic == "neural" else LinearBaseline
        baseline = kind(settings, policy, problem.streams, rng)
        return cls(policy, baseline, KLSchedule(problem.lanes), settings)

    @property
    def updates(self) -> jax.Array:
        return self.baseline.updates

    @property
    def critic_trunks(self) -> tuple[MemoryTrunk]:
        return (self.baseline.trunk,)

    @property
    def bound(self) -> jax.Array:
        """The current limit on a step's mean KL divergence."""
        settings = self.settings
        if not is_nonzero(settings.kl_step):
            return jnp.float32(settings.target_kl)
        return jnp.clip(settings.target_kl + self.schedule.offset, settings.min_kl, settings.max_kl)

    def with_lanes(self, lanes: int) -> Self:
        # A new lane opens an episode, which resets its return.
        returns = np.resize(self.schedule.open_returns, lanes)
        return updated(self, schedule=updated(self.schedule, open_returns=returns))

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        return self.baseline.over(inputs, rows)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        settings, schedule = self.settings, self.schedule
        rollout = Rollout.of(batch, self, settings)
        learner, metrics = self._improve(rollout.whole(self))
        # The critic is fitted after the policy's step, which may change the shared encoders that
        # the critic reads.
        baseline, fit = self.baseline.fitted(learner, rollout, progress, key)
        if is_nonzero(settings.kl_step):
            limits = settings.min_kl - settings.target_kl, settings.max_kl - settings.target_kl
            schedule = schedule.after(batch, settings.kl_step, *limits)
        metrics |= fit | rollout.metrics
        return Update(updated(learner, baseline=baseline, schedule=schedule), metrics)

    def _improve(self, minibatch: Minibatch) -> tuple[Self, Metrics]:
        """Take one step of the policy within the trust region."""
        (rows, samples, counted), settings = minibatch, self.settings

        def changed(change: jax.Array) -> Policy:
            return self.policy.with_weights(moved(self.policy.weights, change))

        def distributions(change: jax.Array) -> ActionDistribution:
            policy = changed(change)
            return policy.actor.over(policy.read(rows), rows)

        def surrogate(distribution: ActionDistribution) -> jax.Array:
            # Padding has no action of its own, and its ratio could overflow.
            log_ratio = distribution.log_prob(samples.action) - samples.log_prob
            return weighted_mean(jnp.exp(log_ratio * counted) * samples.advantage, counted)

        search = StepSearch(
            settings.damping, settings.solver_steps, settings.backtracks, settings.shrink
        )
        size = size_of(self.policy.weights)
        step = trusted_step(distributions, size, surrogate, counted, self.bound, search)
        return updated(self, policy=changed(step.change)), {
            "policy/loss": -step.gain,
            "policy/entropy": step.entropy,
            "policy/kl": step.kl,
            "policy/kl_bound": self.bound,
            "policy/step_fraction": step.fraction,
            "policy/rejected_share": jnp.float32(step.fraction == 0),
        }
