"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, arXiv 1812.05905)."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax

from canter.core.behaviour import Behaviour
from canter.core.devices import weighted_mean
from canter.core.errors import SettingError
from canter.core.records import Action, Batch, Metrics, Situation
from canter.core.settings import Count, Number, setting
from canter.core.tensors import static, stored
from canter.core.trees import filled, take, updated
from canter.learners.base import Learner, ReplayLearnerSettings
from canter.learners.optimiser import Adam
from canter.learners.repetition import once_in
from canter.maths.returns import n_step_sums
from canter.maths.schedules import Shape
from canter.networks.critic import Critic
from canter.networks.layers import Initialiser
from canter.networks.policy import Actor, Policy

Twins = tuple[Critic, Critic]


class SACSettings(ReplayLearnerSettings):
    schedule: Shape = setting("constant", "How learning rates fall to zero over the run.")
    max_grad_norm: Number | None = setting(
        None, "Each network's gradient is scaled down to this length. Null turns it off.", gt=0
    )
    rollout: Count = setting(8, "Decisions by each environment between updates.", ge=1)
    temperature: Number | None = setting(
        None, "A fixed weight for the entropy bonus. Null tunes it automatically.", ge=0
    )
    initial_temperature: Number = setting(0.2, "Where automatic tuning starts.", fixed=True, gt=0)
    target_entropy: Number | None = setting(
        None, "What automatic tuning aims for. Null means minus the number of action dimensions."
    )


def _least(critics: Twins, inputs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.minimum(*(critic(inputs, action) for critic in critics))


class SAC(Learner):
    Settings = SACSettings
    defaults: ClassVar[dict[str, Any]] = {
        "env": {"count": 4},
        "network": {
            "hidden": [128, 128],
            "activation": "relu",
            "normalize": False,
            "deviation": "state",
            "squash": True,
        },
        "rewards": {"extrinsic": {"normalize": False}},
    }

    policy: Policy = stored("policy")
    critics: Twins = stored("critics")
    targets: Twins = stored("target_critics")
    log_temperature: jax.Array = stored("log_temperature")
    actor_optimiser: Adam = stored("optimiser.actor")
    critic_optimiser: Adam = stored("optimiser.critics")
    temperature_optimiser: Adam = stored("optimiser.temperature")
    settings: SACSettings = static()

    @classmethod
    def defaults_for(cls, behaviour: Behaviour, lanes: int) -> dict[str, Any]:
        return {"learner": {"rollout": max(32 // lanes, 1)}}

    @classmethod
    def create(cls, settings: SACSettings, policy: Policy, streams: int, rng: Initialiser) -> Self:
        behaviour = policy.behaviour
        if behaviour.codec.branches:
            raise SettingError(
                "learner.kind", f"sac needs continuous actions, not {behaviour.action}. Use ppo."
            )
        if not policy.settings.squash:
            raise SettingError(
                "network.squash",
                "sac needs squashed actions: a clipped Gaussian can earn entropy without limit. "
                "Set it to true.",
            )
        inputs = policy.preprocessor.size + behaviour.codec.continuous
        first, second = (Critic(inputs, streams, policy.settings, rng) for _ in range(2))
        log_temperature = filled(math.log(settings.initial_temperature))
        return cls(
            policy=policy,
            critics=(first, second),
            targets=(first, second),
            log_temperature=log_temperature,
            actor_optimiser=Adam(policy.actor, settings.max_grad_norm),
            critic_optimiser=Adam((first, second), settings.max_grad_norm),
            temperature_optimiser=Adam(log_temperature),
            settings=settings,
        )

    @property
    def updates(self) -> jax.Array:
        return self.critic_optimiser.count

    @property
    def temperature(self) -> jax.Array:
        fixed = self.settings.temperature
        return jnp.exp(self.log_temperature) if fixed is None else jnp.float32(fixed)

    def values(self, situation: Situation, action: Action | None) -> jax.Array:
        action = self.policy(situation)[0].mode() if action is None else action
        inputs = self.policy.preprocessor(situation.observation)
        return _least(self.critics, inputs, action.continuous)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> tuple[Self, Metrics]:
        critic_key, actor_key = jax.random.split(key)
        actor_rate, critic_rate = self.settings.rates(progress)
        inputs = self.policy.preprocessor(batch.rows.situation.observation)
        learner, critic_metrics = self._update_critics(batch, inputs, critic_rate, critic_key)

        def update_actor(learner: Self) -> tuple[Self, Metrics]:
            mask = batch.rows.situation.mask[0]
            return learner._update_actor(inputs[0], mask, batch.valid[0], actor_rate, actor_key)

        delay = self.settings.policy_delay
        learner, actor_metrics = once_in(delay, self.updates, update_actor, learner)
        return learner, critic_metrics | actor_metrics

    def soft_targets(self, batch: Batch, inputs: jax.Array, key: jax.Array) -> jax.Array:
        """The n-step form of the paper's equations 3 and 5: `[batch, stream]`."""
        total, discount, reach = n_step_sums(batch.rewards, batch.discounts, batch.valid)
        ends = 1 if len(batch.valid) == 1 else (reach, jnp.arange(len(reach)))
        inputs, mask = take((inputs, batch.rows.situation.mask), ends)
        action, log_prob = self.policy.actor(inputs, mask).continuous.sample(key)
        # The actor maximises the sum over streams, so each carries an equal share of the bonus.
        bonus = -self.temperature * log_prob[:, None] / total.shape[-1]
        return total + discount * (_least(self.targets, inputs, action) + bonus)

    def _update_critics(
        self, batch: Batch, inputs: jax.Array, rate: jax.Array | float, key: jax.Array
    ) -> tuple[Self, Metrics]:
        target = self.soft_targets(batch, inputs, key)
        action, weights = batch.rows.action.continuous[1], batch.valid[0]

        def loss(critics: Twins) -> tuple[jax.Array, Metrics]:
            values = jnp.stack([critic(inputs[0], action) for critic in critics], axis=1)
            error = weighted_mean(jnp.square(values - target[:, None]) / 2, weights).mean()
            value = weighted_mean(values.sum(-1), weights).mean()
            return error, {"critic/loss": error, "critic/value": value}

        gradient, metrics = jax.grad(loss, has_aux=True)(self.critics)
        critics, optimiser = self.critic_optimiser.step(self.critics, gradient, rate)
        targets = optax.incremental_update(critics, self.targets, self.settings.tau)
        return updated(self, critics=critics, targets=targets, critic_optimiser=optimiser), metrics

    def _update_actor(
        self,
        inputs: jax.Array,
        mask: jax.Array,
        weights: jax.Array,
        rate: jax.Array | float,
        key: jax.Array,
    ) -> tuple[Self, Metrics]:
        def loss(actor: Actor) -> tuple[jax.Array, jax.Array]:
            action, log_prob = actor(inputs, mask).continuous.sample(key)
            value = _least(self.critics, inputs, action).sum(-1)
            entropy = -weighted_mean(log_prob, weights)
            return -weighted_mean(value, weights) - self.temperature * entropy, entropy

        (total, entropy), gradient = jax.value_and_grad(loss, has_aux=True)(self.policy.actor)
        actor, optimiser = self.actor_optimiser.step(self.policy.actor, gradient, rate)
        learner = updated(self, policy=updated(self.policy, actor=actor), actor_optimiser=optimiser)
        return learner._update_temperature(entropy, rate), {
            "policy/loss": total,
            "policy/entropy": entropy,
            "policy/temperature": self.temperature,
            "policy/learning_rate": jnp.float32(rate),
        }

    def _update_temperature(self, entropy: jax.Array, rate: jax.Array | float) -> Self:
        """Equation 18, stepped in the logarithm, which keeps the temperature positive."""
        if self.settings.temperature is not None:
            return self
        target = self.settings.target_entropy
        target = -self.policy.behaviour.codec.continuous if target is None else target
        log_temperature, optimiser = self.temperature_optimiser.step(
            self.log_temperature, entropy - target, rate
        )
        return updated(self, log_temperature=log_temperature, temperature_optimiser=optimiser)
