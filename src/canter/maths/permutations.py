"""Random permutations without a sort. On a CPU, sorting takes a fifth of a small PPO update."""

import jax
import jax.numpy as jnp

_ROUNDS = 32


def permutations(key: jax.Array, count: int, length: int, used: jax.Array) -> jax.Array:
    """`count` random permutations of `range(used)`, as `int32[count, length]`.

    `used` may be traced. Each row is padded to `length` by repeating one of its numbers. This is
    the swap-or-not shuffle (Hoang et al. 2012): each round pairs the numbers up, and a coin decides
    whether each pair swaps.
    """
    used = jnp.maximum(used, 1)
    sums, salts = jax.random.bits(key, (2, _ROUNDS, count, 1), jnp.uint32)

    def swap(numbers: jax.Array, given: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        total, salt = given
        partners = total - numbers + used * (total < numbers)
        swaps = _coin(jnp.maximum(numbers, partners).astype(jnp.uint32) ^ salt)
        return jnp.where(swaps, partners, numbers), None

    start = jnp.broadcast_to(jnp.minimum(jnp.arange(length), used - 1), (count, length))
    return jax.lax.scan(swap, start, ((sums >> 1).astype(jnp.int32) % used, salts))[0]


def _coin(bits: jax.Array) -> jax.Array:
    """A pseudo-random boolean from `bits`: the top bit of MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35) >> 31 == 1
