"""Finding where a row's episode begins and ends, in a time that no tape's size changes."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import stored
from canter.experience.ring import Ring


class EpisodeIndex(eqx.Module):
    """Each lane numbers its episodes in a ring as long as the tape's, so none that is held clash.

    All but `current` are `int32[capacity, lane]`.
    """

    numbers: jax.Array = stored("number")
    """By slot: the row's episode."""
    newest: jax.Array = stored("newest")
    """By episode: the slot of its latest row."""
    lengths: jax.Array = stored("length")
    """By episode: its rows so far, counted up to the capacity."""
    current: jax.Array = stored("current")
    """`[lane]`."""

    @classmethod
    def empty(cls, capacity: int, lanes: int) -> Self:
        table = jnp.zeros((capacity, lanes), jnp.int32)
        return cls(table, table, table, table[0])

    def append(self, ring: Ring, first: jax.Array, present: jax.Array) -> Self:
        """For `[time, lane]` rows that are about to join `ring`."""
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
        """The positions of the oldest and the newest row that each one's episode has in `ring`."""
        episode = self.numbers[ring.locate(positions, lanes)[0], lanes], lanes
        end = ring.position_of(self.newest[episode], lanes)
        return jnp.maximum(end - self.lengths[episode] + 1, 0), end
