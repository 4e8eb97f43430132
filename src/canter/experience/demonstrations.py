"""Demonstrations as learners and rewards read them: a read-only tape with one lane."""

from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.records import Rows, Steps
from canter.core.settings import Section, setting
from canter.core.trees import take
from canter.experience.held_out import Split
from canter.experience.ring import Ring
from canter.experience.tape import Tape, copied_in_pieces


class DemoSettings(Section):
    """The settings shared by every section that reads demonstrations."""

    demos: str | None = setting(
        None, "A table, a Minari dataset's folder or id, a .demo file, or a folder of .demo files."
    )
    action_shift: bool | Literal["auto"] = setting(
        "auto",
        "Whether each record of a .demo file holds the action that led to its observation, and "
        "not the action that followed.",
    )
    interleaved: bool | None = setting(
        None,
        "A .demo file's uncompressed images are from Unity's package 3.0.0 to 4.0.0. Null: as the "
        "images show, or else as in the game.",
    )


class Demonstrations(eqx.Module):
    """Demonstrated episodes, end to end on a tape with one lane that is never written."""

    tape: Tape
    held_from: jax.Array
    """The position of the first row that an offline learner does not train on."""

    @classmethod
    def of(
        cls, rows: Rows, frames: int, pads_with_zeros: bool = False, split: Split | None = None
    ) -> Self:
        """Build demonstrations from `rows` with one leading axis, in the order of `split`.

        `frames` and `pads_with_zeros` say how observations are stacked, as in `Tape`. Without a
        `split`, nothing is held out.
        """
        count = len(rows.first)
        order = split or Split(count)

        def on_device(column: np.ndarray) -> jax.Array:
            if len(order.starts) == 1:  # In order. A CPU then shares an aligned array's memory.
                return jax.device_put(column[:, None])

            def piece(positions: slice) -> np.ndarray:
                return column[order.rows(np.arange(*positions.indices(count))), None]

            empty = jnp.zeros((count, 1, *column.shape[1:]), column.dtype)
            return copied_in_pieces(empty, piece, count)

        ring = Ring(jnp.zeros(1, jnp.int32), jnp.full(1, count, jnp.int32), count)
        tape = Tape(jax.tree.map(on_device, rows), ring, frames, pads_with_zeros)
        return cls(tape, jnp.int32(order.held_from))

    def __str__(self) -> str:
        first, held = np.asarray(self.tape.rows.first), self.held_steps
        episodes = int(first.sum())
        counts = f"{(~first).sum():,} demonstrated steps in {episodes:,} episode"
        counts += "s" * (episodes != 1)
        return counts + f", of which {held:,} steps are held out" * bool(held)

    @property
    def held_steps(self) -> int:
        """The number of held-out transitions."""
        return int((~np.asarray(self.tape.rows.first)[int(self.held_from) + 1 :]).sum())

    def as_steps(self, start: int, ticks: int, lanes: int) -> Steps:
        """Return some of the demonstrations as a collector's `Steps`, `[ticks, lanes]`.

        The steps are split among the lanes in equal consecutive parts, and the result covers
        `ticks` ticks of each part, from tick `start`. Steps past a part's end are not `decided`.
        """
        rows, stretch = take(self.tape.rows, np.s_[:, 0]), self.stretch(lanes)
        times = start + jnp.arange(ticks)[:, None]
        places = times + stretch * jnp.arange(lanes)
        before, after = (take(rows, jnp.minimum(places + n, len(rows.first) - 1)) for n in (0, 1))
        decided = (times < stretch) & (places + 1 < len(rows.first)) & ~after.first
        return Steps(
            before.policy_input,
            after.action,
            after.reward,
            after.policy_input,
            first=(before.first | (times == 0)) & decided,
            decided=decided,
            faulty=jnp.zeros_like(decided),
            last=after.last,
            terminal=after.terminal,
            success=jnp.full(decided.shape, -1, jnp.int8),
            extras=after.extras,
        )

    def stretch(self, lanes: int) -> int:
        """How many ticks `as_steps` needs to cover all steps with this many `lanes`."""
        return -(-(self.tape.ring.capacity - 1) // lanes)
