"""Double deep Q-learning (van Hasselt et al. 2016)."""

from typing import Self

import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.hyperparameters import traced
from canter.core.records import Batch, Metrics
from canter.core.repetition import trailed
from canter.core.settings import Count, Number, Values, merge, setting
from canter.core.tensors import stored
from canter.core.trees import merge_leading, updated
from canter.learners import replay_defaults
from canter.learners.base import Problem, Update
from canter.learners.q_learner import QLearner, QLearnerSettings, QNetwork
from canter.learners.settings import ReplayLearnerSettings
from canter.learners.transitions import Transitions
from canter.maths.distributions import best_choices, one_hot
from canter.maths.optimiser import Adam
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy

_MARGIN = 0.01
"""By how much an anchor's choice is to lead, as a share of the mean size of the Q-values."""
_MARGIN_WEIGHT = 0.01
"""TD errors are far smaller than Q-values, so an unscaled margin loss would drown the TD loss."""


class DQNSettings(QLearnerSettings, ReplayLearnerSettings):
    """The `learner` section of DQN."""

    in_reward_units = ("huber",)

    target_every: Count = setting(1, "Updates between two moves of the target network.", ge=1)
    huber: Number | None = setting(
        None, "Past this error the loss grows only linearly. Null keeps it squared.",
        traced=True, gt=0,
    )  # fmt: skip


class DQN(QLearner):
    """Double DQN, with epsilon-greedy exploration and a target network."""

    Settings = DQNSettings
    follows_anchor = True
    defaults = merge(
        replay_defaults.DEFAULTS,
        {
            "learner": {"batch": 128, "updates_per_step": 0.25, "schedule": "linear"},
            "replay": {"n_step": 5},
        },
    )

    target: QNetwork = stored("target")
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
        policy = policy.with_noise(settings.epsilon)
        network = QNetwork.of(policy, problem, rng, settings.kind)
        optimiser = Adam(network, settings.max_grad_norm)
        return cls(policy, network.stream_heads, optimiser, network, settings)

    def with_targets_level(self) -> Self:
        return updated(self, target=self.network)

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        settings, transitions = self.settings, Transitions.of(batch)
        _, rate = settings.rates(progress)
        gradient, (errors, metrics) = jax.grad(self._loss, has_aux=True)(
            self.network, transitions, self.targets(transitions)
        )
        learner = self._stepped(gradient, rate)
        target = trailed(
            self.target, learner.network, settings.tau, settings.target_every, learner.updates
        )
        learner, scheduled = updated(learner, target=target)._annealed(settings, progress)
        return Update(learner, metrics | scheduled, errors)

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
        rows = transitions.rows
        all_values = network.over(updated(self.policy, shared=network.shared).read(rows), rows)
        values = self._of(all_values, transitions.action.discrete)
        errors, limit = values - targets, self.settings.huber
        losses = jnp.square(errors) / 2
        if limit is not None:  # Huber's loss, whose slope stops growing at the limit.
            sizes = jnp.abs(errors)
            losses = jnp.where(sizes > limit, limit * (sizes - limit / 2), losses)
        loss = weighted_mean(losses.mean(-1), transitions.weights)
        value = weighted_mean(values.sum(-1), transitions.weights)
        metrics = {"critic/loss": loss, "critic/value": value}
        if transitions.anchor:
            loss += weighted_mean(
                self._margin_loss(all_values.sum(1), transitions), transitions.weights
            )
        return loss, (jnp.abs(errors).sum(-1), metrics)

    def _margin_loss(self, values: jax.Array, transitions: Transitions) -> jax.Array:
        """Return a loss `[sample]` that keeps the anchor's choices the best (Hester et al. 2018).

        `values` is `[sample, choice]`. The loss is how far the best other choice of each branch
        leads the anchor's, which is asked to lead by a margin.
        """
        assert transitions.anchor
        branches = self.policy.behaviour.codec.branches
        anchored = one_hot(transitions.anchor.action.discrete, branches)
        own = (values * anchored).sum(-1) / len(branches)
        margin = _MARGIN * jax.lax.stop_gradient(weighted_mean(jnp.abs(own), transitions.weights))
        handicapped = values + margin * (1 - anchored)
        mask = merge_leading(transitions.rows.policy_input.mask)
        best = one_hot(best_choices(handicapped, branches, mask), branches)
        lead = (handicapped * (best - anchored)).sum(-1) / len(branches)
        return transitions.anchor_loss(_MARGIN_WEIGHT * lead, own)
