"""Long short-term memory (Hochreiter and Schmidhuber 1997, with a forget gate)."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.tensors import stored
from canter.networks.layers import Dense, Initialiser, orthogonal, product


class LSTM(eqx.Module):
    """Its state is the output and then the cell. Its gates are input, forget, cell and output."""

    drive: Dense = stored("input")
    recurrent: jax.Array = stored("recurrent")
    """`[units, 4 * units]`."""

    def __init__(self, inputs: int, units: int, rng: Initialiser) -> None:
        # Each gate gets the gain that a dense layer would, and the forget gate starts open.
        gain = np.sqrt(4 * units / min(inputs, 4 * units))
        bias = np.repeat([0, 1, 0, 0], units)
        self.drive = Dense(inputs, 4 * units, rng, gain, bias)
        self.recurrent = orthogonal(rng, units, 4 * units, gain=1)

    @property
    def units(self) -> int:
        return len(self.recurrent)

    def __call__(
        self, inputs: jax.Array, state: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The outputs `[time, batch, units]` for `inputs[time, batch, size]`, and the last state.

        `state[batch, 2 * units]` goes back to zero before each step that is `first[time, batch]`.
        """
        keep = 1 - first[..., None].astype(state.dtype)
        drive, start = self.drive(inputs), (state[:, : self.units], state[:, self.units :])
        if len(inputs) == 1:  # Acting takes this path at every tick, and needs no loop.
            end = _step(self.recurrent, start, drive[0], keep[0])
            outputs = end[0][None]
        else:
            end, outputs = _unroll(self.recurrent, start, drive, keep)
        return outputs, jnp.concatenate(end, axis=-1)


State = tuple[jax.Array, jax.Array]


def _step(recurrent: jax.Array, state: State, drive: jax.Array, keep: jax.Array) -> State:
    output, cell = state
    admit, retain, news, show = jnp.split(drive + (keep * output) @ recurrent, 4, axis=-1)
    cell = jax.nn.sigmoid(retain) * keep * cell + jax.nn.sigmoid(admit) * jnp.tanh(news)
    return jax.nn.sigmoid(show) * jnp.tanh(cell), cell


def scan_steps(
    recurrent: jax.Array, state: State, drive: jax.Array, keep: jax.Array
) -> tuple[State, jax.Array]:
    def step(state: State, inputs: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
        state = _step(recurrent, state, *inputs)
        return state, state[0]

    return jax.lax.scan(step, state, (drive, keep))


_unroll = jax.custom_jvp(scan_steps)


@_unroll.defjvp
def _unroll_derivative(primals: Any, tangents: Any) -> Any:
    """Takes the recurrent weights' share out of the loop, as one product for all steps.

    Left to itself, the backward loop would add to their whole gradient at every step.
    """
    (recurrent, state, drive, keep), (d_recurrent, d_state, d_drive, _) = primals, tangents
    (end, outputs), linear = jax.linearize(
        lambda state, drive: scan_steps(recurrent, state, drive, keep), state, drive
    )
    fed_back = keep * jnp.concatenate([state[0][None], outputs[:-1]])
    return (end, outputs), linear(d_state, d_drive + product(fed_back, d_recurrent))
