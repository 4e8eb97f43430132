"""Implicit Q-learning (Kostrikov et al. 2022, arXiv 2110.06169).

It learns from logged steps alone, and never asks a critic about an action that the log lacks.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean, weighted_means
from canter.core.hyperparameters import traced
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.settings import Number, Values, merge, setting
from canter.core.tensors import stored
from canter.core.trees import Tree, blended, filled, updated
from canter.experience.demonstrations import Demonstrations
from canter.learners.base import Learner, Problem, Update
from canter.learners.cloning import cloning_terms, dropout_of, held_out_metrics
from canter.learners.settings import ClonedPolicySettings
from canter.learners.transitions import Transitions
from canter.maths.optimiser import Adam
from canter.maths.outliers import NEGLIGIBLE
from canter.maths.value_scale import ValueScale
from canter.networks.critic import Critic, QCritic, action_inputs
from canter.networks.layers import Initialiser
from canter.networks.policy import Actor, Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Encoders, Trunk


class IQLSettings(ClonedPolicySettings):
    """The `learner` section of IQL."""

    expectile: Number = setting(
        0.7,
        "A state's value is this expectile of its logged actions' values: at 0.5 their mean, and "
        "near 1 the best of them.",
        traced=True,
        ge=0.5,
        lt=1,
    )
    beta: Number = setting(
        3.0,
        "A logged action's weight is exp(`beta` times its advantage), with advantages scaled to a "
        "mean size of 1. At 0, IQL is cloning.",
        traced=True,
        ge=0,
    )
    max_weight: Number = setting(100.0, "No action weighs more than this.", traced=True, ge=1)
    tau: Number = setting(
        0.02, "How far each update moves the target networks.", traced=True, gt=0, le=1
    )


class Critics(NamedTuple):
    """The weights that the critics' learning rate applies to."""

    shared: Encoders
    q: Sequence[QCritic]
    v: Critic


class IQL(Learner):
    """IQL for continuous, discrete and mixed actions.

    A value network fits an upper expectile of the logged actions' Q-values, and two Q-networks
    bootstrap from it. The policy clones the log, with more weight on actions of higher advantage.
    All critics output values in the units of `scale`.
    """

    Settings = IQLSettings
    offline = needs_rewards = True
    defaults: ClassVar[Values] = {
        "learner": {
            "max_grad_norm": None,
            "schedule": "cosine",
            "held_out": 0.2,
            "held_out_part": "random",
        },
        "network": {"hidden": [128, 128], "activation": "relu", "layer_norm": True, "burn_in": 16},
        "metrics": {"every": 65_536},
        "checkpoint": {"every": 1_000_000},
    }

    policy: Policy = stored("policy")
    q_critics: Sequence[QCritic] = stored("q.online")
    q_targets: Sequence[QCritic] = stored("q.target")
    v_critic: Critic = stored("v")
    scale: ValueScale = stored("scale")
    actor_optimiser: Adam = stored("optimiser.actor")
    critic_optimiser: Adam = stored("optimiser.critics")
    settings: IQLSettings = traced()

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        codec = problem.behaviour.codec
        for_images = {"steps": 1_000_000, "learner": {"batch": 64}} if problem.has_images else {}
        if not codec.continuous:
            return for_images
        # A log has only one continuous action for each state. With a high expectile or large
        # critics, the critics' own errors would decide which actions look best.
        learner = {"expectile": 0.55, "beta": 4.0, "tau": 0.03}
        sizes = {"hidden": [256, 256], "layer_norm": False, "critic": {"hidden": [128, 128]}}
        # SAC and TD3 need squashed actions, and may go on from this policy.
        network = sizes | {"squash": not codec.unbounded}
        return merge({"learner": learner, "network": network}, for_images)

    @classmethod
    def create(
        cls, settings: IQLSettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        q = [_at_zero(QCritic(policy, problem.streams, rng)) for _ in range(2)]
        v = _at_zero(Critic(policy, problem.streams, rng))
        return cls(
            policy=policy,
            q_critics=q,
            q_targets=q,
            v_critic=v,
            scale=ValueScale(problem.streams),
            actor_optimiser=Adam(policy.actor, settings.max_grad_norm),
            critic_optimiser=Adam(Critics(policy.shared, q, v), settings.max_grad_norm),
            settings=settings,
        )

    @property
    def updates(self) -> jax.Array:
        return self.actor_optimiser.count

    @property
    def critic_trunks(self) -> list[Trunk]:
        return [*(critic.trunk for critic in self.q_critics), self.v_critic.trunk]

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        action = self.policy.actor.over(inputs, rows).mode() if action is None else action
        return self.scale.unscaled(self._q_values(self.q_critics, inputs, rows, action).min(1))

    def assess(self, demos: Demonstrations) -> Metrics:
        return held_out_metrics(self, demos)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        transitions = Transitions.of(batch)
        scale = self.scale.including(
            transitions.total, transitions.discount, transitions.weights > 0
        )
        learner = updated(self, scale=scale)
        actor = self.policy.actor
        critics = Critics(self.policy.shared, self.q_critics, self.v_critic)
        gradients, metrics = jax.grad(learner._loss, (0, 1), has_aux=True)(
            actor, critics, transitions, learner.targets(transitions), key
        )
        actor_rate, critic_rate = self.settings.rates(progress)
        actor, actor_optimiser = self.actor_optimiser.step(actor, gradients[0], actor_rate)
        critics, critic_optimiser = self.critic_optimiser.step(critics, gradients[1], critic_rate)
        learner = updated(
            learner,
            policy=self.policy.with_weights((critics.shared, actor)),
            q_critics=critics.q,
            q_targets=blended(self.q_targets, critics.q, self.settings.tau),
            v_critic=critics.v,
            actor_optimiser=actor_optimiser,
            critic_optimiser=critic_optimiser,
        )
        return Update(learner, metrics | {"policy/learning_rate": jnp.float32(actor_rate)})

    def targets(self, transitions: Transitions) -> jax.Array:
        """Return the Q-networks' targets `[sample, stream]`: the paper's equation 6."""
        later, memory = self.policy.read(transitions.later), self._memories(transitions.rows)[-1]
        values = self.v_critic(transitions.end_features(self.v_critic.trunk, later, memory))
        rewards = self.scale.scaled_rewards(transitions.total, transitions.discount)
        return rewards + transitions.discount * values

    def _loss(
        self,
        actor: Actor,
        critics: Critics,
        transitions: Transitions,
        targets: jax.Array,
        key: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        """Return the sum of all networks' losses. They have only the encoders in common."""
        settings, rows, action = self.settings, transitions.rows, transitions.action
        policy = self.policy.with_weights((critics.shared, actor))
        inputs = policy.read(rows)
        q_errors = self._q_values(critics.q, inputs, rows, action) - targets[:, None]
        logged = jax.lax.stop_gradient(self._q_values(self.q_targets, inputs, rows, action).min(1))
        values = critics.v(critics.v.trunk(inputs, self._memories(rows)[-1])[0])
        advantages = logged - values
        sides = jnp.where(advantages > 0, settings.expectile, 1 - settings.expectile)  # Equation 5.
        weights = transitions.weights * self._action_weights(
            advantages.sum(-1), transitions.weights
        )
        cloned = cloning_terms(
            policy, inputs, rows, action, weights > 0, dropout_of(settings.dropout, key)
        )
        means = weighted_means(
            {
                "critic/loss": jnp.square(q_errors).mean((1, 2)) / 2,
                "critic/expectile_loss": (sides * jnp.square(advantages)).mean(-1),
                "critic/value": self.scale.unscaled(values).sum(-1),
            },
            transitions.weights,
        )
        means["policy/loss"] = weighted_mean(cloned["loss"], weights)
        total = means["critic/loss"] + means["critic/expectile_loss"] + means["policy/loss"]
        return total + weighted_mean(cloned["width_loss"], weights), means

    def _action_weights(self, advantages: jax.Array, present: jax.Array) -> jax.Array:
        """Return how much each logged action `[sample]` counts in cloning: equation 7."""
        advantages = jax.lax.stop_gradient(advantages)
        size = weighted_mean(jnp.abs(advantages), present)
        # Where no action can be better than another, advantages are only the critics' errors.
        beta = jnp.where(self.scale.is_flat, 0, self.settings.beta)
        exponents = beta * advantages / jnp.maximum(size, NEGLIGIBLE)
        return jnp.exp(jnp.minimum(exponents, jnp.log(self.settings.max_weight)))

    def _q_values(
        self, critics: Sequence[QCritic], inputs: Inputs, rows: Rows, action: Action
    ) -> jax.Array:
        """Return each critic's scaled values of `action`, `[sample, critic, stream]`."""
        taken = action_inputs(action, self.policy)
        pairs = zip(critics, self._memories(rows)[:-1], strict=True)
        return jnp.stack([q(q.trunk(inputs, memory)[0], *taken) for q, memory in pairs], 1)

    def _memories(self, rows: Rows) -> list[jax.Array]:
        """The state of each of `critic_trunks` before the window's first row."""
        return jnp.split(rows.critic_memory[0], len(self.critic_trunks), axis=-1)


def _at_zero(critic: Tree) -> Tree:
    """Return a new critic with outputs of zero, since random ones would pass for advantages."""
    assert isinstance(critic, Critic | QCritic)
    return updated(critic, head=updated(critic.head, weight=filled(0, *critic.head.weight.shape)))
