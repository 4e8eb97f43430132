"""A learner's stored experience: a tape, with the indices for sampling windows from it."""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import mean_over_devices
from canter.core.records import Rows
from canter.core.tensors import Tensors, from_tensors, stored, to_tensors
from canter.core.trees import PyTree, to_device, updated
from canter.experience.episodes import EpisodeIndex
from canter.experience.priorities import SumTree
from canter.experience.tape import Tape

_PRIORITIES, _EPISODES = "priorities", "episodes"
"""The names under which a checkpoint holds a store's two indices. They must never change."""
_LEAST_ERROR = 1e-5
"""Added to each TD error, so that a perfectly predicted transition can still be sampled."""


class WindowStarts(NamedTuple):
    """The position and the lane of the first row of each sampled window. All are `[batch]`."""

    positions: jax.Array
    lanes: jax.Array
    chance: jax.Array | None
    """Proportional to each window's probability of being sampled. None for uniform sampling."""


class Priorities(eqx.Module):
    """The priority of each transition, for prioritised replay (Schaul et al. 2016).

    A priority is kept at the slot of the row that the transition leads to. So one write, when that
    row arrives, completes the transition and sets its priority.
    """

    tree: SumTree = stored("tree")
    highest: jax.Array = stored("highest")
    """The highest priority so far. A new transition gets it, so that it is soon sampled."""


class Store(eqx.Module):
    """A replay buffer: a tape, with optional priorities and an optional index of episodes.

    An on-policy learner's store holds only the last rows, which its next rollout continues from.
    """

    tape: Tape
    priorities: Priorities | None
    episodes: EpisodeIndex | None
    """Only hindsight needs this index."""

    @classmethod
    def empty(cls, tape: Tape, *, prioritised: bool, indexed: bool = False) -> Self:
        """A store around an empty `tape`. `indexed` adds the index of episodes."""
        items = tape.ring.capacity * tape.lanes
        return cls(
            tape,
            Priorities(SumTree.empty(items), jnp.ones(())) if prioritised else None,
            EpisodeIndex.empty(tape.ring.capacity, tape.lanes) if indexed else None,
        )

    def append(self, rows: Rows, present: jax.Array) -> Self:
        """The store after adding the `rows[time, lane]` that are `present`."""
        ring = self.tape.ring
        episodes = self.episodes and self.episodes.append(ring, rows.first, present)
        store = updated(self, tape=self.tape.append(rows, present), episodes=episodes)
        if self.priorities is None:
            return store
        _, slots = ring.claim(present)
        priorities = jnp.where(rows.first, 0, self.priorities.highest)
        return store._set(slots, jnp.arange(self.tape.lanes), priorities, slots < ring.capacity)

    def taking_over(self, narrower: Self) -> Self:
        """Return this empty store filled from `narrower`, a store with fewer lanes.

        If a lane's rows do not all fit, the newest are kept.
        """
        tape = updated(narrower.tape, frames=1)
        lanes, more = jnp.arange(tape.lanes), self.tape.lanes - tape.lanes

        def widened(column: jax.Array) -> jax.Array:
            return jnp.pad(column, [(0, 0), (0, more), *[(0, 0)] * (column.ndim - 2)])

        return self.append(*jax.tree.map(widened, tape.read(0 * lanes, lanes, tape.ring.capacity)))

    def draw(self, key: jax.Array, count: int, length: int) -> WindowStarts:
        """Sample the starts of `count` windows, each of `length` transitions.

        A window may cross the end of an episode, so some of its transitions may not be valid.
        """
        ring = self.tape.ring
        if self.priorities is None:
            return WindowStarts(*ring.draw(key, count), chance=None)
        item_key, offset_key = jax.random.split(key)
        slots, lanes = jnp.divmod(self.priorities.tree.draw(item_key, count), self.tape.lanes)
        # The sampled transition may lie anywhere in its window. So a window's probability is
        # proportional to the sum of the priorities in it.
        offsets = jax.random.randint(offset_key, (count,), 0, length) if length > 1 else 0
        positions = jnp.maximum(ring.position_of(slots, lanes) - 1 - offsets, 0)
        slots, exists = ring.locate(positions + 1 + jnp.arange(length)[:, None], lanes)
        inside = self.priorities.tree[slots * self.tape.lanes + lanes]
        # Every device samples the same number of windows, whatever the sum of its own priorities.
        # Rescaling by that sum makes the probabilities comparable across devices.
        total = jnp.maximum(self.priorities.tree.levels[-1].sum(), _LEAST_ERROR)
        chance = jnp.where(exists, inside, 0).sum(0) * (mean_over_devices(total) / total)
        return WindowStarts(positions, lanes, chance)

    def with_errors(
        self, starts: WindowStarts, errors: jax.Array, valid: jax.Array, exponent: float
    ) -> Self:
        """A copy with new priorities for sampled windows, from their TD `errors[length, batch]`."""
        positions = starts.positions + 1 + jnp.arange(len(errors))[:, None]
        slots, exists = self.tape.ring.locate(positions, starts.lanes)
        priorities = jnp.where(valid, (jnp.abs(errors) + _LEAST_ERROR) ** exponent, 0)
        return self._set(slots, starts.lanes, priorities, exists)

    def to_tensors(self, prefix: str) -> Tensors:
        """The store's arrays for a checkpoint, by names that start with `prefix`."""
        return self.tape.to_tensors(prefix) | to_tensors(self._indices, prefix)

    def refilled(self, tensors: Tensors, prefix: str) -> Self:
        """Return a store with the contents that `to_tensors` saved.

        The arrays of this empty store's tape are donated, so the store cannot be used again.
        """
        indices = to_device(from_tensors(self._indices, tensors, prefix))
        tape = self.tape.refilled(tensors, prefix)
        return type(self)(tape, indices[_PRIORITIES], indices[_EPISODES])

    @property
    def _indices(self) -> PyTree:
        return {_PRIORITIES: self.priorities, _EPISODES: self.episodes}

    def _set(self, slots: jax.Array, lanes: jax.Array, values: jax.Array, where: jax.Array) -> Self:
        assert self.priorities
        items = slots * self.tape.lanes + lanes
        tree = self.priorities.tree.set(items.ravel(), values.ravel(), where.ravel())
        highest = jnp.maximum(self.priorities.highest, values.max())
        return updated(self, priorities=Priorities(tree, highest))
