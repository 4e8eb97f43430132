"""Detecting the elements of an observation that count the time until an episode's time limit."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core import groups
from canter.core.behaviour import Behaviour
from canter.core.devices import max_over_devices, sum_over_devices
from canter.core.records import Rows, Steps
from canter.core.spaces import FINITE_LIMIT
from canter.core.tensors import static, stored
from canter.core.trees import filled, updated

_ENDINGS_TO_BE_SURE = 3
"""How many episodes must time out outside an element's range before it counts as a clock.

One episode may do so by chance.
"""


class _ObservedRange(eqx.Module):
    """The range of each element of one observation leaf. Each field is `float32[*leaf.shape]`."""

    low: jax.Array = stored("low")
    """The minimum over all observations in which an action was chosen."""
    high: jax.Array = stored("high")
    """The maximum over the same observations."""
    endings: jax.Array = stored("endings")
    """How many episodes timed out with a final value outside the range, since it last grew."""

    @property
    def is_clock(self) -> jax.Array:
        return self.endings >= _ENDINGS_TO_BE_SURE

    def excludes(self, values: jax.Array) -> jax.Array:
        """Whether each of `values` lies outside the range."""
        return (values < self.low) | (values > self.high)

    def including(self, steps: Steps, name: str) -> Self:
        """Return the range and its timeout count, updated with the leaf `name` of new `steps`."""
        before, after = steps.before.observation[name], steps.after.observation[name]
        per_element = (..., *[None] * self.low.ndim)
        kept, timed_out = steps.kept[per_element], _timed_out(steps)[per_element]
        negated_low, high = max_over_devices(_negated_low_and_high(before, kept))
        has_grown = self.excludes(-negated_low) | self.excludes(high)
        has_grown &= high > -FINITE_LIMIT  # Otherwise no step was kept.
        grown = updated(
            self, low=jnp.minimum(self.low, -negated_low), high=jnp.maximum(self.high, high)
        )
        outside = (kept & timed_out & grown.excludes(after)).sum((0, 1), dtype=jnp.float32)
        endings = jnp.where(has_grown, 0, self.endings) + sum_over_devices(outside)
        return updated(grown, endings=endings)


class ClockDetector(eqx.Module):
    """Decides whether to bootstrap at a time limit, by looking for a clock in the observation.

    A *clock* is an element of the observation that counts time. Without a clock, an episode's last
    observation is like any other, and its value is the best estimate of what would have followed.
    With a clock, the last observation holds a time at which no action is ever chosen, so nothing
    trains its value. The agent can also anticipate the time limit, so the limit is part of the task
    and is not bootstrapped (Pardo et al. 2018).
    """

    ranges: dict[str, _ObservedRange] = stored("ranges")
    is_stacked: bool = static()

    def __init__(self, behaviour: Behaviour) -> None:
        self.ranges = {
            name: _ObservedRange(
                *(filled(x, *leaf.shape) for x in (FINITE_LIMIT, -FINITE_LIMIT, 0))
            )
            for name, leaf in behaviour.observation.leaves.items()
            if leaf.size
        }
        self.is_stacked = behaviour.frame_stack > 1

    @property
    def has_found_one(self) -> jax.Array:
        """Whether any element of the observation has been identified as a clock."""
        return jnp.stack([each.is_clock.any() for each in self.ranges.values()]).any()

    def including(self, steps: Steps) -> Self:
        """Return the detector updated with newly collected `[time, lane]` steps."""
        return updated(self, ranges={k: x.including(steps, k) for k, x in self.ranges.items()})

    def has_run_out(self, rows: Rows) -> jax.Array:
        """Return `bool[time, batch]`: true at a timeout where a clock is outside its range."""
        is_final = jnp.zeros_like(rows.last)
        for name, each in self.ranges.items():
            values = rows.policy_input.observation[name]
            is_outside = each.is_clock & each.excludes(
                values[:, :, -1] if self.is_stacked else values
            )
            is_final |= is_outside.reshape(*is_final.shape, -1).any(-1)
        return _timed_out(rows) & is_final


def _negated_low_and_high(values: jax.Array, kept: jax.Array) -> jax.Array:
    """The extremes `[2, ...]` of the `kept` `values[time, lane, ...]`, or `-FINITE_LIMIT`."""
    if values.dtype != jnp.uint8:
        signed = [sign * values.astype(jnp.float32) for sign in (-1, 1)]
        return jnp.stack([jnp.where(kept, x, -FINITE_LIMIT).max((0, 1)) for x in signed])
    # A rollout of images would take four times the memory and eight times as long as floats.
    low, high = (
        values.min((0, 1), where=kept, initial=255),
        values.max((0, 1), where=kept, initial=0),
    )
    return jnp.where(kept.any(), jnp.stack([-low.astype(jnp.float32), high]), -FINITE_LIMIT)


def _timed_out(records: Steps | Rows) -> jax.Array:
    """Whether a time limit ended each episode.

    An agent that leaves its POCA group is also `last` and not `terminal`, since its groupmates play
    on. That does not count as a timeout.
    """
    has_left = records.extras.get(groups.HAS_LEFT, jnp.zeros_like(records.last))
    return records.last & ~records.terminal & ~has_left
