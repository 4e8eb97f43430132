"""An index that finds the first and last row of any row's episode in constant time."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import stored
from canter.experience.ring import Ring


class EpisodeIndex(eqx.Module):
    """Records which episode each row of a tape belongs to, and where each episode ends.

    Each lane numbers its episodes modulo the tape's capacity, so no two stored episodes share a
    number. All arrays but `current` are `int32[capacity, lane]`.
    """

    numbers: jax.Array = stored("number")
    """Indexed by slot: the number of the row's episode."""
    newest: jax.Array = stored("newest")
    """Indexed by episode number: the slot of the episode's latest row."""
    lengths: jax.Array = stored("length")
    """Indexed by episode number: how many rows the episode has had so far, up to the capacity."""
    current: jax.Array = stored("current")
    """`int32[lane]`: the number of each lane's latest episode."""

    @classmethod
    def empty(cls, capacity: int, lanes: int) -> Self:
        table = jnp.zeros((capacity, lanes), jnp.int32)
        return cls(table, table, table, table[0])

    def append(self, ring: Ring, first: jax.Array, present: jax.Array) -> Self:
        """Return the index updated for new rows, which are added where `present[time, lane]`.

        `first` flags the rows that start an episode. `ring` is the tape's ring from before the rows
        are added.
        """
        capacity, lanes = ring.capacity, jnp.arange(len(self.current))
        opened = jnp.cumsum(first & present, axis=0, dtype=jnp.int32)
        numbers = self.numbers.at[ring.claim(present)[1], lanes]
        # Entry 0 is for the episode that was under way, and the rest for those that open.
        added = jnp.zeros((len(first) + 1, len(lanes)), jnp.int32).at[opened, lanes].add(present)
        ranks = jnp.arange(len(added))[:, None]
        is_held = (added > 0) & (ranks > opened[-1] - capacity)
        touched = jnp.where(is_held, (self.current + ranks) % capacity, capacity), lanes
        newest = (ring.cursor + jnp.cumsum(added, axis=0) - 1) % capacity
        lengths = jnp.minimum(added.at[0].add(self.lengths[self.current, lanes]), capacity)
        return type(self)(
            numbers.set((self.current + opened) % capacity, mode="drop"),
            self.newest.at[touched].set(newest, mode="drop"),
            self.lengths.at[touched].set(lengths, mode="drop"),
            (self.current + opened[-1]) % capacity,
        )

    def extent(
        self, ring: Ring, positions: jax.Array, lanes: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the first and last stored position of the episode of each row at `positions`."""
        episode = self.numbers[ring.locate(positions, lanes)[0], lanes], lanes
        end = ring.position_of(self.newest[episode], lanes)
        return jnp.maximum(end - self.lengths[episode] + 1, 0), end
