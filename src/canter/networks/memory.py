"""The one flat vector that carries all of a policy's state from one decision to the next."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from canter.core.records import Action, Observation
from canter.core.trees import select
from canter.maths.distributions import one_hot
from canter.networks.inputs import InputSpec


@dataclass(frozen=True)
class MemoryLayout:
    """The LSTM's state, the previous action, a flag, and each leaf's earlier frames, oldest first.

    All are zero at the start of an episode. The flag then says that there are no earlier frames,
    and the first one stands in for them. A tape stores only the LSTM's state, since its rows hold
    the rest already.
    """

    recurrent: int
    previous_action: int
    stacked: tuple[InputSpec, ...]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> list[int]:
        """Of its parts, in their order."""
        frames = [(each.frames - 1) * each.leaf.size for each in self.stacked]
        return [self.recurrent, self.previous_action, int(bool(frames)), *frames]

    def unpack(
        self, memory: jax.Array, observation: Observation
    ) -> tuple[jax.Array, jax.Array, Observation]:
        """The LSTM's state, the previous action, and `observation[lane]` with its frames."""
        recurrent, previous_action, started, *frames = jax.lax.split(memory, self.sizes, axis=1)
        observation = dict(observation)
        for each, flat in zip(self.stacked, frames, strict=True):
            newest = observation[each.name][:, None]
            earlier = flat.reshape(len(flat), each.frames - 1, *each.leaf.shape)
            earlier = select(started[:, 0] > 0, earlier.astype(newest.dtype), newest)
            observation[each.name] = jnp.concatenate([earlier, newest], axis=1)
        return recurrent, previous_action, observation

    def pack(self, recurrent: jax.Array, observation: Observation) -> jax.Array:
        """The next memory, with the previous action left at zero for `with_action` to fill in."""
        lanes = len(recurrent)
        frames = [observation[each.name][:, 1:].reshape(lanes, -1) for each in self.stacked]
        blank, started = jnp.zeros((lanes, self.previous_action)), jnp.ones((lanes, self.sizes[2]))
        return jnp.concatenate([recurrent, blank, started, *frames], axis=1, dtype=jnp.float32)

    def with_action(self, memory: jax.Array, encoded: jax.Array) -> jax.Array:
        return memory.at[:, self.recurrent : self.recurrent + self.previous_action].set(encoded)


def encode_action(action: Action, branches: tuple[int, ...]) -> jax.Array:
    """`float32[..., dimensions + sum(branches)]`: as it was drawn, with its choices one-hot."""
    return jnp.concatenate([action.continuous, one_hot(action.discrete, branches)], axis=-1)
