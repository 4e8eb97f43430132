"""The tape: a `[time, lane]` ring of rows, in which each observation is stored once."""

import functools
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.records import Rows, Steps, Window
from canter.core.tensors import Tensors, from_tensors, stored, to_tensors
from canter.core.trees import merge_leading, take, to_device, updated
from canter.experience.ring import Ring

_PIECE_BYTES = 2**24


class Tape(eqx.Module):
    """Rows t and t + 1 of a lane are a transition when both exist and t + 1 is not `first`."""

    rows: Rows = stored("rows")
    ring: Ring = stored("ring")

    @classmethod
    def empty(cls, layout: Rows, capacity: int, lanes: int) -> Self:
        """`capacity` rows for each lane, laid out as `Rows.layout` says."""

        def allocate(column: Any) -> jax.Array:
            return jnp.zeros((capacity, lanes, *column.shape), column.dtype)

        return cls(jax.tree.map(allocate, layout), Ring.empty(capacity, lanes))

    @property
    def lanes(self) -> int:
        return len(self.ring.size)

    def append(self, rows: Rows, present: jax.Array) -> Self:
        """Write `[time, lane]` rows, each lane packing those that are `present` at its cursor."""
        ring, slots = self.ring.claim(present)
        lanes = jnp.arange(self.lanes)

        def write(column: jax.Array, values: jax.Array) -> jax.Array:
            return column.at[slots, lanes].set(values, mode="drop")

        return updated(self, rows=jax.tree.map(write, self.rows, rows), ring=ring)

    def window(self, positions: jax.Array, lanes: jax.Array, length: int) -> Window:
        """The `length + 1` rows from each of `positions[batch]` in `lanes[batch]`."""
        slots, exists = self.ring.locate(positions + jnp.arange(length + 1)[:, None], lanes)
        rows = take(self.rows, (slots, lanes))
        return Window(rows, valid=exists[:-1] & exists[1:] & ~rows.first[1:])

    def whole(self) -> Window:
        """Every lane from its oldest row."""
        lanes = jnp.arange(self.lanes)
        return self.window(jnp.zeros_like(lanes), lanes, self.ring.capacity - 1)

    def sample(self, key: jax.Array, batch: int, length: int) -> Window:
        """Windows from uniformly drawn rows. One that starts on an episode's end is not valid."""
        return self.window(*self.ring.draw(key, batch), length)

    def to_tensors(self, prefix: str) -> Tensors:
        """For a checkpoint, without the slots that no lane has reached yet."""
        used = int(np.max(np.asarray(self.ring.size)))
        rows = jax.tree.map(lambda column: np.asarray(column)[:used], self.rows)
        return to_tensors(updated(self, rows=rows), prefix)

    def refilled(self, tensors: Tensors, prefix: str) -> Self:
        """The inverse of `to_tensors`. It writes into this empty tape, and uses it up."""
        ring = from_tensors(self.ring, tensors, prefix + "ring.")
        used = int(np.max(ring.size))

        def shorten(column: jax.Array) -> Any:
            return jax.ShapeDtypeStruct((used, *column.shape[1:]), column.dtype)

        saved = from_tensors(jax.tree.map(shorten, self.rows), tensors, prefix + "rows.")
        return updated(self, rows=jax.tree.map(_refill, self.rows, saved), ring=to_device(ring))


_write_from = jax.jit(
    functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0
)


def _refill(column: jax.Array, saved: np.ndarray) -> jax.Array:
    """Piece by piece and in place, so that a replay as large as the memory can be restored."""
    if not saved.size:
        return column
    rows = max(_PIECE_BYTES // saved[0].nbytes, 1)
    for start in range(0, len(saved), rows):
        column = _write_from(column, np.asarray(saved[start : start + rows]), start)
    return column


def rows_of(steps: Steps, *, continuing: bool) -> tuple[Rows, jax.Array]:
    """The rows that `[time, lane]` steps add to a tape, `[2 * time, lane]`, and which are present.

    A step adds its outcome, and before that its starting point if it opens an episode. A tape
    that is not `continuing` from the previous steps also needs each lane's starting point.
    """
    never = jnp.zeros_like(steps.first)
    no_action, no_reward = jax.tree.map(jnp.zeros_like, (steps.action, steps.reward))
    starts = Rows(steps.before, no_action, no_reward, steps.first, last=never, terminal=never)
    outcomes = Rows(steps.after, steps.action, steps.reward, never, steps.last, steps.terminal)
    opens = jnp.asarray(steps.first)
    opens = opens if continuing else opens.at[0].set(True)
    pairs = jax.tree.map(
        lambda start, outcome: jnp.stack([start, outcome], axis=1),
        (starts, opens),
        (outcomes, steps.kept),
    )
    return merge_leading(pairs)


def row_bytes(layout: Rows) -> int:
    """The size of one row."""
    columns = jax.tree.leaves(layout)
    return sum(math.prod(column.shape) * column.dtype.itemsize for column in columns)
