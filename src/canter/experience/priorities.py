"""A sum tree, which samples items in proportion to their priority in logarithmic time."""

from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import stored
from canter.core.trees import updated

FAN_OUT = 32
"""Children of each node. A wide tree has few levels, and each level costs a kernel launch."""


class SumTree(eqx.Module):
    """The priorities of a fixed number of items, with their partial sums for sampling."""

    levels: Sequence[jax.Array] = stored("level")
    """The tree's levels, from the items up to the root, each `[node, FAN_OUT]`.

    The first level holds the priorities. Each element of a later level is the sum of one node of
    the level below.
    """

    @classmethod
    def empty(cls, items: int) -> Self:
        levels: list[jax.Array] = []
        while not levels or items > 1:
            items = -(-items // FAN_OUT)
            levels.append(jnp.zeros((items, FAN_OUT)))
        return cls(levels)

    def __getitem__(self, items: jax.Array) -> jax.Array:
        """The priorities of `items`."""
        return self.levels[0][jnp.divmod(items, FAN_OUT)]

    def set(self, items: jax.Array, priorities: jax.Array, where: jax.Array) -> Self:
        """A copy in which the `items` selected by `where` have new `priorities`.

        All three arrays are `[count]`. An item that occurs twice gets the larger priority.
        """
        levels = []
        for level in self.levels:
            items, entries = jnp.divmod(items, FAN_OUT)
            place = jnp.where(where, items, len(level)), entries
            # Which of two writes to one place wins is not defined, but their maximum is.
            level = level.at[place].set(0, mode="drop").at[place].max(priorities, mode="drop")
            levels.append(level)
            # Summed afresh, not adjusted, so that rounding errors never pile up.
            priorities = level[items].sum(-1)
        return updated(self, levels=levels)

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        """Sample `count` item indices, with replacement, in proportion to their priorities."""
        items = jnp.zeros(count, jnp.int32)
        shares = jax.random.uniform(key, (len(self.levels), count, 1))
        for level, share in zip(reversed(self.levels), shares, strict=True):
            ends = jnp.cumsum(level[items], axis=-1)
            items = items * FAN_OUT + (ends[:, :-1] <= share * ends[:, -1:]).sum(-1)
        return items
