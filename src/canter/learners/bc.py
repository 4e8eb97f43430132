"""Behavioural cloning: supervised learning of the actions in demonstrations."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean, weighted_means
from canter.core.hyperparameters import is_nonzero, traced
from canter.core.records import Batch, Metrics
from canter.core.settings import Number, Values, setting
from canter.core.tensors import stored
from canter.core.trees import PyTree, updated
from canter.experience.demonstrations import Demonstrations
from canter.learners.base import Learner, Problem, Update
from canter.learners.cloning import cloning_terms, demo_windows
from canter.learners.settings import OfflineLearnerSettings
from canter.maths.optimiser import Adam
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy

_MOST_ASSESSED = 2048
"""At most this many held-out decisions are scored. A larger set is subsampled evenly."""


class BCSettings(OfflineLearnerSettings):
    """The `learner` section of behavioural cloning."""

    dropout: Number = setting(
        0.0,
        "The share of hidden units that dropout zeroes in training.",
        traced="unless zero",
        ge=0,
        lt=1,
    )


class BC(Learner):
    """Behavioural cloning: an offline learner that fits the policy to demonstrated actions."""

    Settings = BCSettings
    offline = True
    why_no_critic = "it imitates demonstrations, and estimates no values"
    defaults: ClassVar[Values] = {
        "learner": {"max_grad_norm": None},
        "network": {"hidden": [128, 128], "activation": "relu", "burn_in": 16},
        "metrics": {"every": 8192},
    }

    policy: Policy = stored("policy")
    optimiser: Adam = stored("optimiser.actor")
    settings: BCSettings = traced()

    @classmethod
    def create(
        cls, settings: BCSettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        return cls(policy, Adam(policy.weights, settings.max_grad_norm), settings)

    @property
    def updates(self) -> jax.Array:
        return self.optimiser.count

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        (rate, _), share = self.settings.rates(progress), self.settings.dropout

        def dropout(layer: int, units: jax.Array) -> jax.Array:
            is_kept = jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - share, units.shape)
            return units * is_kept / (1 - share)

        def loss(weights: PyTree) -> tuple[jax.Array, Metrics]:
            policy = self.policy.with_weights(weights)
            applied = dropout if is_nonzero(share) else None
            terms = cloning_terms(policy, batch.rows, batch.valid, applied)
            total = weighted_mean(terms["loss"] + terms["width_loss"], batch.weights.ravel())
            return total, self._metrics("cloning/", terms, batch.weights)

        gradient, metrics = jax.grad(loss, has_aux=True)(self.policy.weights)
        weights, optimiser = self.optimiser.step(self.policy.weights, gradient, rate)
        learner = updated(self, policy=self.policy.with_weights(weights), optimiser=optimiser)
        return Update(learner, metrics | {"policy/learning_rate": jnp.float32(rate)})

    def assess(self, demos: Demonstrations) -> Metrics:
        """Return the loss and accuracy on the held-out rows, or NaN if no rows are held out."""
        length, rows = self.policy.settings.window[1], demos.tape.ring.capacity
        count = -(-min(rows, _MOST_ASSESSED) // length)
        stride = jnp.maximum((rows - demos.held_from) / count, length)
        starts = demos.held_from + (stride * jnp.arange(count)).astype(jnp.int32)
        window = demo_windows(self, demos, starts, length)
        terms = cloning_terms(self.policy, window.rows, window.valid)
        metrics = self._metrics("cloning/held_out_", terms, window.weights)
        return {name: jnp.where(window.valid.any(), x, jnp.nan) for name, x in metrics.items()}

    def _metrics(self, prefix: str, terms: dict[str, jax.Array], weights: jax.Array) -> Metrics:
        names = ["loss", *["accuracy"] * bool(self.policy.behaviour.codec.branches)]
        return weighted_means({prefix + name: terms[name] for name in names}, weights.ravel())
