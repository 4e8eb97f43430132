"""The parallelised Q-network (Gallici et al. 2024): Q-learning on rollouts, with no replay.

Many environments and layer norms keep it stable, so it needs no target network either.
"""

from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.hyperparameters import traced
from canter.core.records import Batch, Metrics
from canter.core.repetition import repeat
from canter.core.settings import Count, Number, Values, merge, setting
from canter.learners.base import Problem, Update
from canter.learners.q_learner import QLearner, QLearnerSettings, QNetwork
from canter.learners.rollout import Minibatch, Rollout
from canter.learners.settings import RolloutLearnerSettings
from canter.maths.muon import new_optimiser
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy

_FOR_CAMERAS: Values = {
    "learner": {
        "optimiser": "muon",
        "learning_rate": 8e-4,
        "batch": 256,
        "epochs": 2,
        "gae_lambda": 0.7,
        # With no replay, an action's value is learned only while that action is still tried. So a
        # little exploration for most of the run is better than much at its start.
        "epsilon": 0.25,
        "exploration": 0.7,
    },
    "network": {"subtract_background": True},
}


class PQNSettings(QLearnerSettings, RolloutLearnerSettings):
    """The `learner` section of PQN."""

    epochs: Count = setting(4, "Passes over each rollout.", ge=1)
    gae_lambda: Number = setting(
        0.65, "The lambda of the returns: 0 trusts the next Q-value, and 1 the rewards.",
        traced=True, ge=0, le=1,
    )  # fmt: skip
    optimiser: Literal["adam", "muon"] = setting(
        "adam", "With `muon`, Muon steps the encoders and hidden layers, and Adam all the rest."
    )


class PQN(QLearner):
    """Q-learning towards the lambda-returns of each rollout, with epsilon-greedy exploration."""

    Settings = PQNSettings
    defaults: ClassVar[Values] = {
        "learner": {"batch": 128, "max_grad_norm": 10.0, "final_epsilon": 0.01},
        "network": {"hidden": [128, 128], "activation": "relu", "layer_norm": True},
    }

    settings: PQNSettings = traced()

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        defaults: Values = {"learner": {"rollout": problem.rollout_for(512)}}
        if problem.has_only_cameras:
            return merge(defaults, _FOR_CAMERAS)
        if problem.has_images:
            learner = {"epochs": 2, "learning_rate": 5e-4}
            return merge(defaults, {"learner": learner, "network": {"hidden": [256]}})
        hold = problem.suitable_hold if problem.is_plain else 1
        return merge(defaults, {"learner": {"hold": hold}})

    @classmethod
    def create(
        cls, settings: PQNSettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        policy = policy.with_noise(settings.epsilon)
        network = QNetwork.of(policy, problem, rng, settings.kind)
        hidden = {"shared", "encoder", "body"}
        optimiser = new_optimiser(settings.optimiser, network, settings.max_grad_norm, hidden)
        return cls(policy, network.stream_heads, optimiser, settings)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        settings = self.settings
        # A state's value is its best Q-value, so the rollout's targets are those of Q(lambda).
        rollout = Rollout.of(batch, self, settings)
        minibatches = rollout.shuffle(settings, key)
        _, rate = settings.rates(progress)

        def step(learner: Self, index: jax.Array) -> tuple[Self, Metrics]:
            minibatch = rollout.take(learner, *minibatches[index])
            loss, gradient = jax.value_and_grad(learner._loss)(learner.network, minibatch)
            return learner._stepped(gradient, rate), {"critic/loss": loss}

        learner, metrics = repeat(step, self, minibatches.count)
        learner, scheduled = learner._annealed(settings, progress)
        return Update(learner, metrics | scheduled | rollout.metrics)

    def _loss(self, network: QNetwork, minibatch: Minibatch) -> jax.Array:
        rows, samples, counted = minibatch
        errors = self._chosen_values(network, rows, samples.action) - samples.target
        return weighted_mean(jnp.square(errors).mean(-1) / 2, counted)
