"""What a learner keeps of its experience, and how windows are drawn from it."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import mean_over_devices
from canter.core.records import Rows
from canter.core.tensors import Tensors, from_tensors, stored, to_tensors
from canter.core.trees import to_device, updated
from canter.experience.episodes import EpisodeIndex
from canter.experience.priorities import SumTree
from canter.experience.tape import Tape

_LEAST_ERROR = 1e-5
"""So that a transition which is predicted perfectly can still be drawn."""


class WindowStarts(NamedTuple):
    """Where some windows start. All `[batch]`."""

    positions: jax.Array
    lanes: jax.Array
    chance: jax.Array | None
    """In proportion to each one's chance of being drawn, or None if all had the same."""


class Priorities(eqx.Module):
    """One for each transition, kept at the slot of the row that it leads to (Schaul et al. 2016).

    A row's arrival thus completes a transition and gives it its priority, in one write.
    """

    tree: SumTree = stored("tree")
    highest: jax.Array = stored("highest")
    """Of all so far. A new transition gets it, so that it is soon drawn."""


class Store(eqx.Module):
    """A replay; or for an on-policy learner, just the rows that its next rollout goes on from."""

    tape: Tape
    priorities: Priorities | None
    episodes: EpisodeIndex | None

    @classmethod
    def empty(cls, tape: Tape, *, prioritised: bool, indexed: bool = False) -> Self:
        items = tape.ring.capacity * tape.lanes
        return cls(
            tape,
            Priorities(SumTree.empty(items), jnp.ones(())) if prioritised else None,
            EpisodeIndex.empty(tape.ring.capacity, tape.lanes) if indexed else None,
        )

    def append(self, rows: Rows, present: jax.Array) -> Self:
        ring = self.tape.ring
        episodes = self.episodes and self.episodes.append(ring, rows.first, present)
        store = updated(self, tape=self.tape.append(rows, present), episodes=episodes)
        if self.priorities is None:
            return store
        _, slots = ring.claim(present)
        priorities = jnp.where(rows.first, 0, self.priorities.highest)
        return store._set(slots, jnp.arange(self.tape.lanes), priorities, slots < ring.capacity)

    def taking_over(self, narrower: Self) -> Self:
        """This empty store with the rows of one that has fewer lanes, as far as they fit."""
        tape = updated(narrower.tape, frames=1)
        lanes, more = jnp.arange(tape.lanes), self.tape.lanes - tape.lanes

        def widened(column: jax.Array) -> jax.Array:
            return jnp.pad(column, [(0, 0), (0, more), *[(0, 0)] * (column.ndim - 2)])

        return self.append(*jax.tree.map(widened, tape.read(0 * lanes, lanes, tape.ring.capacity)))

    def draw(self, key: jax.Array, count: int, length: int) -> WindowStarts:
        """`count` windows of `length` transitions. Some of those may prove not to be valid."""
        ring = self.tape.ring
        if self.priorities is None:
            return WindowStarts(*ring.draw(key, count), chance=None)
        item_key, offset_key = jax.random.split(key)
        slots, lanes = jnp.divmod(self.priorities.tree.draw(item_key, count), self.tape.lanes)
        # The drawn transition may lie anywhere in its window, whose chance is then the sum of the
        # priorities in it.
        offsets = jax.random.randint(offset_key, (count,), 0, length) if length > 1 else 0
        positions = jnp.maximum(ring.position_of(slots, lanes) - 1 - offsets, 0)
        slots, exists = ring.locate(positions + 1 + jnp.arange(length)[:, None], lanes)
        inside = self.priorities.tree[slots * self.tape.lanes + lanes]
        # Every device draws as many, whatever the sum of its own priorities.
        total = jnp.maximum(self.priorities.tree.levels[-1].sum(), _LEAST_ERROR)
        chance = jnp.where(exists, inside, 0).sum(0) * (mean_over_devices(total) / total)
        return WindowStarts(positions, lanes, chance)

    def with_errors(
        self, places: WindowStarts, errors: jax.Array, valid: jax.Array, exponent: float
    ) -> Self:
        """With new priorities for drawn windows, from their `errors[length, batch]`."""
        positions = places.positions + 1 + jnp.arange(len(errors))[:, None]
        slots, exists = self.tape.ring.locate(positions, places.lanes)
        priorities = jnp.where(valid, (jnp.abs(errors) + _LEAST_ERROR) ** exponent, 0)
        return self._set(slots, places.lanes, priorities, exists)

    def to_tensors(self, prefix: str) -> Tensors:
        return self.tape.to_tensors(prefix) | to_tensors(self._indices, prefix)

    def refilled(self, tensors: Tensors, prefix: str) -> Self:
        """The inverse of `to_tensors`. It uses this empty store up."""
        indices = to_device(from_tensors(self._indices, tensors, prefix))
        return type(self)(self.tape.refilled(tensors, prefix), **indices)

    @property
    def _indices(self) -> dict[str, Any]:
        return {"priorities": self.priorities, "episodes": self.episodes}

    def _set(self, slots: jax.Array, lanes: jax.Array, values: jax.Array, where: jax.Array) -> Self:
        assert self.priorities
        items = slots * self.tape.lanes + lanes
        tree = self.priorities.tree.set(items.ravel(), values.ravel(), where.ravel())
        highest = jnp.maximum(self.priorities.highest, values.max())
        return updated(self, priorities=Priorities(tree, highest))
