"""From raw observations to a network's inputs. Nothing here is learned by gradient."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.records import Observation
from canter.core.spaces import Leaf, Space
from canter.core.tensors import static, stored
from canter.core.trees import updated
from canter.maths.moments import RunningMoments

CLIP = 10.0
"""A standardised value is kept within this many deviations of the mean."""


class Preprocessor(eqx.Module):
    """Flattens every leaf into one vector: one-hot if discrete, standardised if a Box."""

    moments: dict[str, RunningMoments] = stored("moments")
    space: Space = static()

    def __init__(self, space: Space, *, normalize: bool) -> None:
        self.space = space
        self.moments = {
            name: RunningMoments.empty(*leaf.shape)
            for name, leaf in space.leaves.items()
            if normalize and leaf.kind == "box"
        }

    @property
    def size(self) -> int:
        leaves = self.space.leaves.values()
        return sum(leaf.size if leaf.kind == "box" else sum(leaf.choices) for leaf in leaves)

    def __call__(self, observation: Observation) -> jax.Array:
        """`float32[..., size]`."""
        parts = []
        for name, leaf in self.space.leaves.items():
            value = observation[name]
            leading = value.shape[: value.ndim - len(leaf.shape)]
            if leaf.kind == "discrete":
                parts.append(_one_hot(leaf, value.reshape(*leading, leaf.size)))
                continue
            value = _as_float(leaf, value)
            if moments := self.moments.get(name):
                value = jnp.clip((value - moments.mean) / moments.deviation, -CLIP, CLIP)
            parts.append(value.reshape(*leading, leaf.size))
        return jnp.concatenate(parts, axis=-1)

    def including(self, observation: Observation, present: jax.Array) -> Self:
        """With the statistics updated by the observations that are `present`."""
        moments = {
            name: moments.including(_as_float(self.space.leaves[name], observation[name]), present)
            for name, moments in self.moments.items()
        }
        return updated(self, moments=moments)


def _as_float(leaf: Leaf, value: jax.Array) -> jax.Array:
    value = value.astype(jnp.float32)
    is_intensity = leaf.dtype == "uint8" and leaf.high == (255,)
    return value / 255 if is_intensity else value


def _one_hot(leaf: Leaf, values: jax.Array) -> jax.Array:
    """From `[..., size]` to `[..., sum(choices)]`, as one comparison for all elements."""
    element = np.repeat(np.arange(leaf.size), leaf.choices)
    option = np.concatenate([np.arange(count) for count in leaf.choices]) + leaf.bounds[0][element]
    repeated = values if leaf.size == 1 else values[..., element]
    return (repeated == option.astype(np.int32)).astype(jnp.float32)
