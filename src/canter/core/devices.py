"""Means that span devices.

Every statistic that must agree on all replicas of a learner passes through here. Outside a
`jax.shard_map` over `LANE_AXIS` these functions add nothing to the compiled program.
"""

from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

Tree = TypeVar("Tree")

LANE_AXIS = "lanes"


def _is_sharded() -> bool:
    return LANE_AXIS in jax.sharding.get_abstract_mesh().manual_axes


def sum_over_devices(tree: Tree) -> Tree:
    return jax.lax.psum(tree, LANE_AXIS) if _is_sharded() else tree


def mean_over_devices(tree: Tree) -> Tree:
    return jax.lax.pmean(tree, LANE_AXIS) if _is_sharded() else tree


def weighted_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """The mean over the axes that `weights` has, and over devices; zero if all weights are.

    `values` is `[*weights.shape, ...]`, and its trailing axes are kept.
    """
    if values.shape[: weights.ndim] != weights.shape:
        raise ValueError(f"weights {weights.shape} do not lead values {values.shape}")
    weights = weights.astype(values.dtype)
    spread = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    total = jnp.sum(values * spread, axis=range(weights.ndim))
    total, weight = sum_over_devices((total, weights.sum()))
    return total / jnp.maximum(weight, 1e-8)


def weighted_means(terms: Mapping[str, jax.Array], weights: jax.Array) -> dict[str, jax.Array]:
    """`weighted_mean` of several arrays shaped like `weights`, in one reduction."""
    stacked = jnp.stack(list(terms.values()), axis=-1, dtype=jnp.float32)
    return dict(zip(terms, weighted_mean(stacked, weights), strict=True))
