"""Shuffled passes over the usable samples of a rollout."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import static


class Minibatches(eqx.Module):
    """Every epoch visits each usable sample once, in minibatches of nearly equal size."""

    orders: jax.Array
    """`int32[epoch, limit]`: sample indices, the `usable` ones first."""
    usable: jax.Array
    size: int = static()

    @classmethod
    def shuffle(cls, valid: jax.Array, limit: int, size: int, epochs: int, key: jax.Array) -> Self:
        """Over the true entries of `valid[samples]`, of which there are at most `limit`."""
        (indices,) = jnp.nonzero(valid, size=limit)
        usable = valid.sum(dtype=jnp.int32)
        ranks = jax.random.bits(key, (epochs, limit), jnp.uint32) >> 1
        ranks = jnp.where(jnp.arange(limit) < usable, ranks, jnp.uint32(2**31))
        return cls(indices[jnp.argsort(ranks, axis=1)], usable, min(size, limit))

    @property
    def per_epoch(self) -> jax.Array:
        return -(-self.usable // self.size)

    @property
    def count(self) -> jax.Array:
        return self.per_epoch * len(self.orders)

    def __getitem__(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One minibatch's sample indices, and which of them count: both `[size]`."""
        epoch, offset = jnp.divmod(index, self.per_epoch)
        # Dealt like cards, so that a remainder is spread out and no minibatch is tiny.
        places = offset + self.per_epoch * jnp.arange(self.size)
        return self.orders[epoch, jnp.minimum(places, self.usable - 1)], places < self.usable
