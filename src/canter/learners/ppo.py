"""Proximal policy optimisation (Schulman et al. 2017)."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.devices import weighted_mean, weighted_means
from canter.core.records import Action, Batch, Metrics, Situation
from canter.core.settings import Count, Number, setting
from canter.core.tensors import static, stored
from canter.core.trees import merge_leading, select, take, updated
from canter.learners.base import Learner, LearnerSettings
from canter.learners.minibatches import Minibatches
from canter.learners.optimiser import Adam
from canter.learners.repetition import repeat
from canter.maths.moments import explained_variance, standardise
from canter.maths.returns import generalised_advantages
from canter.maths.schedules import anneal
from canter.networks.critic import Critic
from canter.networks.layers import Initialiser
from canter.networks.policy import Actor, Policy

_MAX_LOG_RATIO = 20.0
"""Far outside any clip range, and small enough that its exponential is finite."""


class PPOSettings(LearnerSettings):
    epochs: Count = setting(10, "Passes over each rollout.", ge=1)
    gae_lambda: Number = setting(0.95, "0 trusts the critic; 1 trusts the rewards.", ge=0, le=1)
    clip: Number = setting(0.2, "How far a probability ratio may leave 1 and still gain.", gt=0)
    final_clip: Number | None = setting(None, "`clip` moves linearly to this over the run.", ge=0)
    entropy: Number = setting(0.01, "The weight of the entropy bonus.", ge=0)
    final_entropy: Number | None = setting(None, "`entropy` moves linearly to this.", ge=0)
    value_clip: Number | None = setting(
        None, "How far a value may move in one update and still gain. Null turns it off.", gt=0
    )
    target_kl: Number | None = setting(
        None, "End an update before the first minibatch whose KL divergence exceeds this.", gt=0
    )


class Samples(NamedTuple):
    """Decisions along one axis, as they stood before the update."""

    inputs: jax.Array
    mask: jax.Array
    action: Action
    log_prob: jax.Array
    advantage: jax.Array
    value: jax.Array
    """`[sample, stream]`, like `target`."""
    target: jax.Array


def clipped_objective(ratio: jax.Array, advantage: jax.Array, clip: jax.Array | float) -> jax.Array:
    """The paper's equation 7, for each sample."""
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def value_error(
    value: jax.Array, old: jax.Array, target: jax.Array, clip: float | None
) -> jax.Array:
    """Half the squared error; with `clip`, moving further than that from `old` gains nothing."""
    error = jnp.square(value - target)
    if clip is not None:
        error = jnp.maximum(error, jnp.square(old + jnp.clip(value - old, -clip, clip) - target))
    return error / 2


class PPO(Learner):
    Settings = PPOSettings

    policy: Policy = stored("policy")
    critic: Critic = stored("critic")
    actor_optimiser: Adam = stored("optimiser.actor")
    critic_optimiser: Adam = stored("optimiser.critic")
    settings: PPOSettings = static()

    @classmethod
    def defaults_for(cls, behaviour: Behaviour, lanes: int) -> dict[str, Any]:
        learner: dict[str, Any] = {"rollout": max(2048 // lanes, 16)}
        if behaviour.codec.continuous:
            # A narrow Gaussian turns a small step into a large change, and a bonus widens it
            # without limit.
            learner |= {"learning_rate": 5e-4, "batch": 128, "entropy": 0.0}
        return {"learner": learner}

    @classmethod
    def create(cls, settings: PPOSettings, policy: Policy, streams: int, rng: Initialiser) -> Self:
        critic = Critic(policy.preprocessor.size, streams, policy.settings, rng)
        actor_optimiser = Adam(policy.actor, settings.max_grad_norm, epsilon=1e-5)
        critic_optimiser = Adam(critic, settings.max_grad_norm, epsilon=1e-5)
        return cls(policy, critic, actor_optimiser, critic_optimiser, settings)

    @property
    def updates(self) -> jax.Array:
        return self.critic_optimiser.count

    def values(self, situation: Situation, action: Action | None) -> jax.Array:
        return self.critic(self.policy.preprocessor(situation.observation))

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> tuple[Self, Metrics]:
        settings, limit = self.settings, self.settings.target_kl
        samples, valid = self._prepare(batch), batch.valid.ravel()
        decisions = settings.rollout * batch.valid.shape[1]
        minibatches = Minibatches.shuffle(valid, decisions, settings.batch, settings.epochs, key)

        def step(learner: Self, index: jax.Array) -> tuple[Self, Metrics]:
            chosen, weights = minibatches[index]
            stepped, metrics = learner._descend(take(samples, chosen), weights, progress)
            return (
                stepped if limit is None else select(too_far(metrics), learner, stepped)
            ), metrics

        def too_far(metrics: Metrics) -> jax.Array:
            return metrics["policy/kl"] > (jnp.inf if limit is None else limit)

        learner, metrics = repeat(step, self, minibatches.count, too_far)
        explained = explained_variance(samples.value.sum(-1), samples.target.sum(-1), valid)
        return learner, metrics | {
            "critic/explained_variance": explained,
            "policy/learning_rate": jnp.float32(settings.rates(progress)[0]),
        }

    def _prepare(self, batch: Batch) -> Samples:
        """Values and log-probabilities for a whole rollout at once, which keeps acting cheap."""
        situation = batch.rows.situation
        inputs = self.policy.preprocessor(situation.observation)
        values = self.critic(inputs)
        advantages = generalised_advantages(
            batch.rewards, batch.discounts, values, batch.valid, self.settings.gae_lambda
        )
        inputs, mask, values = take((inputs, situation.mask, values), slice(-1))
        action = take(batch.rows.action, slice(1, None))
        log_prob = self.policy.actor(inputs, mask).log_prob(action)
        advantage = standardise(advantages.sum(-1), batch.valid)
        samples = Samples(inputs, mask, action, log_prob, advantage, values, values + advantages)
        return merge_leading(samples)

    def _descend(
        self, samples: Samples, weights: jax.Array, progress: jax.Array
    ) -> tuple[Self, Metrics]:
        actor, critic = self.policy.actor, self.critic
        actor_rate, critic_rate = self.settings.rates(progress)
        gradient, metrics = jax.grad(self._actor_loss, has_aux=True)(
            actor, samples, weights, progress
        )
        actor, actor_optimiser = self.actor_optimiser.step(actor, gradient, actor_rate)
        loss, gradient = jax.value_and_grad(self._critic_loss)(critic, samples, weights)
        critic, critic_optimiser = self.critic_optimiser.step(critic, gradient, critic_rate)
        learner = updated(
            self,
            policy=updated(self.policy, actor=actor),
            critic=critic,
            actor_optimiser=actor_optimiser,
            critic_optimiser=critic_optimiser,
        )
        return learner, metrics | {"critic/loss": loss}

    def _actor_loss(
        self, actor: Actor, samples: Samples, weights: jax.Array, progress: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        settings = self.settings
        clip = anneal(settings.clip, settings.final_clip, "linear", progress)
        bonus = anneal(settings.entropy, settings.final_entropy, "linear", progress)
        distribution = actor(samples.inputs, samples.mask)
        log_ratio = distribution.log_prob(samples.action) - samples.log_prob
        log_ratio = jnp.minimum(log_ratio, _MAX_LOG_RATIO)
        ratio = jnp.exp(log_ratio)
        terms = {
            "policy/loss": -clipped_objective(ratio, samples.advantage, clip),
            "policy/entropy": distribution.entropy(),
            # Unbiased like the plain -log_ratio, but never negative and far less noisy.
            "policy/kl": ratio - 1 - log_ratio,
            "policy/clipped_share": jnp.abs(ratio - 1) > clip,
        }
        loss = weighted_mean(terms["policy/loss"] - bonus * terms["policy/entropy"], weights)
        return loss, weighted_means(terms, weights)

    def _critic_loss(self, critic: Critic, samples: Samples, weights: jax.Array) -> jax.Array:
        value = critic(samples.inputs)
        errors = value_error(value, samples.value, samples.target, self.settings.value_clip)
        return weighted_mean(errors.mean(-1), weights)
