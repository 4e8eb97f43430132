"""Strategies that pick a step's new goal from a row of its episode (Andrychowicz et al. 2017)."""

import jax
import jax.numpy as jnp

from canter.hindsight.settings import Strategy


def goal_positions(
    strategy: Strategy,
    positions: jax.Array,
    extent: tuple[jax.Array, jax.Array],
    lookahead: jax.Array,
    key: jax.Array,
) -> jax.Array:
    """Return the tape position whose achieved goal becomes the goal of each step at `positions`.

    `extent` is the first and last position of each step's episode. `lookahead` is how far ahead the
    `cut` strategy may pick, as a share of the episode's length.
    """
    start, end = extent
    if strategy == "final":
        return end
    nearest = start if strategy == "episode" else positions + 1
    if strategy == "cut":
        end = jnp.minimum(end, nearest + (jnp.minimum(lookahead, 1) * (end - start)).astype(int))
    return uniform_between(nearest, end, key)


def uniform_between(low: jax.Array, high: jax.Array, key: jax.Array) -> jax.Array:
    """Draw integers uniformly from `low` to `high`, both included.

    This takes half the random bits of `jax.random.randint`, and those bits are slow to make.
    """
    count = jnp.maximum(high - low + 1, 1).astype(jnp.uint32)
    return low + (jax.random.bits(key, count.shape, jnp.uint32) % count).astype(jnp.int32)
