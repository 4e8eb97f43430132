"""Means that span devices.

Every statistic that must agree on all replicas of a learner passes through here. Outside a
`jax.shard_map` over `LANE_AXIS` these functions add nothing to the compiled program.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

Tree = TypeVar("Tree")

LANE_AXIS = "lanes"
_baton: ContextVar[Any] = ContextVar("baton", default=None)


def device_count() -> int:
    """Of the program that is being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[LANE_AXIS] if LANE_AXIS in mesh.manual_axes else 1


def _is_sharded() -> bool:
    return device_count() > 1


def per_device(total: int) -> int:
    """Each one's share of a batch."""
    return -(-total // device_count())


@contextmanager
def in_order() -> Iterator[None]:
    """Make each message that is traced in here wait for the one before it.

    XLA's CPU runtime starts a message while a loop that sends others is still running, and devices
    then pair them up wrongly. So each carries one more number, which it takes from the last.
    """
    outer = _baton.set(jax.new_ref(jnp.zeros(1)))
    try:
        yield
    finally:
        _baton.reset(outer)


def sum_over_devices(tree: Tree) -> Tree:
    """A gradient through it is right once it has been averaged over devices."""
    if not _is_sharded():
        return tree
    own, unravel = ravel_pytree(tree)
    total = _exchanged(jax.lax.psum, held := jax.lax.stop_gradient(own))
    # All devices go on from the same sum, so its derivative needs no message of its own.
    return unravel(total + device_count() * (own - held))


def max_over_devices(value: jax.Array) -> jax.Array:
    return _exchanged(jax.lax.pmax, value) if _is_sharded() else value


def mean_over_devices(value: jax.Array) -> jax.Array:
    return _exchanged(jax.lax.pmean, value) if _is_sharded() else value


def _exchanged(reduction: Callable[..., jax.Array], value: jax.Array) -> jax.Array:
    if (baton := _baton.get()) is None:
        return reduction(value, LANE_AXIS)
    message = reduction(jnp.concatenate([value.ravel(), baton[...]], dtype=jnp.float32), LANE_AXIS)
    baton[...] = message[-1:]
    return message[:-1].reshape(value.shape).astype(value.dtype)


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
