"""Which row of its episode gives a step its new goal (Andrychowicz et al. 2017)."""

import jax
import jax.numpy as jnp

from canter.hindsight.settings import Strategy


def goal_positions(
    strategy: Strategy,
    positions: jax.Array,
    extent: tuple[jax.Array, jax.Array],
    sight: jax.Array,
    key: jax.Array,
) -> jax.Array:
    """For the steps that start at `positions`, in episodes with this `extent`.

    `sight` is the share of an episode's length that `cut` looks ahead.
    """
    start, end = extent
    if strategy == "final":
        return end
    nearest = start if strategy == "episode" else positions + 1
    if strategy == "cut":
        end = jnp.minimum(end, nearest + (jnp.minimum(sight, 1) * (end - start)).astype(int))
    return uniform_between(nearest, end, key)


def uniform_between(low: jax.Array, high: jax.Array, key: jax.Array) -> jax.Array:
    """Both included. It takes half the random bits of `jax.random.randint`, which are slow."""
    count = jnp.maximum(high - low + 1, 1).astype(jnp.uint32)
    return low + (jax.random.bits(key, count.shape, jnp.uint32) % count).astype(jnp.int32)
