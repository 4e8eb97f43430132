"""Twin delayed DDPG (Fujimoto et al. 2018), and plain DDPG (Lillicrap et al. 2016) as a preset."""

from typing import Self

import jax
import jax.numpy as jnp
from pydantic import field_validator

from canter.core.devices import weighted_mean
from canter.core.errors import SettingError
from canter.core.hyperparameters import is_nonzero, traced
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.repetition import once_in
from canter.core.settings import Count, Number, Values, merge, setting
from canter.core.tensors import stored
from canter.core.trees import blended, updated
from canter.learners import replay_defaults
from canter.learners.base import Learner, Problem, Update
from canter.learners.ensemble import Bootstrap, CriticFit, Ensemble
from canter.learners.settings import ActorCriticSettings
from canter.learners.transitions import Transitions
from canter.maths.optimiser import Adam
from canter.networks.layers import Initialiser
from canter.networks.policy import Actor, Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Trunk


class TD3Settings(ActorCriticSettings):
    """The `learner` section of TD3 and DDPG. Noise is in units in which actions span -1 to 1."""

    in_reward_units = ("target_clip", "action_penalty")

    critics: Count = setting(
        2, "The number of Q-functions. A target uses their lowest value.", fixed=True, ge=1, le=64
    )
    action_noise: Number = setting(
        0.1, "The standard deviation of the exploration noise.", traced=True, ge=0
    )
    target_noise: Number = setting(
        0.2, "The standard deviation of the noise in a target's action.", traced="unless zero", ge=0
    )
    target_noise_clip: Number = setting(
        0.5, "The limit on the size of `target_noise`.", traced=True, ge=0
    )
    action_penalty: Number = setting(
        0.0, "The weight of the actor's mean squared action.", traced=True, ge=0
    )
    target_clip: tuple[Number, Number] | None = setting(
        None, "The lowest and the highest return there can be, which targets are kept between.",
        traced=True,
    )  # fmt: skip

    @field_validator("target_clip")
    @classmethod
    def _is_ordered(cls, limits: tuple[float, float] | None) -> tuple[float, float] | None:
        if limits and limits[0] >= limits[1]:
            raise ValueError("should be [lowest, highest]")
        return limits


class TD3(Learner):
    """A deterministic actor with twin critics, delayed actor updates and smoothed targets."""

    Settings = TD3Settings
    follows_anchor = True
    # At a constant learning rate a deterministic policy's return keeps oscillating, and the run may
    # end in a dip.
    defaults = merge(
        replay_defaults.DEFAULTS, {"learner": {"schedule": "linear"}, "network": {"squash": True}}
    )
    actions = ("continuous",)
    head = "greedy"

    policy: Policy = stored("policy")
    target_actor: Actor = stored("target_actor")
    ensemble: Ensemble = stored("critics")
    actor_optimiser: Adam = stored("optimiser.actor")
    settings: TD3Settings = traced()

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        # Far from a sparse reward the critic is flat, and would let actions drift to their bounds.
        searching = {"action_noise": 0.2, "action_penalty": 1.0}
        learner = searching if problem.relabels else {}
        return merge(replay_defaults.for_actor_critic(problem), {"learner": learner})

    @classmethod
    def create(
        cls, settings: TD3Settings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        if not policy.settings.squash:
            raise SettingError(
                "network.squash",
                f"{settings.kind} needs squashed actions: its actor would climb the critic far "
                "past the bounds. Set it to true.",
            )
        policy = policy.with_noise(settings.action_noise)
        ensemble = Ensemble(settings.critics, policy, problem.streams, settings, rng)
        optimiser = Adam(policy.actor, settings.max_grad_norm)
        return cls(policy, policy.actor, ensemble, optimiser, settings)

    @property
    def updates(self) -> jax.Array:
        return self.ensemble.optimiser.count

    @property
    def critic_trunks(self) -> list[Trunk]:
        return self.ensemble.trunks

    def with_targets_level(self) -> Self:
        return updated(self, target_actor=self.policy.actor)

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        return self.ensemble.values(self.policy, inputs, rows, action)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        settings, transitions = self.settings, Transitions.of(batch)
        actor_rate, critic_rate = settings.rates(progress)
        ensemble, policy, fit = self.ensemble.fitted(
            self.policy, transitions, self.bootstrap(transitions, key), critic_rate
        )
        learner, metrics = once_in(
            settings.policy_delay,
            self.updates,
            lambda learner: learner._update_actor(transitions, fit, actor_rate),
            updated(self, policy=policy.with_noise(settings.action_noise), ensemble=ensemble),
        )
        return Update(learner, fit.metrics | metrics, fit.errors)

    def bootstrap(self, transitions: Transitions, key: jax.Array) -> Bootstrap:
        """Return the target actor's next actions, with their noise (the paper's equation 14)."""
        settings, later = self.settings, self.policy.read(transitions.later)
        action = transitions.end_distribution(self.target_actor, later).mode()
        continuous = action.continuous
        if is_nonzero(settings.target_noise):
            noise = settings.target_noise * jax.random.normal(key, continuous.shape)
            noise = jnp.clip(noise, -settings.target_noise_clip, settings.target_noise_clip)
            continuous = jnp.clip(continuous + noise, -1, 1)
        no_bonus = jnp.zeros((len(continuous), 1))
        return Bootstrap(later, continuous, action.discrete, no_bonus, settings.target_clip)

    def _update_actor(
        self, transitions: Transitions, fit: CriticFit, rate: jax.Array | float
    ) -> tuple[Self, Metrics]:
        settings = self.settings

        def loss(actor: Actor) -> tuple[jax.Array, Actor]:
            distribution, actor = actor.in_training(fit.inputs, transitions.rows)
            action = distribution.mode()
            value = self.ensemble.least(fit.features[:1], action.continuous, action.discrete)
            penalty = settings.action_penalty * jnp.square(action.continuous).mean(-1)
            if anchor := transitions.anchor:
                distances = distribution.distance_to(anchor.action)
                penalty += transitions.anchor_loss(distances, value.sum(-1))
            if transitions.imitation is not None:
                penalty += transitions.imitation_loss(action.continuous)
            return weighted_mean(penalty - value.sum(-1), transitions.weights), actor

        (total, actor), gradient = jax.value_and_grad(loss, has_aux=True)(self.policy.actor)
        actor, optimiser = self.actor_optimiser.step(actor, gradient, rate)
        actor = updated(actor, body=actor.body.constrained())
        learner = updated(
            self,
            policy=updated(self.policy, actor=actor),
            target_actor=blended(self.target_actor, actor, settings.tau),
            ensemble=self.ensemble.with_targets_moved(settings.tau),
            actor_optimiser=optimiser,
        )
        return learner, {"policy/loss": total, "policy/learning_rate": jnp.float32(rate)}


class DDPG(TD3):
    """TD3 with one critic, no delay of the actor's updates, and no noise in the targets."""

    defaults = merge(
        TD3.defaults, {"learner": {"critics": 1, "policy_delay": 1, "target_noise": 0}}
    )

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        return merge(super().defaults_for(problem), {"learner": {"policy_delay": 1}})
