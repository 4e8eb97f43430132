"""The one flat vector that carries all of a policy's state from one decision to the next."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from canter.core.records import Action, Observation
from canter.core.trees import concatenated, select
from canter.maths.distributions import one_hot
from canter.networks.inputs import InputSpec


@dataclass(frozen=True)
class MemoryLayout:
    """The layout of a policy's memory vector, which is all zeros when an episode starts.

    The parts are, in order: the LSTM's state, the previous action, a flag, and each leaf's earlier
    frames, oldest first. While the flag is zero there are no earlier frames, and the episode's
    first frame stands in for them, unless `pads_with_zeros` is set. A tape stores only the LSTM's
    state, because its rows hold the other parts already.
    """

    recurrent: int
    """The width of the LSTM's state."""
    previous_action: int
    """The width of the encoded previous action, or zero if it is not an input."""
    stacked: tuple[InputSpec, ...]
    """The leaves whose frames are stacked."""
    pads_with_zeros: bool = False

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> list[int]:
        """The width of each part, in order."""
        frames = [(spec.frames - 1) * spec.leaf.size for spec in self.stacked]
        return [self.recurrent, self.previous_action, int(bool(frames)), *frames]

    def unpack(
        self, memory: jax.Array, observation: Observation
    ) -> tuple[jax.Array, jax.Array, Observation]:
        """Return the LSTM's state, the previous action, and `observation` with stacked frames.

        `memory` is `[lane, size]`. A stacked leaf is returned as `[lane, frame, *leaf.shape]`.
        """
        recurrent, previous_action, started, *frames = jax.lax.split(memory, self.sizes, axis=1)
        observation = dict(observation)
        for spec, flat in zip(self.stacked, frames, strict=True):
            newest = observation[spec.name][:, None]
            earlier = flat.reshape(len(flat), spec.frames - 1, *spec.leaf.shape).astype(
                newest.dtype
            )
            if not self.pads_with_zeros:
                earlier = select(started[:, 0] > 0, earlier, newest)
            observation[spec.name] = concatenated([earlier, newest], axis=1)
        return recurrent, previous_action, observation

    def pack(self, recurrent: jax.Array, observation: Observation) -> jax.Array:
        """Return the next memory vector, from the LSTM's state and the stacked `observation`.

        The previous action is left at zero, for `with_action` to fill in.
        """
        lanes = len(recurrent)
        frames = [observation[spec.name][:, 1:].reshape(lanes, -1) for spec in self.stacked]
        blank, started = jnp.zeros((lanes, self.previous_action)), jnp.ones((lanes, self.sizes[2]))
        return concatenated([recurrent, blank, started, *frames], axis=1)

    def with_action(self, memory: jax.Array, encoded: jax.Array) -> jax.Array:
        """Return `memory` with the previous action set to `encoded`, from `encode_action`."""
        return memory.at[:, self.recurrent : self.recurrent + self.previous_action].set(encoded)


def encode_action(action: Action, branches: tuple[int, ...]) -> jax.Array:
    """An action as a network input, `float32[..., dimensions + sum(branches)]`.

    The continuous vector is left as it was sampled, unclipped, and the choices are one-hot.
    """
    return jnp.concatenate([action.continuous, one_hot(action.discrete, branches)], axis=-1)
