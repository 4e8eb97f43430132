"""Behavioural cloning: supervised learning of the actions in demonstrations."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.hyperparameters import traced
from canter.core.records import Batch, Metrics
from canter.core.settings import Values
from canter.core.tensors import stored
from canter.core.trees import PyTree, updated
from canter.experience.demonstrations import Demonstrations
from canter.learners.base import Learner, Problem, Update
from canter.learners.cloning import cloning_metrics, dropout_of, held_out_metrics, window_terms
from canter.learners.settings import ClonedPolicySettings
from canter.maths.optimiser import Adam
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy


class BC(Learner):
    """Behavioural cloning: an offline learner that fits the policy to demonstrated actions."""

    Settings = ClonedPolicySettings
    offline = True
    why_no_critic = "it imitates demonstrations, and estimates no values"
    defaults: ClassVar[Values] = {
        "learner": {"max_grad_norm": None},
        "network": {"hidden": [128, 128], "activation": "relu", "burn_in": 16},
        "metrics": {"every": 8192},
    }

    policy: Policy = stored("policy")
    optimiser: Adam = stored("optimiser.actor")
    settings: ClonedPolicySettings = traced()

    @classmethod
    def create(
        cls, settings: ClonedPolicySettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        return cls(policy, Adam(policy.weights, settings.max_grad_norm), settings)

    @property
    def updates(self) -> jax.Array:
        return self.optimiser.count

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        (rate, _), dropout = self.settings.rates(progress), dropout_of(self.settings.dropout, key)

        def loss(weights: PyTree) -> tuple[jax.Array, Metrics]:
            policy = self.policy.with_weights(weights)
            terms = window_terms(policy, batch.rows, batch.valid, dropout)
            total = weighted_mean(terms["loss"] + terms["width_loss"], batch.weights.ravel())
            return total, cloning_metrics(policy, "cloning/", terms, batch.weights)

        gradient, metrics = jax.grad(loss, has_aux=True)(self.policy.weights)
        weights, optimiser = self.optimiser.step(self.policy.weights, gradient, rate)
        learner = updated(self, policy=self.policy.with_weights(weights), optimiser=optimiser)
        return Update(learner, metrics | {"policy/learning_rate": jnp.float32(rate)})

    def assess(self, demos: Demonstrations) -> Metrics:
        return held_out_metrics(self, demos)
