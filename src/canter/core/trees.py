"""Small operations on pytrees and on the frozen modules made of them."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

# Any nesting of containers and modules with arrays as leaves. No static type describes that.
PyTree: TypeAlias = Any
# A pytree whose type a function preserves.
Tree = TypeVar("Tree")

_SMALL_ARRAY = 2**10
"""Arrays of fewer elements cost next to nothing to concatenate."""
_LARGE_ARRAY = 2**15
"""From this many elements, the time of an operation on a CPU is no longer that of launching it."""


def filled(value: ArrayLike, *shape: int, dtype: DTypeLike = np.float32) -> PyTree:
    """A constant array for an initial state.

    It is made on the host, where `jnp.full` would compile a program for each new shape, and it
    takes no memory until it moves to a device.
    """
    return np.broadcast_to(np.array(value, dtype), shape)


def updated(module: Tree, **fields: object) -> Tree:
    """A copy of a frozen module with some fields replaced. Its `__init__` does not run again."""
    for name in fields:
        getattr(module, name)  # A misspelt field must raise, not add an attribute.
    # Not `copy.copy`: Equinox keeps every module alive that it made but did not initialise.
    return assembled(type(module), **(vars(module) | fields))


def assembled(kind: type[Tree], /, **fields: object) -> Tree:
    """Build a module of class `kind` from all of its fields, without running `__init__`.

    This skips Equinox's checks, which take longer than a step of a fast environment.
    """
    record = object.__new__(kind)
    vars(record).update(fields)
    return record


def take(tree: Tree, index: object) -> Tree:
    """Index every pytree leaf of `tree` with `index`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def unstacked(tree: Tree, index: int) -> Tree:
    """Like `take`, but with NumPy, so that it compiles nothing and on a CPU copies nothing."""
    return jax.tree.map(lambda x: x[index] if is_key(x) else np.asarray(x)[index, ...], tree)


def is_key(leaf: jax.Array | np.ndarray) -> bool:
    """Whether `leaf` is an array of typed JAX random keys."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def select(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """`jnp.where` over two pytrees. `condition` is shaped like the leading axes of every array."""

    def choose(true_leaf: jax.Array, false_leaf: jax.Array) -> jax.Array:
        trailing = (1,) * (true_leaf.ndim - condition.ndim)
        return jnp.where(condition.reshape(condition.shape + trailing), true_leaf, false_leaf)

    return jax.tree.map(choose, if_true, if_false)


def blended(old: Tree, new: Tree, share: jax.Array | float) -> Tree:
    """Move every pytree leaf of `old` a `share` of the way towards that of `new`."""
    return jax.tree.map(lambda before, after: share * after + (1 - share) * before, old, new)


def merge_leading(tree: Tree, axes: int = 2) -> Tree:
    """Flatten the first `axes` axes of every pytree leaf into one."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, axes), tree)


def concatenated(parts: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """Like `jnp.concatenate`, but several times as fast on a CPU if the result is large.

    There, XLA fuses a concatenation with the operations before it, into a loop that branches at
    every element. It copies a slice with vector instructions.
    """
    if sum(part.size for part in parts) < _LARGE_ARRAY:
        return jnp.concatenate(parts, axis)
    shape, start = list(parts[0].shape), 0
    shape[axis] = sum(part.shape[axis] for part in parts)
    whole = jnp.zeros(shape, jnp.result_type(*parts))
    for part in parts:
        whole = jax.lax.dynamic_update_slice_in_dim(whole, part.astype(whole.dtype), start, axis)
        start += part.shape[axis]
    return whole


def all_finite(tree: PyTree) -> jax.Array:
    """Whether no pytree leaf holds a NaN or an infinity."""
    leaves = (x for x in jax.tree.leaves(tree) if x.size)  # JAX 0.11 crashes on the empty ones.
    floats = [x.ravel() for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
    # Each shape would need kernels of its own, which take longer to compile than they ever run.
    small = jnp.concatenate([np.zeros(1), *(x for x in floats if x.size < _SMALL_ARRAY)])
    parts = small, *(x for x in floats if x.size >= _SMALL_ARRAY)
    return jnp.equal(sum((0 * part).sum() for part in parts), 0)  # Zero times infinity is NaN.


def indices_where(flags: jax.Array, size: int) -> jax.Array:
    """The indices at which `flags[n]` is true, cut or padded with zeros to `int32[size]`.

    `jnp.nonzero` gives the same, from twice as many kernels.
    """
    places = jnp.where(flags, jnp.cumsum(flags) - 1, size)
    indices = jnp.arange(len(flags), dtype=jnp.int32)
    return jnp.zeros(size, jnp.int32).at[places].set(indices, mode="drop")


def to_device(tree: Tree) -> Tree:
    """Copy `tree` to the device, sharing no buffer with the original or between pytree leaves.

    So either tree can be donated to a compiled call while the other is still in use.
    """
    return jax.device_put(jax.tree.map(np.array, tree))


def as_key(raw: Any) -> jax.Array:
    """JAX keys from the `uint32[..., 2]` of `draw_keys`, whatever JAX's default generator is."""
    return jax.random.wrap_key_data(raw, impl="threefry2x32")
