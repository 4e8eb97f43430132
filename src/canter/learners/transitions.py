"""A replayed batch as replay learners read it: n-step transitions along one axis."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.records import Action, Anchor, Batch, Rows
from canter.core.trees import merge_leading, take
from canter.maths.distributions import ActionDistribution, Branches, mean_squared_error
from canter.maths.returns import n_step_sums
from canter.networks.policy import Actor
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Trunk


class Transitions(eqx.Module):
    """An off-policy learner's training data: n-step transitions along one `sample` axis.

    A sample's target is `total + discount * V`, where V is the value of its *bootstrap row*: the
    row that is n steps later, or the episode's last row if that comes sooner. In the names of this
    class, `end` means the bootstrap row.
    """

    rows: Rows
    """`[time, batch]`: the rows in which the actions were chosen. `sample` is `time * batch`."""
    action: Action
    weights: jax.Array
    """`[sample]`: the weight of each sample in a loss, and zero for padding."""
    total: jax.Array
    """`[sample, stream]`: the discounted sum of the rewards up to the bootstrap row."""
    discount: jax.Array
    """`[sample, stream]`: the discount of the bootstrap value, and zero after a termination."""
    imitation: jax.Array | None
    """`[sample]`: the weights of `imitation_loss`, or None if hindsight asks for no imitation."""
    later: Rows
    """The rows that a network reads to compute the bootstrap values.

    A policy with an LSTM needs all rows of the window. Otherwise these are only the bootstrap rows.
    """
    ends: jax.Array | None
    """The index of each bootstrap row in the flattened `later`, or None if it has no other rows."""
    anchor: Anchor | None = None
    """What `anchor_loss` pulls towards, or None if the run has no `replay.anchor`."""

    @classmethod
    def of(cls, batch: Batch) -> Self:
        """Compute the n-step transitions of a replayed `batch`."""
        length, count = batch.weights.shape
        total, discount, reach = n_step_sums(batch.rewards, batch.discounts, batch.valid, length)
        times = jnp.arange(length)[:, None] + reach
        later = batch.rows
        ends: jax.Array | None = (times * count + jnp.arange(count)).ravel()
        if not batch.rows.policy_input.memory.size:
            is_one_step = len(batch.valid) == length
            later = take(later, slice(1, None) if is_one_step else (times, jnp.arange(count)))
            ends = None
        action = take(batch.rows.action, slice(1, length + 1))
        flat = merge_leading((action, batch.weights, total, discount, batch.imitation))
        return cls(take(batch.rows, slice(length)), *flat, later, ends, batch.anchor)

    @property
    def end_mask(self) -> jax.Array:
        """`[sample, choice]`: the action mask at each sample's bootstrap row."""
        return self._at_ends(merge_leading(self.later.policy_input.mask))

    def end_features(self, trunk: Trunk, later: Inputs, memory: jax.Array) -> jax.Array:
        """Return the output of `trunk` at each sample's bootstrap row, `[sample, size]`.

        `later` is `policy.read(self.later)`, and `memory` is the trunk's memory at the window's
        first row.
        """
        return self._at_ends(trunk(later, memory)[0])

    def end_distribution(self, actor: Actor, later: Inputs) -> ActionDistribution:
        """Return the actor's action distribution at each sample's bootstrap row.

        `later` is the preprocessed form of `self.later`, from `policy.read(self.later)`.
        """
        features = self.end_features(actor.trunk, later, self.rows.policy_input.memory[0])
        return actor(features, self.end_mask)

    def targets(self, end_values: jax.Array) -> jax.Array:
        """Return the n-step targets `[sample, stream]`, given the values of the bootstrap rows."""
        if end_values.shape != self.total.shape:
            raise ValueError(f"values {end_values.shape} do not match rewards {self.total.shape}")
        return self.total + self.discount * end_values

    def imitation_loss(self, continuous: jax.Array, discrete: Branches | None = None) -> jax.Array:
        """Return a cloning loss `[sample]` towards the replayed actions, weighted by `imitation`.

        The loss is the mean squared error of the policy's `continuous` action, plus the
        cross-entropy of its `discrete` distribution if one is given.
        """
        assert self.imitation is not None
        surprise = 0 if discrete is None else -discrete.log_prob(self.action.discrete)
        # A padding step holds a placeholder action, which the action mask may forbid.
        loss = mean_squared_error(continuous, self.action.continuous.clip(-1, 1)) + surprise
        return jnp.where(self.weights > 0, self.imitation * loss, 0)

    def anchor_loss(self, distances: jax.Array, values: jax.Array) -> jax.Array:
        """Return the anchor's loss `[sample]`, given the policy's `distances` from its actions.

        The loss is in proportion to the Q-`values[sample]`, so that one weight suits every scale
        of rewards (Fujimoto and Gu 2021). A new critic's values are still near zero, so their size
        is taken to be at least that of the batch's rewards, summed over a return.
        """
        assert self.anchor
        sizes = jnp.abs(values), jnp.abs(self.total).sum(-1), 1 - self.discount.max(-1)
        value, reward, decay = weighted_mean(jnp.stack(sizes, -1), self.weights)
        size = jax.lax.stop_gradient(jnp.maximum(value, reward / jnp.maximum(decay, 1e-3)))
        return jnp.where(self.weights > 0, self.anchor.weight * size * distances, 0)

    def _at_ends(self, values: jax.Array) -> jax.Array:
        return values if self.ends is None else values[self.ends]
