"""Proximal policy optimisation (Schulman et al. 2017)."""

import abc
from typing import ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean, weighted_means
from canter.core.hyperparameters import traced
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.repetition import repeat
from canter.core.settings import Number, Values, setting
from canter.core.tensors import stored
from canter.core.trees import PyTree, filled, select, updated
from canter.learners import ppo_defaults
from canter.learners.base import Learner, Problem, Update
from canter.learners.rollout import Minibatch, Rollout, Samples
from canter.learners.settings import RolloutLearnerSettings
from canter.maths.distributions import ActionDistribution
from canter.maths.optimiser import Adam
from canter.maths.schedules import anneal
from canter.networks.critic import Critic
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Trunk

CriticType = TypeVar("CriticType")

_MAX_LOG_RATIO = 20.0
"""A cap on log-ratios: far outside any clip range, but with a finite exponential."""
_RATE_FACTORS = (0.5, 1.2)
"""The least and the greatest factor by which one update changes the actor's learning rate."""
_LEAST_RATE_SHARE = 1e-3


class PPOSettings(RolloutLearnerSettings):
    """The `learner` section of PPO."""

    clip: Number = setting(
        0.2,
        "PPO's clip range: the probability ratio is clipped at 1 plus or minus this.",
        traced=True,
        gt=0,
    )
    final_clip: Number | None = setting(
        None, "`clip` moves linearly to this over the run.", traced=True, ge=0
    )
    final_gae_lambda: Number | None = setting(
        None, "`gae_lambda` moves linearly to this.", traced=True, ge=0, le=1
    )
    entropy: Number = setting(0.01, "The weight of the entropy bonus.", traced=True, ge=0)
    final_entropy: Number | None = setting(
        None, "`entropy` moves linearly to this.", traced=True, ge=0
    )
    value_weight: Number = setting(
        1.0, "The weight of the critic's loss in a shared encoder.", traced=True, gt=0
    )
    value_clip: Number | None = setting(
        None,
        "The clip range for a value's change in one update. Null turns value clipping off.",
        traced=True,
        gt=0,
    )
    separate_ratios: bool = setting(
        False, "Clip a ratio for each dimension and branch, and average the dimensions' entropy."
    )
    adaptive_kl: Number | None = setting(
        0.02,
        "The actor's learning rate is lowered as needed to keep the KL divergence of each update "
        "near this. Null: it is not.",
        traced=True,
        gt=0,
    )
    wait_for_reward: bool = setting(
        True, "The actor's learning rate is zero until the first reward that is not.", fixed=True
    )
    target_kl: Number | None = setting(
        None, "End an update before the first minibatch whose KL divergence exceeds this.",
        traced=True, gt=0,
    )  # fmt: skip


def clipped_objective(ratio: jax.Array, advantage: jax.Array, clip: jax.Array | float) -> jax.Array:
    """Return PPO's clipped surrogate objective for each sample (the paper's equation 7)."""
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def value_error(
    value: jax.Array, old: jax.Array, target: jax.Array, clip: float | None
) -> jax.Array:
    """Return half the squared error of `value` against `target`, with PPO's value clipping.

    Unless `clip` is None, the result is the larger of two errors: that of `value`, and that of
    `value` clipped to within `clip` of the `old` estimate.
    """
    error = jnp.square(value - target)
    if clip is not None:
        error = jnp.maximum(error, jnp.square(old + jnp.clip(value - old, -clip, clip) - target))
    return error / 2


class ClippedLearner(Learner, Generic[CriticType]):
    """PPO's update of the policy by the clipped objective. PPO and POCA each add their critic."""

    Settings = PPOSettings
    # A trained policy has found the reward already.
    warm_defaults: ClassVar[Values] = {"hold": 1, "wait_for_reward": False}

    policy: Policy = stored("policy")
    critic: CriticType = stored("critic")
    actor_optimiser: Adam = stored("optimiser.actor")
    """The optimiser of the actor and of the shared encoders."""
    critic_optimiser: Adam = stored("optimiser.critic")
    rate_share: jax.Array | None = stored("rate_share")
    """The share of its scheduled learning rate that the actor uses. None without `adaptive_kl`."""
    was_rewarded: jax.Array | None = stored("was_rewarded")
    """1 once any stream has paid a reward, and 0 before. None without `wait_for_reward`."""
    settings: PPOSettings = traced()

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        return ppo_defaults.defaults_for(problem)

    @classmethod
    def create(
        cls, settings: PPOSettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        critic = cls.new_critic(problem, policy, rng)
        actor_optimiser = Adam(policy.weights, settings.max_grad_norm, epsilon=1e-5)
        critic_optimiser = Adam(critic, settings.max_grad_norm, epsilon=1e-5)
        rate_share = None if settings.adaptive_kl is None else filled(1)
        was_rewarded = filled(0) if settings.wait_for_reward else None
        optimisers = actor_optimiser, critic_optimiser
        return cls(policy, critic, *optimisers, rate_share, was_rewarded, settings)

    @classmethod
    @abc.abstractmethod
    def new_critic(cls, problem: Problem, policy: Policy, rng: Initialiser) -> CriticType:
        """Build an untrained critic."""

    @property
    def updates(self) -> jax.Array:
        return self.critic_optimiser.count

    def inherits(self, name: str) -> bool:
        # Like the optimisers, the learning rate starts afresh.
        return name not in ("rate_share", "was_rewarded")

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        settings, limit = self.settings, self.settings.target_kl
        trace = anneal(settings.gae_lambda, settings.final_gae_lambda, "linear", progress)
        rollout = Rollout.of(batch, self, settings, self._log_probs, trace)
        minibatches = rollout.shuffle(settings, key)

        def step(learner: Self, index: jax.Array) -> tuple[Self, Metrics]:
            stepped, metrics = learner._descend(
                rollout.take(learner, *minibatches[index]), progress
            )
            if limit is None:
                return stepped, metrics
            return select(too_far(metrics), learner, stepped), metrics

        def too_far(metrics: Metrics) -> jax.Array:
            return metrics["policy/kl"] > (jnp.inf if limit is None else limit)

        learner = self._with_rewards_noted(batch)._with_rate_restarted(progress)
        learner, metrics = repeat(step, learner, minibatches.count, too_far)
        metrics |= rollout.metrics
        metrics["policy/learning_rate"] = jnp.float32(learner._rates(progress)[0])
        return Update(learner._with_rate_adapted(metrics["policy/kl"]), metrics)

    def _rates(self, progress: jax.Array) -> tuple[jax.Array | float, jax.Array | float]:
        """Return the actor's and the critic's learning rates."""
        actor, critic = self.settings.rates(progress)
        for factor in (self.rate_share, self.was_rewarded):
            actor = actor if factor is None else actor * factor
        return actor, critic

    def _with_rewards_noted(self, batch: Batch) -> Self:
        """Return the learner with `was_rewarded` set, if `batch` has any reward.

        Before the first reward, the advantages are only the untrained critic's errors. Once they
        are standardised, they would move the policy as far as real ones, to no purpose, and it
        might then never come upon the reward.
        """
        if self.was_rewarded is None:
            return self
        share = weighted_mean(jnp.any(batch.rewards != 0, -1).astype(jnp.float32), batch.valid)
        return updated(self, was_rewarded=jnp.where(share > 0, 1, self.was_rewarded))

    def _with_rate_restarted(self, progress: jax.Array) -> Self:
        """Return the learner with its full rate, if the schedule starts again at this update."""
        if self.rate_share is None:
            return self
        restarts = (progress > 0) & (progress == self.settings.schedule_start)
        return updated(self, rate_share=jnp.where(restarts, 1, self.rate_share))

    def _with_rate_adapted(self, kl: jax.Array) -> Self:
        """Return the learner with a new `rate_share`, after an update with this KL divergence.

        The divergence grows about as the square of the rate. The fourth root therefore corrects
        half of the error, so that one noisy update does not swing the rate.
        """
        if self.rate_share is None or self.settings.adaptive_kl is None:
            return self
        # Rounding can make a tiny divergence negative. An update without samples has NaN.
        factor = (self.settings.adaptive_kl / jnp.maximum(kl, 1e-12)) ** 0.25
        share = self.rate_share * jnp.where(jnp.isnan(kl), 1, jnp.clip(factor, *_RATE_FACTORS))
        return updated(self, rate_share=jnp.clip(share, _LEAST_RATE_SHARE, 1))

    def _log_probs(self, distribution: ActionDistribution, action: Action) -> jax.Array:
        """Return the log-probabilities of `action`, `[sample, ratio]`.

        The last axis has size 1, or with `separate_ratios` one element for each continuous
        dimension and discrete branch.
        """
        if self.settings.separate_ratios:
            return distribution.part_log_probs(action)
        return distribution.log_prob(action)[:, None]

    def _descend(self, minibatch: Minibatch, progress: jax.Array) -> tuple[Self, Metrics]:
        """Take one gradient step of the actor and of the critic."""
        weights, critic = self.policy.weights, self.critic
        actor_rate, critic_rate = self._rates(progress)
        gradients, metrics = jax.grad(self._loss, (0, 1), has_aux=True)(
            weights, critic, minibatch, progress
        )
        weights, actor_optimiser = self.actor_optimiser.step(weights, gradients[0], actor_rate)
        critic, critic_optimiser = self.critic_optimiser.step(critic, gradients[1], critic_rate)
        learner = updated(
            self,
            policy=self.policy.with_weights(weights),
            critic=critic,
            actor_optimiser=actor_optimiser,
            critic_optimiser=critic_optimiser,
        )
        return learner, metrics

    def _loss(
        self, weights: PyTree, critic: CriticType, minibatch: Minibatch, progress: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        settings, policy = self.settings, self.policy.with_weights(weights)
        rows, samples, counted = minibatch
        clip = anneal(settings.clip, settings.final_clip, "linear", progress)
        bonus = anneal(settings.entropy, settings.final_entropy, "linear", progress)
        inputs = policy.read(rows)
        distribution = policy.actor.over(inputs, rows)
        log_ratio = self._log_probs(distribution, samples.action) - samples.log_prob
        log_ratio = jnp.minimum(log_ratio, _MAX_LOG_RATIO)
        ratio = jnp.exp(log_ratio)
        critic_loss, terms = self._critic_terms(critic, policy, inputs, rows, samples)
        sharing = max(policy.behaviour.codec.continuous, 1) if settings.separate_ratios else 1
        entropy = distribution.continuous.entropy() / sharing + distribution.discrete.entropy()
        terms |= {
            "policy/loss": -clipped_objective(ratio, samples.advantage[:, None], clip).mean(-1),
            "policy/entropy": entropy,
            # Unbiased like the plain -log_ratio, but never negative and far less noisy.
            "policy/kl": (ratio - 1 - log_ratio).sum(-1),
            "policy/clipped_share": (jnp.abs(ratio - 1) > clip).mean(-1),
        }
        loss = terms["policy/loss"] - bonus * terms["policy/entropy"]
        loss += settings.value_weight * critic_loss
        return weighted_mean(loss, counted), weighted_means(terms, counted)

    @abc.abstractmethod
    def _critic_terms(
        self, critic: CriticType, policy: Policy, inputs: Inputs, rows: Rows, samples: Samples
    ) -> tuple[jax.Array, Metrics]:
        """Return the critic's loss and its metrics, each `[sample]`."""


class PPO(ClippedLearner[Critic]):
    """Proximal policy optimisation, with a critic that estimates state values."""

    @classmethod
    def new_critic(cls, problem: Problem, policy: Policy, rng: Initialiser) -> Critic:
        return Critic(policy, problem.streams, rng)

    @property
    def critic_trunks(self) -> tuple[Trunk, ...]:
        return (self.critic.trunk,)

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        return self.critic.over(inputs, rows)

    def _critic_terms(
        self, critic: Critic, policy: Policy, inputs: Inputs, rows: Rows, samples: Samples
    ) -> tuple[jax.Array, Metrics]:
        value, clip = critic.over(inputs, rows), self.settings.value_clip
        loss = value_error(value, samples.value, samples.target, clip).mean(-1)
        return loss, {"critic/loss": loss}
