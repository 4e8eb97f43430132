"""A replayed batch as replay learners read it: n-step transitions along one axis."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.records import Action, Batch, Rows
from canter.core.trees import merge_leading, take
from canter.maths.distributions import ActionDistribution, Branches, mean_squared_error
from canter.maths.returns import n_step_sums
from canter.networks.policy import Actor
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Trunk


class Transitions(eqx.Module):
    """A sample's target is `total + discount * V`, with V of the row at which it ends."""

    rows: Rows
    """`[time, batch]`: where the actions were chosen. The other fields are `[time * batch]`."""
    action: Action
    weights: jax.Array
    total: jax.Array
    """`[sample, stream]`, like `discount`."""
    discount: jax.Array
    imitation: jax.Array | None
    later: Rows
    """What the networks must read to know the ends: with memory the window, else just those."""
    ends: jax.Array | None
    """Where the ends are in the flattened `later`, or None if it holds nothing else."""

    @classmethod
    def of(cls, batch: Batch) -> Self:
        length, count = batch.weights.shape
        total, discount, reach = n_step_sums(batch.rewards, batch.discounts, batch.valid, length)
        times = jnp.arange(length)[:, None] + reach
        later, ends = batch.rows, (times * count + jnp.arange(count)).ravel()
        if not batch.rows.policy_input.memory.size:
            is_one_step = len(batch.valid) == length
            later = take(later, slice(1, None) if is_one_step else (times, jnp.arange(count)))
            ends = None  # type: ignore[assignment]
        action = take(batch.rows.action, slice(1, length + 1))
        flat = merge_leading((action, batch.weights, total, discount, batch.imitation))
        return cls(take(batch.rows, slice(length)), *flat, later, ends)

    @property
    def end_mask(self) -> jax.Array:
        return self._at_ends(merge_leading(self.later.policy_input.mask))

    def end_features(self, trunk: Trunk, later: Inputs, memory: jax.Array) -> jax.Array:
        """`[sample, size]`, from the inputs of the `later` rows and the window's `memory`."""
        return self._at_ends(trunk(later, memory)[0])

    def end_distribution(self, actor: Actor, later: Inputs) -> ActionDistribution:
        features = self.end_features(actor.trunk, later, self.rows.policy_input.memory[0])
        return actor(features, self.end_mask)

    def targets(self, end_values: jax.Array) -> jax.Array:
        if end_values.shape != self.total.shape:
            raise ValueError(f"values {end_values.shape} do not match rewards {self.total.shape}")
        return self.total + self.discount * end_values

    def imitation_loss(self, continuous: jax.Array, discrete: Branches | None = None) -> jax.Array:
        """`[sample]`: how far a policy's actions are from those that it is to be drawn to."""
        assert self.imitation is not None
        surprise = 0 if discrete is None else -discrete.log_prob(self.action.discrete)
        # A step that is not valid has no action, and its stand-in may be a forbidden one.
        loss = mean_squared_error(continuous, self.action.continuous.clip(-1, 1)) + surprise
        return jnp.where(self.weights > 0, self.imitation * loss, 0)

    def _at_ends(self, values: jax.Array) -> jax.Array:
        return values if self.ends is None else values[self.ends]
