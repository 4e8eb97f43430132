"""The tape: a `[time, lane]` ring of rows, in which each observation is stored once."""

import functools
import math
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.records import Rows, Steps, Window
from canter.core.tensors import Tensors, from_tensors, static, stored, to_tensors
from canter.core.trees import concatenated, merge_leading, select, take, to_device, updated
from canter.experience.ring import Ring

_PIECE_BYTES, _PIECE_ROWS = 2**24, 2**18


class Tape(eqx.Module):
    """A ring buffer of rows, `[time, lane]`, that holds rollouts, replays and demonstrations.

    Rows t and t + 1 of a lane are a transition when both exist and row t + 1 is not `first`.
    """

    rows: Rows = stored("rows")
    ring: Ring = stored("ring")
    frames: int = static()
    """How many observations are stacked when a row is read. Each is stored only once."""
    pads_with_zeros: bool = static()
    """Whether zeros stand in for the frames before an episode, and not its first frame."""

    @classmethod
    def empty(
        cls, layout: Rows, capacity: int, lanes: int, frames: int = 1, pads_with_zeros: bool = False
    ) -> Self:
        """An empty tape with room for `capacity` rows in each lane. `layout` is a `Rows.layout`."""

        def allocate(column: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.zeros((capacity, lanes, *column.shape), column.dtype)

        return cls(
            jax.tree.map(allocate, layout), Ring.empty(capacity, lanes), frames, pads_with_zeros
        )

    @property
    def lanes(self) -> int:
        return len(self.ring.size)

    def append(self, rows: Rows, present: jax.Array) -> Self:
        """Return the tape with `rows[time, lane]` appended. Rows not `present` are skipped."""
        ring, slots = self.ring.claim(present)
        lanes = jnp.arange(self.lanes)

        def write(column: jax.Array, values: jax.Array) -> jax.Array:
            return column.at[slots, lanes].set(values, mode="drop")

        return updated(self, rows=jax.tree.map(write, self.rows, rows), ring=ring)

    def read(self, positions: jax.Array, lanes: jax.Array, count: int) -> tuple[Rows, jax.Array]:
        """Read `count` consecutive rows from each of `positions[batch]` in `lanes[batch]`.

        Returns the rows `[count, batch]`, with their frames stacked, and whether each row exists.
        """
        positions += jnp.arange(count)[:, None]
        slots, exists = self.ring.locate(positions, lanes)
        rows = take(self.rows, (slots, lanes))
        if self.frames == 1:
            return rows, exists
        stack, is_real = [slots], [jnp.ones_like(exists)]
        for _ in range(self.frames - 1):
            # An episode's first frame stands in for those before it.
            is_real.insert(0, ~self.rows.first[stack[0], lanes])
            positions -= is_real[0]
            stack.insert(0, self.ring.locate(positions, lanes)[0])
        frames = take(self.rows.policy_input.observation, (jnp.stack(stack, -1), lanes[:, None]))
        if self.pads_with_zeros:
            frames = select(jnp.stack(is_real, -1), frames, jax.tree.map(jnp.zeros_like, frames))
        policy_input = updated(rows.policy_input, observation=frames)
        return updated(rows, policy_input=policy_input), exists & (positions >= 0)

    def window(self, positions: jax.Array, lanes: jax.Array, length: int) -> Window:
        """A window of `length` transitions from each of `positions[batch]` in `lanes[batch]`."""
        rows, exists = self.read(positions, lanes, length + 1)
        valid = exists[:-1] & exists[1:] & ~rows.first[1:]
        return Window(rows, valid, weights=valid.astype(jnp.float32))

    def newest(self, added: jax.Array, most: int) -> Window:
        """Return a window of each lane's newest transitions, which end in its last `added` rows.

        `added` is `[lane]`. The window's length is `most`, and a lane with fewer transitions is
        padded with invalid ones.
        """
        return self.window(self._before(added), jnp.arange(self.lanes), most)

    def with_critic_memory(self, added: jax.Array, memories: jax.Array) -> Self:
        """Return the tape with the critics' `memories[most, lane, size]` in its newest rows.

        The rows are those of the window `newest(added, most)`, except its first row, which keeps
        the memory that it has.
        """
        lanes = jnp.arange(self.lanes)
        positions = self._before(added) + 1 + jnp.arange(len(memories))[:, None]
        slots, exists = self.ring.locate(positions, lanes)
        place = self.rows.critic_memory.at[jnp.where(exists, slots, self.ring.capacity), lanes]
        rows = updated(self.rows, critic_memory=place.set(memories, mode="drop"))
        return updated(self, rows=rows)

    def resized(self, capacity: int) -> Self:
        """A tape of another capacity, with as many of the newest rows as fit."""
        lanes, size = jnp.arange(self.lanes), jnp.minimum(self.ring.size, capacity)
        slots, _ = self.ring.locate(self.ring.size - size + jnp.arange(capacity)[:, None], lanes)
        ring = Ring(size % capacity, size, capacity)
        return updated(self, rows=take(self.rows, (slots, lanes)), ring=ring)

    def _before(self, added: jax.Array) -> jax.Array:
        return jnp.maximum(self.ring.size - added - 1, 0)

    def to_tensors(self, prefix: str) -> Tensors:
        """The tape's arrays for a checkpoint, without the slots that no lane has reached yet."""
        used = int(np.max(np.asarray(self.ring.size)))
        rows = jax.tree.map(lambda column: np.asarray(column)[:used], self.rows)
        return to_tensors(updated(self, rows=rows), prefix)

    def refilled(self, tensors: Tensors, prefix: str) -> Self:
        """Return a tape with the contents that `to_tensors` saved.

        This empty tape's arrays are donated, so it cannot be used again.
        """
        ring = from_tensors(self.ring, tensors, prefix + "ring.")
        used = int(np.max(ring.size))

        def shorten(column: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((used, *column.shape[1:]), column.dtype)

        saved = from_tensors(jax.tree.map(shorten, self.rows), tensors, prefix + "rows.")
        return updated(self, rows=jax.tree.map(_refill, self.rows, saved), ring=to_device(ring))


_write_from = jax.jit(
    functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0), donate_argnums=0
)


def _refill(column: jax.Array, saved: np.ndarray) -> jax.Array:
    return copied_in_pieces(column, saved.__getitem__, len(saved))


def copied_in_pieces(
    column: jax.Array, piece: Callable[[slice], np.ndarray], count: int
) -> jax.Array:
    """Return `column` with its first `count` rows replaced. `piece` gives a slice of the new rows.

    `column` is donated, and the rows are copied a few at a time, so a large one is not held twice.
    """
    if not column.size:
        return column
    rows = min(max(_PIECE_BYTES * len(column) // column.nbytes, 1), _PIECE_ROWS)
    for start in range(0, count, rows):
        column = _write_from(column, np.asarray(piece(slice(start, start + rows))), start)
        column.block_until_ready()  # Or else all the pieces could wait in memory at once.
    return column


def rows_of(steps: Steps, critic_memory_size: int = 0) -> tuple[Rows, jax.Array]:
    """Convert `steps[time, lane]` to tape rows `[2 * time, lane]`, and a mask of the real rows.

    A step adds a row for its outcome, preceded by a row for its starting observation if the step
    opens an episode. The critics' memory is left at zero.
    """
    never = jnp.zeros_like(steps.first)
    no_action, no_reward, no_extras = jax.tree.map(
        jnp.zeros_like, (steps.action, steps.reward, steps.extras)
    )
    blank = jnp.zeros((*never.shape, critic_memory_size))
    extras = no_extras | steps.opening_extras
    starts = Rows(steps.before, no_action, no_reward, steps.first, never, never, blank, extras)
    flags = never, steps.last, steps.terminal
    outcomes = Rows(steps.after, steps.action, steps.reward, *flags, blank, steps.extras)
    pairs = jax.tree.map(
        lambda start, outcome: concatenated([start[:, None], outcome[:, None]], axis=1),
        (starts, steps.first),
        (outcomes, steps.kept),
    )
    return merge_leading(pairs)


def row_bytes(layout: Rows) -> int:
    """The bytes that one row of this `Rows.layout` takes."""
    columns = jax.tree.leaves(layout)
    return sum(math.prod(column.shape) * column.dtype.itemsize for column in columns)
