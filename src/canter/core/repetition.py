"""Compiled control flow for learners: loops of gradient steps, and updates that are periodic."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from canter.core.records import Metrics
from canter.core.trees import PyTree, blended

State = TypeVar("State")


def repeat(
    step: Callable[[State, jax.Array], tuple[State, Metrics]],
    state: State,
    count: jax.Array,
    stop_when: Callable[[Metrics], jax.Array] | None = None,
) -> tuple[State, Metrics]:
    """Run `step(state, index)` up to `count` times, and return the last state and mean metrics.

    The loop ends early after a step for whose metrics `stop_when` returns true. `count` is traced,
    so a different amount of data never recompiles. Each metric is averaged over the steps in which
    it is not NaN.
    """
    step = jax.jit(step)  # So that `eval_shape` and the loop share one trace of `step`.
    start = jnp.zeros((), jnp.int32)
    names = sorted(jax.eval_shape(step, state, start)[1])

    def advance(carry: PyTree) -> PyTree:
        state, index, _, totals, counts = carry
        state, metrics = step(state, index)
        values = jnp.array([metrics[name] for name in names], jnp.float32)
        measured = ~jnp.isnan(values)
        go_on = index + 1 < count
        if stop_when is not None:
            go_on &= ~stop_when(metrics)
        return state, index + 1, go_on, totals + jnp.where(measured, values, 0), counts + measured

    zeros = jnp.zeros(len(names))
    carry = (state, start, count > 0, zeros, zeros)
    state, _, _, totals, counts = jax.lax.while_loop(lambda carry: carry[2], advance, carry)
    return state, dict(zip(names, totals / counts, strict=True))


def once_in(
    period: int, counter: jax.Array, step: Callable[[State], tuple[State, Metrics]], state: State
) -> tuple[State, Metrics]:
    """Run `step` if `counter` is a multiple of `period`.

    Otherwise return `state` and NaN metrics.
    """
    if period == 1:
        return step(state)
    step = jax.jit(step)
    unmeasured = dict.fromkeys(jax.eval_shape(step, state)[1], jnp.float32(jnp.nan))
    return jax.lax.cond(counter % period == 0, step, lambda state: (state, unmeasured), state)


def trailed(target: State, online: State, tau: float, period: int, counter: jax.Array) -> State:
    """The Polyak update of a target network: move `target` a fraction `tau` towards `online`.

    The target moves only when `counter` is a multiple of `period`.
    """

    def move(target: State) -> tuple[State, Metrics]:
        return blended(target, online, tau), {}

    return once_in(period, counter, move, target)[0]
