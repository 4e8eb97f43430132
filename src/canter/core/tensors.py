"""Stable names for the arrays of a pytree.

A stored name is declared beside its field with `stored`, so renaming an attribute or moving a class
never changes a file. Pytrees from elsewhere, such as a JAX environment's state, have no such
declarations, and are named by their own keys and attribute names.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import DictKey, GetAttrKey, KeyPath, SequenceKey

from canter.core.trees import PyTree, Tree, is_key

Tensors = dict[str, np.ndarray]


def stored(name: str, **default: Any) -> Any:
    """Declare the name under which a module's field is saved. It must never change."""
    return eqx.field(metadata={"stored_as": name}, **default)


def static() -> Any:
    """Declare a field that holds no array: it is compiled in, and rebuilt rather than saved."""
    return eqx.field(static=True)


def named_leaves(tree: PyTree, prefix: str = "") -> dict[str, jax.Array]:
    """Every pytree leaf of `tree`, keyed by `prefix` plus its stored name, in flattening order."""
    leaves = jax.tree.leaves_with_path(tree)
    return {prefix + _stored_name(tree, path): leaf for path, leaf in leaves}


def to_tensors(tree: PyTree, prefix: str = "") -> Tensors:
    """The pytree leaves of `tree` as NumPy arrays, keyed by `prefix` plus their stored names.

    A JAX random key becomes its raw key data. On a CPU the arrays are views, so nothing is copied.
    """
    return {
        name: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for name, leaf in named_leaves(tree, prefix).items()
    }


def from_tensors(template: Tree, tensors: Mapping[str, np.ndarray], prefix: str = "") -> Tree:
    """Rebuild a pytree like `template` from the arrays in `tensors`: the inverse of `to_tensors`.

    Raises a `ValueError` if a tensor is missing, or differs from the template in shape or dtype.
    """
    leaves = []
    for name, leaf in named_leaves(template, prefix).items():
        if name not in tensors:
            raise ValueError(f"tensor {name} is missing")
        found: Any = tensors[name]
        if is_key(leaf):
            found = jax.random.wrap_key_data(found, impl=jax.random.key_impl(leaf))
        if (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
            raise ValueError(
                f"tensor {name} is {found.dtype}{list(found.shape)}, "
                f"but should be {leaf.dtype}{list(leaf.shape)}"
            )
        leaves.append(found)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def as_tensors(records: np.ndarray, prefix: str) -> Tensors:
    """Each field of a NumPy structured array, however deeply nested, by its dotted name."""
    if records.dtype.names is None:
        return {prefix.removesuffix("."): records}
    fields = (as_tensors(records[name], f"{prefix}{name}.") for name in records.dtype.names)
    return {name: tensor for field in fields for name, tensor in field.items()}


def as_records(tensors: Tensors, prefix: str, dtype: np.dtype) -> np.ndarray:
    """Rebuild a one-dimensional structured array of `dtype`: the inverse of `as_tensors`."""
    records = np.zeros(len(next(iter(under(prefix, tensors).values()))), dtype)
    for name, field in as_tensors(records, prefix).items():
        field[...] = tensors[name]
    return records


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose names start with `prefix`, with the prefix removed from each name."""
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _stored_name(node: PyTree, path: KeyPath) -> str:
    parts = []
    for key in path:
        if isinstance(key, GetAttrKey):
            parts.append(_declared_name(node, key.name))
            node = getattr(node, key.name, None)
        else:
            index = key.idx if isinstance(key, SequenceKey) else key.key
            parts.append(str(index))
            is_plain = isinstance(key, DictKey | SequenceKey) and node is not None
            node = node[index] if is_plain else None
    return ".".join(parts)


def _declared_name(node: object, attribute: str) -> str:
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    declared = {field.name: field.metadata.get("stored_as") for field in fields}
    return declared.get(attribute) or attribute
