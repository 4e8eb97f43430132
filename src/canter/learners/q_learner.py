"""What DQN and PQN share: an epsilon-greedy policy whose outputs are Q-values."""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.records import Action, Metrics, Rows
from canter.core.settings import Number, Values, setting
from canter.core.tensors import stored
from canter.core.trees import merge_leading, updated
from canter.learners.base import Learner, Problem, refuse_critic_only
from canter.learners.settings import ExploringLearnerSettings
from canter.maths.distributions import best_choices, one_hot
from canter.maths.optimiser import Adam
from canter.maths.schedules import anneal
from canter.networks.critic import over_choices
from canter.networks.heads import GreedyHead
from canter.networks.layers import Dense, Initialiser
from canter.networks.policy import Actor, Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Encoders


class QNetwork(eqx.Module):
    """A Q-function: the policy's networks, plus heads for the streams after the first.

    The policy outputs each choice's Q-value summed over all streams, so the policy can act without
    this class. The first stream's Q-value is that sum minus the outputs of `stream_heads`.
    """

    shared: Encoders = stored("shared")
    actor: Actor = stored("actor")
    stream_heads: Dense = stored("further_streams")

    @classmethod
    def of(cls, policy: Policy, problem: Problem, rng: Initialiser, kind: str) -> Self:
        """Build the Q-function of `policy`, with new stream heads. `kind` names the learner."""
        refuse_critic_only(policy, kind)
        outputs = (problem.streams - 1) * sum(problem.behaviour.codec.branches)
        return cls(*policy.weights, Dense(policy.actor.body.size, outputs, rng, gain=0.01))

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


class QLearnerSettings(ExploringLearnerSettings):
    """The settings of epsilon-greedy exploration."""

    epsilon: Number = setting(
        1.0, "The initial chance that a discrete action is chosen at random.",
        traced=True, ge=0, le=1,
    )  # fmt: skip
    final_epsilon: Number = setting(
        0.05, "`epsilon` moves linearly to this.", traced=True, ge=0, le=1
    )
    exploration: Number = setting(
        0.2, "The share of the run over which `epsilon` moves.", traced=True, gt=0, le=1
    )


class QLearner(Learner):
    """A learner that acts by its Q-values, with a set of outputs for each branch."""

    warm_defaults: ClassVar[Values] = {"epsilon": 0.05}
    actions = ("discrete",)
    head = "greedy"
    refuses_cloning = "it has no policy apart from its values"
    why_no_critic = "its Q-network is its policy, which network.hidden sizes"

    policy: Policy = stored("policy")
    stream_heads: Dense = stored("further_streams")
    optimiser: Adam = stored("optimiser.network")

    @property
    def updates(self) -> jax.Array:
        return self.optimiser.count

    @property
    def network(self) -> QNetwork:
        """The online Q-function, assembled from the policy and the stream heads."""
        return QNetwork(*self.policy.weights, self.stream_heads)

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        values = self.network.over(inputs, rows)
        if action is None:
            return self._of(values, self._best(values, merge_leading(rows.policy_input.mask)))
        return self._of(values, action.discrete)

    def _chosen_values(self, network: QNetwork, rows: Rows, action: Action) -> jax.Array:
        """Return the Q-values `[time * batch, stream]` that `network` gives `action` in `rows`."""
        inputs = updated(self.policy, shared=network.shared).read(rows)
        return self._of(network.over(inputs, rows), action.discrete)

    def _stepped(self, gradient: QNetwork, rate: jax.Array | float) -> Self:
        """Return the learner after one step of its optimiser."""
        network, optimiser = self.optimiser.step(self.network, gradient, rate)
        policy = self.policy.with_weights((network.shared, network.actor))
        return updated(self, policy=policy, stream_heads=network.stream_heads, optimiser=optimiser)

    def _annealed(self, settings: QLearnerSettings, progress: jax.Array) -> tuple[Self, Metrics]:
        """Return the learner with the epsilon for `progress`, and the schedules' metrics."""
        moved = jnp.minimum(progress / settings.exploration, 1)
        epsilon = jnp.float32(anneal(settings.epsilon, settings.final_epsilon, "linear", moved))
        _, rate = settings.rates(progress)
        metrics = {"policy/epsilon": epsilon, "policy/learning_rate": jnp.float32(rate)}
        return updated(self, policy=self.policy.with_noise(epsilon)), metrics

    def _best(self, values: jax.Array, mask: jax.Array) -> jax.Array:
        return best_choices(values.sum(1), self.policy.behaviour.codec.branches, mask)

    def _of(self, values: jax.Array, choices: jax.Array) -> jax.Array:
        """Return the Q-values `[sample, stream]` of `choices`, averaged over the branches."""
        branches = self.policy.behaviour.codec.branches
        return over_choices(values, one_hot(choices, branches), len(branches))
