"""Adam with gradient clipping, over one flat vector for each network."""

from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from canter.core.devices import mean_over_devices
from canter.core.hyperparameters import traced
from canter.core.settings import Section, setting
from canter.core.tensors import named_leaves, stored
from canter.core.trees import filled, updated

Tree = TypeVar("Tree")


class _AdamSettings(Section):
    """Adam's constants, as a section so that the gradient's limit can be traced."""

    max_norm: float | None = setting(None, "The gradient's greatest length.", traced=True)
    epsilon: float = setting(1e-8, "Added to the root of the second moment.")


class Adam(eqx.Module):
    """The moments hold all weights end to end, in the order of their stored names.

    For a small network, a kernel costs more to start than to run, and this needs far fewer than
    one set for each array. It also makes the mean over devices a single message.
    """

    count: jax.Array = stored("count")
    first_moment: jax.Array = stored("first_moment")
    second_moment: jax.Array = stored("second_moment")
    settings: _AdamSettings = traced()

    def __init__(self, weights: Any, max_norm: float | None = None, epsilon: float = 1e-8) -> None:
        self.count = filled(0, dtype=jnp.int32)
        self.first_moment = self.second_moment = filled(0, size_of(weights))
        self.settings = _AdamSettings.model_construct(max_norm=max_norm, epsilon=epsilon)

    def step(self, weights: Tree, gradient: Tree, rate: jax.Array | float) -> tuple[Tree, Self]:
        """The weights after one step downhill, and the optimiser for the next."""
        flat = mean_over_devices(flatten(gradient))
        if (limit := self.settings.max_norm) is not None:
            flat *= limit / jnp.maximum(jnp.sqrt(flat @ flat), limit)
        state = optax.ScaleByAdamState(self.count, self.first_moment, self.second_moment)
        direction, state = optax.scale_by_adam(eps=self.settings.epsilon).update(flat, state)
        optimiser = updated(self, count=state.count, first_moment=state.mu, second_moment=state.nu)
        return moved(weights, -rate * direction), optimiser


def size_of(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def flatten(tree: Any) -> jax.Array:
    """All leaves end to end, in the order of their stored names."""
    return jnp.concatenate([leaf.ravel() for _, leaf in sorted(named_leaves(tree).items())])


def moved(tree: Tree, change: jax.Array) -> Tree:
    """`tree` plus a `change` that is laid out as `flatten` does it."""
    leaves, start = named_leaves(tree), 0
    for name, leaf in sorted(leaves.items()):
        leaves[name] = leaf + change[start : start + leaf.size].reshape(leaf.shape)
        start += leaf.size
    return jax.tree.unflatten(jax.tree.structure(tree), leaves.values())
