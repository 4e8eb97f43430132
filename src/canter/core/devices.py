"""Sums and means across the devices of a data-parallel run.

Every statistic that must agree on all replicas of a learner is computed with these functions.
Outside a `jax.shard_map` over `LANE_AXIS` they add no all-reduce to the compiled program.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from canter.core.trees import Tree

LANE_AXIS = "lanes"
_order_token: "ContextVar[jax.Ref | None]" = ContextVar("token", default=None)


def device_count() -> int:
    """The number of devices that the program being traced is sharded over, or 1."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[LANE_AXIS] if LANE_AXIS in mesh.manual_axes else 1


def _is_sharded() -> bool:
    return device_count() > 1


def per_device(total: int) -> int:
    """Each device's share of a batch of `total` samples, rounded up."""
    return -(-total // device_count())


@contextmanager
def in_order() -> Iterator[None]:
    """Make each all-reduce that is traced inside this block wait for the one before it.

    XLA's CPU runtime may start an all-reduce while a loop with other all-reduces is still running,
    and devices then pair the messages up wrongly. So each message carries one extra number, taken
    from the previous result, and that data dependency fixes the order.
    """
    outer = _order_token.set(jax.new_ref(jnp.zeros(1)))
    try:
        yield
    finally:
        _order_token.reset(outer)


def sum_over_devices(tree: Tree) -> Tree:
    """Sum every pytree leaf over devices.

    A gradient taken through this sum is correct only after the gradient is averaged over devices.
    """
    if not _is_sharded():
        return tree
    own, unravel = ravel_pytree(tree)
    total = _all_reduce(jax.lax.psum, held := jax.lax.stop_gradient(own))
    # Every device continues from the same sum, so the backward pass needs no all-reduce.
    return unravel(total + device_count() * (own - held))


def max_over_devices(value: jax.Array) -> jax.Array:
    return _all_reduce(jax.lax.pmax, value) if _is_sharded() else value


def mean_over_devices(value: jax.Array) -> jax.Array:
    return _all_reduce(jax.lax.pmean, value) if _is_sharded() else value


def _all_reduce(reduction: Callable[..., jax.Array], value: jax.Array) -> jax.Array:
    if (token := _order_token.get()) is None:
        return reduction(value, LANE_AXIS)
    message = reduction(jnp.concatenate([value.ravel(), token[...]], dtype=jnp.float32), LANE_AXIS)
    token[...] = message[-1:]
    return message[:-1].reshape(value.shape).astype(value.dtype)


def weighted_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """The weighted mean over the axes of `weights` and over devices, or 0 if all weights are 0.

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
