"""Shuffled passes over the usable samples of a rollout."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import max_over_devices
from canter.core.tensors import static
from canter.core.trees import indices_where
from canter.maths.permutations import permutations


class Minibatches(eqx.Module):
    """The minibatches of all epochs over one rollout, as indices of samples.

    Every epoch visits each usable sample once, in minibatches of nearly equal size.
    """

    orders: jax.Array
    """`int32[epoch, limit]`: each epoch's order of samples, with the usable ones first."""
    usable: jax.Array
    """The number of samples that are not padding."""
    per_epoch: jax.Array
    """Minibatches in each epoch: the same on all devices, which take each step together."""
    size: int = static()

    @classmethod
    def shuffle(cls, valid: jax.Array, limit: int, size: int, epochs: int, key: jax.Array) -> Self:
        """Shuffle the samples where `valid[sample]` is true into minibatches of at most `size`.

        `limit` is a static upper bound on the number of valid samples.
        """
        indices = indices_where(valid, limit)
        usable = valid.sum(dtype=jnp.int32)
        size = min(size, limit)
        per_epoch = max_over_devices(-(-usable // size))
        return cls(indices[permutations(key, epochs, limit, usable)], usable, per_epoch, size)

    @property
    def count(self) -> jax.Array:
        """The number of minibatches in all epochs."""
        return self.per_epoch * len(self.orders)

    def __getitem__(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a minibatch's sample indices `[size]`, and a mask that is false at padding."""
        epoch, offset = jnp.divmod(index, self.per_epoch)
        # Strided, so that a remainder is spread out and no minibatch is tiny.
        places = offset + self.per_epoch * jnp.arange(self.size)
        return self.orders[epoch, jnp.minimum(places, self.usable - 1)], places < self.usable
