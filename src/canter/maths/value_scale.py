"""The offset and the unit in which a critic learns values from a fixed set of transitions."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import stored
from canter.core.trees import updated
from canter.maths.moments import RunningMoments

_LONGEST_HORIZON = 1000.0
"""With a discount of 1 and no terminations, values have no mean. This many steps stand in."""
_RESOLUTION = 1e-5
"""Rewards that vary by less than this share of their size count as constant."""


class ValueScale(eqx.Module):
    """Maps values in any units to numbers of about 1, as `(value - mean) / unit`.

    `mean` is the one constant that satisfies the Bellman equation on average. Values are that
    constant plus the discounted sum of its Bellman errors, so those errors are what a critic
    learns from. Unlike subtracting the mean reward, this keeps what a termination costs.
    """

    steps: RunningMoments = stored("steps")
    """`[2, stream]`: the moments of the rewards, and of one minus the discounts."""
    errors: RunningMoments = stored("errors")
    """`[stream]`: the moments of the constant's Bellman errors."""

    def __init__(self, streams: int) -> None:
        # No outlier is clipped, since a rare termination would be one.
        self.steps, self.errors = (
            updated(RunningMoments.empty(*shape, normalizer="robust"), limit=None)
            for shape in ((2, streams), (streams,))
        )

    @property
    def horizon(self) -> jax.Array:
        """`[stream]`: how many steps a return sums on average, counted with their discounts."""
        return 1 / jnp.maximum(self.steps.mean[1], 1 / _LONGEST_HORIZON)

    @property
    def mean(self) -> jax.Array:
        return self.steps.mean[0] * self.horizon

    @property
    def unit(self) -> jax.Array:
        """`[stream]`: the deviation that returns would have if the steps were independent."""
        return jnp.maximum(self.errors.deviation, self._resolution) * jnp.sqrt(self.horizon)

    @property
    def is_flat(self) -> jax.Array:
        """Whether all states have the same value, as when every step pays alike and none ends."""
        return (self.errors.deviation <= self._resolution).all()

    @property
    def _resolution(self) -> jax.Array:
        return _RESOLUTION * jnp.abs(self.steps.mean[0])

    def including(self, rewards: jax.Array, discounts: jax.Array, present: jax.Array) -> Self:
        """Return the scale after more transitions, `[sample, stream]`, where `present[sample]`."""
        steps = self.steps.including(jnp.stack([rewards, 1 - discounts], 1), present)
        errors = updated(self, steps=steps)._errors(rewards, discounts)
        return updated(self, steps=steps, errors=self.errors.including(errors, present))

    def scaled_rewards(self, rewards: jax.Array, discounts: jax.Array) -> jax.Array:
        """Return the rewards `[sample, stream]` whose discounted sums are the scaled values."""
        return self._errors(rewards, discounts) / self.unit

    def unscaled(self, values: jax.Array) -> jax.Array:
        """Return scaled `values[..., stream]` in the units of the rewards."""
        return self.mean + self.unit * values

    def _errors(self, rewards: jax.Array, discounts: jax.Array) -> jax.Array:
        return rewards - (1 - discounts) * self.mean
