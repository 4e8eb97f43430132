"""Adam with gradient clipping, over one flat vector for each network."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import mean_over_devices
from canter.core.hyperparameters import traced
from canter.core.settings import Section, setting
from canter.core.tensors import named_leaves, stored
from canter.core.trees import PyTree, Tree, concatenated, filled, updated

MOMENTUM = 0.9
_SQUARES_DECAY = 0.999


class _AdamSettings(Section):
    """Adam's constants, as a section so that the gradient's limit can be traced."""

    max_norm: float | None = setting(None, "The gradient's greatest length.", traced=True)
    epsilon: float = setting(1e-8, "Added to the root of the second moment.")


class Adam(eqx.Module):
    """The Adam optimiser and its state, with optional clipping of the gradient's global norm.

    The moments are flat vectors over all weights, in the order of the weights' stored names. For a
    small network a kernel costs more to launch than to run, and one flat vector needs far fewer
    kernels than an update for each array. The mean over devices is then also a single all-reduce.
    """

    count: jax.Array = stored("count")
    first_moment: jax.Array = stored("first_moment")
    second_moment: jax.Array = stored("second_moment")
    settings: _AdamSettings = traced()

    def __init__(
        self, weights: PyTree, max_norm: float | None = None, epsilon: float = 1e-8
    ) -> None:
        """An optimiser for a pytree of `weights`. A `max_norm` of None turns clipping off."""
        self.count = filled(0, dtype=jnp.int32)
        self.first_moment = self.second_moment = filled(0, size_of(weights))
        self.settings = _AdamSettings.model_construct(max_norm=max_norm, epsilon=epsilon)

    def step(self, weights: Tree, gradient: Tree, rate: jax.Array | float) -> tuple[Tree, Self]:
        """Take one step at the learning `rate`, and return the new weights and optimiser.

        On several devices, the `gradient` is first averaged over them.
        """
        flat = mean_over_devices(flatten(gradient))
        if (limit := self.settings.max_norm) is not None:
            flat *= limit / jnp.maximum(jnp.sqrt(flat @ flat), limit)
        count = self.count + (self.count < jnp.iinfo(jnp.int32).max)
        first = (1 - MOMENTUM) * flat + MOMENTUM * self.first_moment
        second = (1 - _SQUARES_DECAY) * flat**2 + _SQUARES_DECAY * self.second_moment
        # Both moments start at zero, and these divisors remove that bias (Kingma and Ba 2015).
        mean, mean_square = first / (1 - MOMENTUM**count), second / (1 - _SQUARES_DECAY**count)
        direction = mean / (jnp.sqrt(mean_square) + self.settings.epsilon)
        optimiser = updated(self, count=count, first_moment=first, second_moment=second)
        return moved(weights, -rate * optimiser._reshaped(direction, flat, weights)), optimiser

    def _reshaped(self, direction: jax.Array, gradient: jax.Array, weights: PyTree) -> jax.Array:
        """The flat direction of a step, given Adam's. The moments already include `gradient`."""
        return direction


def size_of(tree: PyTree) -> int:
    """The total number of elements in the arrays of `tree`."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def flatten(tree: PyTree) -> jax.Array:
    """Return all arrays of `tree` as one vector, in the order of their stored names."""
    return concatenated([leaf.ravel() for _, leaf in sorted(named_leaves(tree).items())])


def moved(tree: Tree, change: jax.Array) -> Tree:
    """Return `tree` plus the flat vector `change`, which is in the order of `flatten(tree)`."""
    leaves, start = named_leaves(tree), 0
    for name, leaf in sorted(leaves.items()):
        leaves[name] = leaf + change[start : start + leaf.size].reshape(leaf.shape)
        start += leaf.size
    return jax.tree.unflatten(jax.tree.structure(tree), leaves.values())
