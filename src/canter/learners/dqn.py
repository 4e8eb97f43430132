"""Double deep Q-learning (van Hasselt et al. 2016), with a set of outputs for each branch."""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.hyperparameters import traced
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.repetition import trailed
from canter.core.settings import Count, Number, Values, merge, setting
from canter.core.tensors import stored
from canter.core.trees import merge_leading, updated
from canter.learners import replay_defaults
from canter.learners.base import Learner, Problem, Update
from canter.learners.settings import ReplayLearnerSettings
from canter.learners.transitions import Transitions
from canter.maths.distributions import best_choices, one_hot
from canter.maths.optimiser import Adam
from canter.maths.schedules import anneal
from canter.networks.critic import over_choices
from canter.networks.heads import GreedyHead
from canter.networks.layers import Dense, Initialiser
from canter.networks.policy import Actor, Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Encoders


class DQNSettings(ReplayLearnerSettings):
    """The `learner` section of DQN."""

    in_reward_units = ("huber",)

    epsilon: Number = setting(
        1.0,
        "The initial chance that a discrete action is chosen at random.",
        traced=True,
        ge=0,
        le=1,
    )
    final_epsilon: Number = setting(
        0.05, "`epsilon` moves linearly to this.", traced=True, ge=0, le=1
    )
    exploration: Number = setting(
        0.2, "The share of the run over which `epsilon` moves.", traced=True, gt=0, le=1
    )
    target_every: Count = setting(1, "Updates between two moves of the target network.", ge=1)
    huber: Number | None = setting(
        None, "Past this error the loss grows only linearly. Null keeps it squared.",
        traced=True, gt=0,
    )  # fmt: skip


class QNetwork(eqx.Module):
    """DQN's Q-function: the policy's networks, plus heads for the streams after the first.

    The policy outputs each choice's Q-value summed over all streams, so the policy can act without
    this class. The first stream's Q-value is that sum minus the outputs of `stream_heads`.
    """

    shared: Encoders = stored("shared")
    actor: Actor = stored("actor")
    stream_heads: Dense = stored("further_streams")

    def __call__(self, features: jax.Array) -> jax.Array:
        """Return Q-values `[sample, stream, choice]` for the trunk's `features[sample, size]`."""
        assert isinstance(self.actor.head, GreedyHead)
        hidden = self.actor.body(features)
        total = self.actor.head.logits(hidden)[:, None]
        stream_heads = self.stream_heads(hidden).reshape(len(total), -1, total.shape[-1])
        return jnp.concatenate([total - stream_heads.sum(1, keepdims=True), stream_heads], axis=1)

    def over(self, inputs: Inputs, rows: Rows) -> jax.Array:
        """Return Q-values `[time * batch, stream, choice]` for a window's rows."""
        return self(self.actor.trunk(inputs, rows.policy_input.memory[0])[0])


class DQN(Learner):
    """Double DQN, with epsilon-greedy exploration and a target network."""

    Settings = DQNSettings
    defaults = merge(
        replay_defaults.DEFAULTS,
        {
            "learner": {"batch": 128, "updates_per_step": 0.25, "schedule": "linear"},
            "replay": {"n_step": 5},
        },
    )
    warm_defaults: ClassVar[Values] = {"epsilon": 0.05}
    actions = ("discrete",)
    head = "greedy"
    refuses_cloning = "it has no policy apart from its values"
    why_no_critic = "its Q-network is its policy, which network.hidden sizes"

    policy: Policy = stored("policy")
    stream_heads: Dense = stored("further_streams")
    target: QNetwork = stored("target")
    optimiser: Adam = stored("optimiser.network")
    settings: DQNSettings = traced()

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        # DQN explores with `epsilon`, so it needs no `random_share` of random actions.
        defaults = merge(replay_defaults.defaults_for(problem), {"learner": {"random_share": 0.0}})
        if not problem.is_plain:
            return defaults
        learner = {"hold": problem.suitable_hold}
        modern = {"learner": learner, "network": {"layer_norm": True}, "replay": {"n_step": 3}}
        return merge(defaults, modern)

    @classmethod
    def create(
        cls, settings: DQNSettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        replay_defaults.refuse_critic_only(policy, settings.kind)
        policy = policy.with_noise(settings.epsilon)
        outputs = (problem.streams - 1) * sum(problem.behaviour.codec.branches)
        stream_heads = Dense(policy.actor.body.size, outputs, rng, gain=0.01)
        network = QNetwork(*policy.weights, stream_heads)
        return cls(policy, stream_heads, network, Adam(network, settings.max_grad_norm), settings)

    @property
    def updates(self) -> jax.Array:
        return self.optimiser.count

    @property
    def network(self) -> QNetwork:
        """The online Q-function, assembled from the policy and the stream heads."""
        return QNetwork(*self.policy.weights, self.stream_heads)

    def with_targets_level(self) -> Self:
        return updated(self, target=self.network)

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        values = self.network.over(inputs, rows)
        if action is None:
            return self._of(values, self._best(values, merge_leading(rows.policy_input.mask)))
        return self._of(values, action.discrete)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        settings, transitions = self.settings, Transitions.of(batch)
        _, rate = settings.rates(progress)
        gradient, (errors, metrics) = jax.grad(self._loss, has_aux=True)(
            self.network, transitions, self.targets(transitions)
        )
        network, optimiser = self.optimiser.step(self.network, gradient, rate)
        target = trailed(self.target, network, settings.tau, settings.target_every, optimiser.count)
        explored = jnp.minimum(progress / settings.exploration, 1)
        epsilon = jnp.float32(anneal(settings.epsilon, settings.final_epsilon, "linear", explored))
        policy = self.policy.with_weights((network.shared, network.actor)).with_noise(epsilon)
        learner = type(self)(policy, network.stream_heads, target, optimiser, settings)
        metrics |= {"policy/epsilon": epsilon, "policy/learning_rate": jnp.float32(rate)}
        return Update(learner, metrics, errors)

    def targets(self, transitions: Transitions) -> jax.Array:
        """Return the n-step targets `[sample, stream]`.

        The online network picks the best allowed choices, and the target network scores them.
        """

        def at_ends(network: QNetwork) -> jax.Array:
            later = updated(self.policy, shared=network.shared).read(transitions.later)
            memory = transitions.rows.policy_input.memory[0]
            return network(transitions.end_features(network.actor.trunk, later, memory))

        best = self._best(at_ends(self.network), transitions.end_mask)
        return transitions.targets(self._of(at_ends(self.target), best))

    def _loss(
        self, network: QNetwork, transitions: Transitions, targets: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, Metrics]]:
        inputs = updated(self.policy, shared=network.shared).read(transitions.rows)
        values = self._of(network.over(inputs, transitions.rows), transitions.action.discrete)
        errors, limit = values - targets, self.settings.huber
        losses = jnp.square(errors) / 2
        if limit is not None:  # Huber's loss, whose slope stops growing at the limit.
            sizes = jnp.abs(errors)
            losses = jnp.where(sizes > limit, limit * (sizes - limit / 2), losses)
        loss = weighted_mean(losses.mean(-1), transitions.weights)
        value = weighted_mean(values.sum(-1), transitions.weights)
        return loss, (jnp.abs(errors).sum(-1), {"critic/loss": loss, "critic/value": value})

    def _best(self, values: jax.Array, mask: jax.Array) -> jax.Array:
        return best_choices(values.sum(1), self.policy.behaviour.codec.branches, mask)

    def _of(self, values: jax.Array, choices: jax.Array) -> jax.Array:
        """Return the Q-values `[sample, stream]` of `choices`, averaged over the branches."""
        branches = self.policy.behaviour.codec.branches
        return over_choices(values, one_hot(choices, branches), len(branches))
