"""The tape's index arithmetic, kept apart from its storage."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import static, stored
from canter.core.trees import filled, updated


class Ring(eqx.Module):
    """Tracks which slots of a `[capacity, lane]` ring buffer hold rows, with a cursor per lane.

    A *slot* is an index into the buffer. A row's *position* counts from the oldest row that its
    lane still holds. No counter grows with the length of a run, so none can overflow.
    """

    cursor: jax.Array = stored("cursor")
    """`int32[lane]`: the slot that is written next."""
    size: jax.Array = stored("size")
    """`int32[lane]`: how many rows are held."""
    capacity: int = static()

    @classmethod
    def empty(cls, capacity: int, lanes: int) -> Self:
        return cls(filled(0, lanes, dtype=jnp.int32), filled(0, lanes, dtype=jnp.int32), capacity)

    def claim(self, present: jax.Array) -> tuple[Self, jax.Array]:
        """Allocate slots for the rows where `present[time, lane]`. Return the new ring and slots.

        A row that is absent, or that a later row would overwrite at once, gets the slot `capacity`,
        which is out of range.
        """
        rank = jnp.cumsum(present, axis=0, dtype=jnp.int32) - 1
        added = rank[-1] + 1
        survives = present & (rank >= added - self.capacity)
        slots = jnp.where(survives, (self.cursor + rank) % self.capacity, self.capacity)
        cursor = (self.cursor + added) % self.capacity
        size = jnp.minimum(self.size + added, self.capacity)
        return updated(self, cursor=cursor, size=size), slots

    def locate(self, positions: jax.Array, lanes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slots of `positions` in `lanes`, and whether each position holds a row."""
        cursor, size = jnp.asarray(self.cursor)[lanes], jnp.asarray(self.size)[lanes]
        return (cursor - size + positions) % self.capacity, (positions >= 0) & (positions < size)

    def position_of(self, slots: jax.Array, lanes: jax.Array) -> jax.Array:
        """The positions of `slots` in `lanes`: the inverse of `locate`."""
        return (slots - jnp.asarray(self.cursor - self.size)[lanes]) % self.capacity

    def draw(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Return the positions and lanes of `count` uniformly sampled rows.

        A lane's newest row is never sampled, since no row follows it.
        """
        starts = jnp.maximum(self.size - 1, 0)
        ends = jnp.cumsum(starts)
        drawn = jax.random.randint(key, (count,), 0, jnp.maximum(ends[-1], 1))
        method = "compare_all" if len(ends) <= 64 else "scan_unrolled"
        lanes = jnp.searchsorted(ends[:-1], drawn, side="right", method=method)
        return drawn - (ends - starts)[lanes], lanes
