"""Soft actor-critic with learned temperatures (Haarnoja et al. 2018, arXiv 1812.05905).

Over discrete choices it takes exact expectations instead of samples (Christodoulou 2019).
"""

import math
from typing import Self

import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.errors import SettingError
from canter.core.hyperparameters import traced
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.repetition import once_in
from canter.core.settings import Number, Values, merge, setting
from canter.core.tensors import stored
from canter.core.trees import filled, updated
from canter.learners import replay_defaults
from canter.learners.base import Learner, Problem, Update
from canter.learners.ensemble import Bootstrap, CriticFit, Ensemble
from canter.learners.settings import ActorCriticSettings
from canter.learners.transitions import Transitions
from canter.maths.distributions import ActionDistribution
from canter.maths.optimiser import Adam
from canter.networks.layers import Initialiser
from canter.networks.policy import Actor, Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Trunk

_MOST_DIMENSIONS_FOR_N_STEP = 6
"""An n-step return includes the cost of the noise in each dimension of the replayed actions.

With more dimensions, it can make all values negative, and the agent learns to end its episodes.
"""


class SACSettings(ActorCriticSettings):
    """The `learner` section of SAC."""

    in_reward_units = ("temperature",)

    temperature: Number | None = setting(
        None, "A fixed weight for the entropy bonus. Null tunes it automatically.",
        traced=True, ge=0,
    )  # fmt: skip
    initial_temperature: Number = setting(
        0.2, "Where automatic tuning starts.", fixed=True, traced=True, gt=0
    )
    target_entropy: Number | None = setting(
        None,
        "The entropy that tuning aims for in continuous actions. Null: minus their number.",
        traced=True,
    )
    target_entropy_share: Number = setting(
        0.2,
        "A discrete branch's target entropy, as a share of the most that its mask allows.",
        traced=True,
        gt=0,
        lt=1,
    )


class SAC(Learner):
    """Soft actor-critic for continuous, discrete and mixed actions.

    Each *part* of an action has its own temperature. The parts are the continuous vector, if there
    is one, and then each discrete branch.
    """

    Settings = SACSettings
    follows_anchor = True
    defaults = merge(
        replay_defaults.DEFAULTS,
        {"learner": {"policy_delay": 1}, "network": {"deviation": "state", "squash": True}},
    )

    policy: Policy = stored("policy")
    ensemble: Ensemble = stored("critics")
    log_temperatures: jax.Array = stored("log_temperature")
    """`[part]`: the logarithms of the learned entropy weights."""
    actor_optimiser: Adam = stored("optimiser.actor")
    temperature_optimiser: Adam = stored("optimiser.temperature")
    settings: SACSettings = traced()

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        defaults = replay_defaults.for_actor_critic(problem)
        dimensions = problem.behaviour.codec.continuous
        if "atoms" in defaults["learner"]:
            falling = {"schedule": "linear", "final_rate_share": 0.1}
            defaults["learner"] |= falling | {"target_entropy": -dimensions / 2}
            defaults["replay"] = {"n_step": 2 if dimensions <= _MOST_DIMENSIONS_FOR_N_STEP else 1}
        if not dimensions:
            # A discrete action's entropy is never negative. So an entropy bonus that starts larger
            # than the rewards accumulates in the Q-values, and dominates them for a long time.
            defaults["learner"] |= {"initial_temperature": 0.01}
        return defaults

    @classmethod
    def create(
        cls, settings: SACSettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        codec = problem.behaviour.codec
        if codec.continuous and not policy.settings.squash:
            raise SettingError(
                "network.squash",
                "sac needs squashed actions: a clipped Gaussian can earn entropy without limit. "
                "Set it to true.",
            )
        parts = bool(codec.continuous) + len(codec.branches)
        log_temperatures = filled(math.log(settings.initial_temperature), parts)
        return cls(
            policy=policy,
            ensemble=Ensemble(2, policy, problem.streams, settings, rng),
            log_temperatures=log_temperatures,
            actor_optimiser=Adam(policy.actor, settings.max_grad_norm),
            temperature_optimiser=Adam(log_temperatures),
            settings=settings,
        )

    @property
    def updates(self) -> jax.Array:
        return self.ensemble.optimiser.count

    @property
    def critic_trunks(self) -> list[Trunk]:
        return self.ensemble.trunks

    @property
    def temperatures(self) -> jax.Array:
        """`[part]`: the entropy weights in use, which are learned unless the settings fix them."""
        fixed, learned = self.settings.temperature, jnp.exp(self.log_temperatures)
        return learned if fixed is None else jnp.full_like(learned, fixed)

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        return self.ensemble.values(self.policy, inputs, rows, action)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        settings, transitions = self.settings, Transitions.of(batch)
        critic_key, actor_key = jax.random.split(key)
        actor_rate, critic_rate = settings.rates(progress)
        ensemble, policy, fit = self.ensemble.fitted(
            self.policy, transitions, self.bootstrap(transitions, critic_key), critic_rate
        )
        learner, metrics = once_in(
            settings.policy_delay,
            self.updates,
            lambda learner: learner._update_actor(transitions, fit, actor_rate, actor_key),
            updated(self, policy=policy, ensemble=ensemble.with_targets_moved(settings.tau)),
        )
        return Update(learner, fit.metrics | metrics, fit.errors)

    def bootstrap(self, transitions: Transitions, key: jax.Array) -> Bootstrap:
        """Return the policy's next actions, with their entropy bonus (the paper's equation 3)."""
        later = self.policy.read(transitions.later)
        action, entropies = _draw(transitions.end_distribution(self.policy.actor, later), key)
        # The actor maximises the sum over streams, so each carries an equal share of the bonus.
        bonus = (entropies * self.temperatures).sum(-1, keepdims=True) / transitions.total.shape[-1]
        return Bootstrap(later, *action, bonus)

    def _update_actor(
        self, transitions: Transitions, fit: CriticFit, rate: jax.Array | float, key: jax.Array
    ) -> tuple[Self, Metrics]:
        weights, temperatures = transitions.weights, self.temperatures

        def loss(actor: Actor) -> tuple[jax.Array, tuple[Actor, jax.Array, jax.Array]]:
            distribution, actor = actor.in_training(fit.inputs, transitions.rows)
            action, entropies = _draw(distribution, key)
            values = self.ensemble.least(fit.features, *action).sum(-1)
            if anchor := transitions.anchor:
                values -= transitions.anchor_loss(distribution.distance_to(anchor.action), values)
            if transitions.imitation is not None:
                mode = distribution.continuous.mode()
                values -= transitions.imitation_loss(mode, distribution.discrete)
            value = weighted_mean(values, weights)
            entropies = weighted_mean(entropies, weights)
            greatest = weighted_mean(distribution.discrete.greatest_entropies(), weights)
            return -value - (temperatures * entropies).sum(), (actor, entropies, greatest)

        (total, (actor, entropies, greatest)), gradient = jax.value_and_grad(loss, has_aux=True)(
            self.policy.actor
        )
        actor, optimiser = self.actor_optimiser.step(actor, gradient, rate)
        actor = updated(actor, body=actor.body.constrained())
        learner = updated(self, policy=updated(self.policy, actor=actor), actor_optimiser=optimiser)
        return learner._update_temperatures(entropies, greatest, rate), {
            "policy/loss": total,
            "policy/entropy": entropies.sum(),
            "policy/learning_rate": jnp.float32(rate),
            **dict(zip(self._temperature_names, temperatures, strict=True)),
        }

    def _update_temperatures(
        self, entropies: jax.Array, greatest: jax.Array, rate: jax.Array | float
    ) -> Self:
        """Return the learner after a gradient step on the temperatures, unless they are fixed.

        This is the paper's equation 18, applied to the logarithms so that the temperatures stay
        positive.
        """
        settings, dimensions = self.settings, self.policy.behaviour.codec.continuous
        if settings.temperature is not None:
            return self
        target = -dimensions if settings.target_entropy is None else settings.target_entropy
        targets = jnp.append(
            jnp.full(int(dimensions > 0), target), settings.target_entropy_share * greatest
        )
        logarithms, optimiser = self.temperature_optimiser.step(
            self.log_temperatures, entropies - targets, rate
        )
        return updated(self, log_temperatures=logarithms, temperature_optimiser=optimiser)

    @property
    def _temperature_names(self) -> list[str]:
        codec = self.policy.behaviour.codec
        parts = ["_continuous"] * bool(codec.continuous)
        parts += [f"_{branch}" for branch in range(len(codec.branches))]
        return [f"policy/temperature{part * (len(parts) > 1)}" for part in parts]


def _draw(
    distribution: ActionDistribution, key: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Return an action in the form that critics take, and the entropies `[sample, part]`.

    The action is a pair: a sample of the continuous vector, and the probabilities of the discrete
    choices. The continuous entropy is estimated from that one sample.
    """
    continuous, log_prob = distribution.continuous.sample(key)
    entropies = [-log_prob[:, None]] * bool(continuous.size) + [distribution.discrete.entropies()]
    return (continuous, distribution.discrete.probs), jnp.concatenate(entropies, axis=-1)
