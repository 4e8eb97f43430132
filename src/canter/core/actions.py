"""Converts between a policy's actions and an environment's.

Inside Canter every action is a pair: a continuous vector on which [-1, 1] spans each dimension's
range, and one zero-based choice for each discrete branch. Either of the two may be empty.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from canter.core.spaces import FINITE_LIMIT, Array, Leaf, Space


@dataclass(frozen=True)
class ActionPart:
    """Where one leaf of an action space lies in a policy's action, and how it is scaled.

    `columns` indexes the continuous vector for a Box leaf, and the discrete choices otherwise. The
    environment's value is `offset + scale * column`, rounded to a whole number if `rounded`.
    For a leaf with levels, that is the value's index in `levels`.
    """

    leaf: Leaf
    columns: slice
    offset: np.ndarray
    scale: np.ndarray
    rounded: bool

    @cached_property
    def levels(self) -> np.ndarray:
        """The levels of all the leaf's elements, end to end."""
        return np.concatenate(self.leaf.levels)

    def chosen(self, choices: Array, xp: ModuleType = np) -> Array:
        """The environment's values for a discrete leaf's `choices[batch, size]`."""
        if self.leaf.levels:
            return xp.asarray(self.levels)[(choices + self.offset).astype(np.int32)]
        return choices if self.leaf.low == (0,) else choices + self.offset  # Skip adding zero.


class ActionCodec:
    """Converts batches of actions between a policy's form and one environment's action space."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.continuous = 0
        """The number of continuous dimensions."""
        self.branches: tuple[int, ...] = ()
        """The number of choices in each discrete branch."""
        self.unbounded: list[str] = []
        """The continuous dimensions that lack a bound, such as `action[2]`."""
        self.parts = {name: self._place(name, leaf) for name, leaf in space.leaves.items()}

    @property
    def width(self) -> int:
        """The length of one flat action: continuous dimensions plus discrete branches."""
        return self.continuous + len(self.branches)

    @property
    def log_scale(self) -> float:
        """The term to subtract from a policy's log-density to state it in environment units."""
        scales = (part.scale[part.scale > 0] for part in self.parts.values())
        return float(sum(np.log(scale).sum() for scale in scales))

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limits of a policy's continuous actions, as `float32[continuous]`.

        They are -1 and 1, or infinite on a side where the space has no bound.
        """
        boxes = [part.leaf.bounds for part in self.parts.values() if part.leaf.kind == "box"]
        bounds = np.concatenate([np.zeros((2, 0)), *map(np.array, boxes)], axis=1)
        low, high = np.where(np.abs(bounds) < FINITE_LIMIT, 1, np.inf).astype(np.float32)
        return -low, high

    def decode(self, continuous: Array, discrete: Array, xp: ModuleType = np) -> dict[str, Array]:
        """Convert a policy's actions to the environment's, as `[batch, *shape]` by leaf name.

        The arguments are `[batch, continuous]` and `[batch, branches]`. Every result lies within
        its leaf's bounds. `xp` is `numpy` or `jax.numpy`.
        """
        values = {}
        for name, part in self.parts.items():
            leaf = part.leaf
            if leaf.kind == "discrete":
                value = part.chosen(discrete[:, part.columns], xp)
            else:
                value = continuous[:, part.columns] * part.scale + part.offset
                value = xp.round(value) if part.rounded else value
                value = xp.minimum(xp.maximum(value, leaf.bounds[0]), leaf.bounds[1])
            values[name] = value.astype(
                leaf.dtype if xp is np else _at_most_32_bits(leaf.dtype)
            ).reshape(len(value), *leaf.shape)
        return values

    def encode(self, values: Mapping[str, object], batch: int) -> tuple[np.ndarray, np.ndarray]:
        """Convert an environment's actions to a policy's: the inverse of `decode`.

        `values` holds `batch` actions, by leaf name. Returns `float32[batch, continuous]` and
        `int32[batch, branches]`. Raises a `ValueError` for a wrong size or an unknown choice.
        """
        continuous = np.zeros((batch, self.continuous), np.float32)
        discrete = np.zeros((batch, len(self.branches)), np.int32)
        for name, part in self.parts.items():
            leaf, value = part.leaf, np.asarray(values[name], np.float64)
            if value.size != batch * leaf.size:
                raise ValueError(f"{name} should hold {batch} value(s) of shape {leaf.shape}")
            value = value.reshape(batch, leaf.size)
            columns = leaf.level_numbers(value) if leaf.levels else value - part.offset
            if leaf.kind == "box":
                continuous[:, part.columns] = columns / np.where(part.scale > 0, part.scale, 1)
            elif ((columns >= 0) & (columns < leaf.choices) & (columns % 1 == 0)).all():
                discrete[:, part.columns] = columns
            else:
                raise ValueError(f"{name} holds a value outside its space, {leaf}")
        return continuous, discrete

    def _place(self, name: str, leaf: Leaf) -> ActionPart:
        low, high = leaf.bounds
        if leaf.kind == "discrete":
            columns = slice(len(self.branches), len(self.branches) + leaf.size)
            self.branches += leaf.choices
            offset = np.cumsum([0, *leaf.choices[:-1]]) if leaf.levels else low
            return ActionPart(
                leaf, columns, offset.astype(np.int32), np.ones(leaf.size), rounded=False
            )

        has_low, has_high = low > -FINITE_LIMIT, high < FINITE_LIMIT
        self.unbounded += [f"{name}[{index}]" for index in np.flatnonzero(~(has_low & has_high))]
        # For scaling only, a missing bound is put two units from the other. It clips nothing.
        low = np.where(has_low, low, np.where(has_high, high - 2, -1))
        high = np.where(has_high, high, low + 2)
        # Widen an integer Box by 0.5 on each side, so that rounding is as likely to give its
        # lowest or highest value as any other.
        rounded = np.dtype(leaf.dtype).kind != "f"
        scale = (high - low) / 2 + (0.5 if rounded else 0)
        columns = slice(self.continuous, self.continuous + leaf.size)
        self.continuous += leaf.size
        return ActionPart(leaf, columns, (low + high) / 2, scale, rounded)


def _at_most_32_bits(dtype: str) -> str:
    """The 32-bit type that JAX would use for `dtype`.

    Asking JAX for a wider type gives a warning.
    """
    return dtype.replace("64", "32")
