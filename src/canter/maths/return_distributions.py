"""Distributions of returns over fixed points, or *atoms* (Bellemare et al. 2017)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_UNREACHED = 1e-7
"""Keeps the logit finite for an atom on which no return lands."""


class Returns(NamedTuple):
    """A distribution of returns. A plain estimate is one with a single atom."""

    atoms: jax.Array
    """`[..., atom]`: the returns that are possible."""
    probs: jax.Array
    """`[..., atom]`: the probability of each."""

    @property
    def mean(self) -> jax.Array:
        """The expected return, `[...]`."""
        return (self.atoms * self.probs).sum(-1)


def unit_atoms(count: int) -> jax.Array:
    """Return `count` rising points from -1 to 1, which lie closer together near zero.

    Where rewards are rare, real returns are far smaller than the greatest possible one.
    """
    return _atom(jnp.arange(count), count)


def projected(returns: Returns, count: int) -> jax.Array:
    """Return the probabilities `[..., count]` of `returns` on the points of `unit_atoms(count)`.

    Each return is shared between its two neighbours, in a way that keeps the mean. A return outside
    their range goes to the nearest end.
    """
    *leading, width = returns.probs.shape
    values, probs = (x.reshape(-1, width) for x in (jnp.clip(returns.atoms, -1, 1), returns.probs))
    place = (jnp.sign(values) * jnp.sqrt(jnp.abs(values)) + 1) * ((count - 1) / 2)
    below = jnp.clip(place.astype(jnp.int32), 0, count - 2)
    low, high = _atom(below, count), _atom(below + 1, count)
    upper = probs * (values - low) / (high - low)
    # One flat axis, because XLA scatters along it much faster than along two.
    index = (below + count * jnp.arange(len(values))[:, None]).ravel()
    flat = jnp.zeros(len(values) * count).at[index].add((probs - upper).ravel())
    return flat.at[index + 1].add(upper.ravel()).reshape(*leading, count)


def scaled_logits(factor: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Return an affine map of logits that multiplies a distribution's returns by `factor`.

    The map is a matrix `[count, count]` and an offset `[count]`, for `factor` between 0 and 1. An
    atom's new logit is the average over the atoms that land near it, so the result is approximate,
    but it lies in the scaled range.
    """
    each = Returns(factor * unit_atoms(count)[:, None], jnp.ones((count, 1)))
    shares = projected(each, count) + _UNREACHED
    return shares / shares.sum(0), jnp.log(shares.sum(0))


def _atom(index: jax.Array, count: int) -> jax.Array:
    even = index * (2 / (count - 1)) - 1
    return even * jnp.abs(even)
