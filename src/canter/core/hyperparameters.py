"""Passes hyperparameters as arguments of a compiled program, so changing them does not recompile.

A setting is traced if it is declared with `setting(..., traced=True)`, and its section is held in a
module's `traced()` field. On the host, `split_hyperparameters` moves the values of all traced
settings into one vector. Inside a compiled call, `bind` puts the vector's elements back in their
sections, so code reads `self.settings.clip` as usual, and `unbind` takes them out of the result.
The values never become pytree leaves of a module, so no checkpoint holds them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from canter.core.settings import Section, tracing_of
from canter.core.trees import Tree, updated

_TRACED, _UNBOUND = "holds_traced_settings", "_unbound"


def traced() -> Any:
    """Declare a field that holds a section of settings, like `static`, but with traced numbers.

    During an update, each setting that is declared `traced` is then a JAX scalar, not a float.
    """
    return eqx.field(static=True, metadata={_TRACED: True})


def is_nonzero(value: jax.Array | float) -> bool:
    """Whether a setting declared with `traced="unless zero"` is nonzero, as a Python bool.

    Such a setting is a JAX scalar only if it is nonzero, and an `if` cannot test a JAX scalar.
    """
    return isinstance(value, jax.Array) or value != 0


def split_hyperparameters(tree: Tree) -> tuple[Tree, np.ndarray]:
    """Return `tree` with a placeholder for each traced setting, and the values as `float32[count]`.

    Trees that differ only in those values come out with equal pytree structures.
    """
    values: list[float] = []

    def placeholder(value: object) -> object:
        if not isinstance(value, int | float):
            return value
        values.append(value)
        return _Placeholder(len(values) - 1)

    def split(section: Section) -> Section:
        return _with_traced(section, placeholder, type)

    return _map_sections(split, tree), np.array(values, np.float32)


def bind(tree: Tree, values: jax.Array | None) -> Tree:
    """A copy of `tree` in which each placeholder is replaced by its element of `values`.

    If `values` is None, `tree` must have no placeholders, and is returned as it is.
    """
    if values is None:
        return tree

    def filled(value: object) -> object:
        return values[value.index] if isinstance(value, _Placeholder) else value

    def bound(section: Section) -> Section:
        result = _with_traced(section, filled, lambda each: _compared_by_identity(type(each)))
        vars(result)[_UNBOUND] = section
        return result

    return _map_sections(bound, tree)


def unbind(tree: Tree) -> Tree:
    """Undo `bind`, restoring the placeholders. A compiled call must not return a bound tree."""
    return _map_sections(lambda section: vars(section).get(_UNBOUND, section), tree)


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """Stands for one traced number, by its index in the vector of values."""

    index: int


def _map_sections(change: Callable[[Section], Section], tree: Tree) -> Tree:
    """`tree` with `change` applied to the section in each `traced()` field, in a fixed order.

    A module that holds a section in a `static()` field is left as it is, with all its parts.
    """

    def visit(node: object) -> object:
        if not isinstance(node, eqx.Module):
            return node
        fields, changed = dataclasses.fields(node), {}
        constants = (x for x in fields if x.metadata.get("static") and _TRACED not in x.metadata)
        if any(isinstance(getattr(node, field.name), Section) for field in constants):
            return node
        for field in fields:
            if _TRACED in field.metadata:
                changed[field.name] = change(getattr(node, field.name))
            elif not field.metadata.get("static"):
                changed[field.name] = _map_sections(change, getattr(node, field.name))
        return updated(node, **changed)

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, eqx.Module))


def _with_traced(
    section: Section,
    change: Callable[[object], object],
    class_for: Callable[[Section], type[Section]],
) -> Section:
    """An unvalidated copy of `section` and its subsections, with `change` applied to traced values.

    `class_for` returns the class that each section's copy gets.
    """
    values: dict[str, Any] = {}
    for name, field in type(section).model_fields.items():
        value, tracing = getattr(section, name), tracing_of(field)
        if isinstance(value, Section):
            value = _with_traced(value, change, class_for)
        elif tracing is True or (tracing == "unless zero" and is_nonzero(value)):
            value = jax.tree.map(change, value, is_leaf=lambda x: type(x) is not tuple)
        values[name] = value
    return class_for(section).model_construct(**values)


@functools.cache
def _compared_by_identity(kind: type[Section]) -> type[Section]:
    """A subclass of `kind` that is compared and hashed by identity, for the sections of `bind`.

    JAX's caches compare static fields, and the tracers in a bound section cannot be compared.
    """
    members = {"__eq__": lambda self, other: self is other, "__hash__": object.__hash__}
    namespace = members | {"__module__": __name__, "model_config": {"defer_build": True}}
    return type(kind.__name__, (kind,), namespace)
