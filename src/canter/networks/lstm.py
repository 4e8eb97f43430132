"""Long short-term memory (Hochreiter and Schmidhuber 1997, with a forget gate)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.tensors import stored
from canter.networks.layers import Dense, Initialiser, orthogonal, product


class LSTM(eqx.Module):
    """An LSTM layer, whose state is one vector: the hidden state followed by the cell state.

    Along the weights' last axis, the gates are input, forget, cell and output.
    """

    input_layer: Dense = stored("input")
    recurrent: jax.Array = stored("recurrent")
    """The weights from the previous output to the gates, `[units, 4 * units]`."""

    def __init__(self, inputs: int, units: int, rng: Initialiser) -> None:
        # Each gate gets the gain that a dense layer would, and the forget gate starts open.
        gain = np.sqrt(4 * units / min(inputs, 4 * units))
        bias = np.repeat([0, 1, 0, 0], units)
        self.input_layer = Dense(inputs, 4 * units, rng, gain, bias)
        self.recurrent = orthogonal(rng, units, 4 * units, gain=1)

    @property
    def units(self) -> int:
        return len(self.recurrent)

    def __call__(
        self, inputs: jax.Array, state: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the outputs `[time, batch, units]` and the final state.

        `inputs` is `[time, batch, size]`. `state[batch, 2 * units]` is reset to zero before each
        step where `first[time, batch]` is set.
        """
        keep = 1 - first[..., None].astype(state.dtype)
        projected, start = (
            self.input_layer(inputs),
            (state[:, : self.units], state[:, self.units :]),
        )
        if len(inputs) == 1:  # Acting takes this path at every tick, and needs no loop.
            end = _step(self.recurrent, start, projected[0], keep[0])
            outputs = end[0][None]
        else:
            end, outputs = _unroll(self.recurrent, start, projected, keep)
        return outputs, jnp.concatenate(end, axis=-1)


LSTMState = tuple[jax.Array, jax.Array]


def _step(
    recurrent: jax.Array, state: LSTMState, projected: jax.Array, keep: jax.Array
) -> LSTMState:
    output, cell = state
    gates = projected + (keep * output) @ recurrent
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
    retained = jax.nn.sigmoid(forget_gate) * keep * cell
    cell = retained + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell


def scan_steps(
    recurrent: jax.Array, state: LSTMState, projected: jax.Array, keep: jax.Array
) -> tuple[LSTMState, jax.Array]:
    """Run the recurrence over time, and return the last state and all outputs.

    `projected[time, batch, 4 * units]` is the input layer's output. `keep[time, batch, 1]` is 0
    where the state is reset, and 1 elsewhere.
    """

    def step(state: LSTMState, inputs: tuple[jax.Array, jax.Array]) -> tuple[LSTMState, jax.Array]:
        state = _step(recurrent, state, *inputs)
        return state, state[0]

    return jax.lax.scan(step, state, (projected, keep))


_unroll = jax.custom_jvp(scan_steps)


@_unroll.defjvp
def _unroll_derivative(
    primals: tuple[jax.Array, LSTMState, jax.Array, jax.Array],
    tangents: tuple[jax.Array, LSTMState, jax.Array, jax.Array],
) -> tuple[tuple[LSTMState, jax.Array], tuple[LSTMState, jax.Array]]:
    """The derivative of `scan_steps`, with the recurrent weights' term computed outside the loop.

    That term is then one matrix product for all steps. With automatic differentiation, the backward
    loop would add to the weights' whole gradient at every step.
    """
    (recurrent, state, projected, keep), (d_recurrent, d_state, d_projected, _) = primals, tangents
    (end, outputs), linear = jax.linearize(
        lambda state, projected: scan_steps(recurrent, state, projected, keep), state, projected
    )
    fed_back = keep * jnp.concatenate([state[0][None], outputs[:-1]])
    return (end, outputs), linear(d_state, d_projected + product(fed_back, d_recurrent))
