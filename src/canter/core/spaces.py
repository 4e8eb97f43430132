"""Observation and action spaces as plain data, so that an agent file needs no Gymnasium.

The field names of `Leaf`, `Nest` and `Space` are keys in the JSON of agent files and checkpoints,
so they must not change.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import numpy as np

from canter.core import images

if TYPE_CHECKING:
    import jax

Array = TypeVar("Array", np.ndarray, "jax.Array")
"""For a function that works alike on NumPy's arrays and on JAX's."""
SpaceValue: TypeAlias = Any
"""An observation, action or mask in an environment's own form, whose type the space decides.

It is a number, an array, or nested dicts and tuples of those.
"""
Key = str | int
Bounds = tuple[int | float, ...]
Offsets = dict[str, tuple[float, ...]]
"""By leaf name: what is subtracted from each element of an observation before it is stored."""

MAX_VALUES = 2**24
FINITE_LIMIT = 1e15
"""A larger magnitude counts as infinite, because a sum of its squares would overflow float32."""
_LEAF_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefdg"}


@dataclass(frozen=True)
class Leaf:
    """One array of a space.

    Gymnasium's Discrete, MultiDiscrete and MultiBinary are all `discrete`: whole numbers between
    inclusive bounds. A bound holds one value for the whole array, or one for each element.
    """

    kind: Literal["box", "discrete"]
    shape: tuple[int, ...]
    dtype: str
    low: Bounds
    high: Bounds
    ragged: bool = False
    """Whether the leaf is a Gymnasium `Sequence` of vectors, stored as a fixed number of rows.

    Each real row ends with an added 1, and rows of zeros pad the rest.
    """
    offset: tuple[float, ...] = ()
    """Subtracted from the environment's values before they are stored: one per element, or none."""
    full_shape: tuple[int, ...] = ()
    """The shape in which the environment gives an image that is shrunk to `shape`, or else none."""
    shrinking: int = 1
    """The factor by which that image's height and width are shrunk."""
    words: tuple[str, ...] = ()
    """The vocabulary, if the environment gives text. It is stored as `words.numbered` says."""
    levels: tuple[tuple[float, ...], ...] = ()
    """For each element of a discrete action, the numbers that its choices stand for, or none."""

    def __post_init__(self) -> None:
        if self.dtype not in _LEAF_DTYPES:
            raise ValueError(f"{self.dtype!r} is not a numeric type")
        if min(self.shape, default=0) < 0:
            raise ValueError(f"{self.shape} is not a shape")
        if self.ragged and len(self.shape) != 2:
            raise ValueError(f"{self.shape} is not a shape of rows")
        if self.words and (self.kind != "discrete" or len(self.shape) != 1):
            raise ValueError("words are stored as one row of discrete values")
        if self.levels and (self.kind != "discrete" or self.choices != (*map(len, self.levels),)):
            raise ValueError("levels need a discrete leaf, and a number for each of its choices")
        if not {len(self.low), len(self.high)} <= {1, self.size}:
            raise ValueError(f"the bounds do not fit shape {self.shape}")
        if self.offset and (len(self.offset) != self.size or self.ragged or not self.is_real):
            raise ValueError(f"an offset needs a Box of real numbers, and {self.size} values here")
        if self.full_shape and self.shape != _shrunk_shape(self.full_shape, self.shrinking):
            raise ValueError(f"{self.full_shape} does not shrink to {self.shape}")
        if self.kind == "discrete" and not all(abs(x) < 2**31 for x in self.low + self.high):
            raise ValueError("discrete values must fit in 32 bits")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high`, each as `float64[size]` and with the offset subtracted."""
        low, high = (np.array(x, np.float64) - (self.offset or 0) for x in (self.low, self.high))
        return np.broadcast_to(low, self.size), np.broadcast_to(high, self.size)

    def without_offset(self, values: np.ndarray) -> np.ndarray:
        """Subtract the offset from an environment's `values[..., *shape]`, giving stored values."""
        return values - self._shaped_offset if self.offset else values

    @property
    def given_shape(self) -> tuple[int, ...]:
        """The shape of the environment's values."""
        return self.full_shape or self.shape

    @cached_property
    def unshrunk(self) -> "Leaf":
        """The leaf as the environment declares it, which every step's images are checked by."""
        return replace(self, shape=self.given_shape, full_shape=(), shrinking=1)

    def shrunk(self, values: Array) -> Array:
        """Convert `stored_dtype[..., *given_shape]` to `[..., *shape]`."""
        if not self.full_shape:
            return values
        return images.shrunk(values, images.guessed_side_axes(self.full_shape), self.shrinking)

    def as_given(self, stored: np.ndarray) -> np.ndarray:
        """Values that the environment could have given, which would be stored as `stored`."""
        if self.full_shape:
            axes = images.guessed_side_axes(self.full_shape)
            return images.enlarged(stored, axes, self.shrinking, self.full_shape)
        return stored + self._shaped_offset if self.offset else stored

    def fitted_to(self, side: int | None) -> "Leaf":
        """The leaf, shrunk if it is an image whose height and width are at least twice `side`."""
        if not (side and self._can_shrink):
            return self.unshrunk
        shape = self.given_shape
        factor = min(shape[axis] for axis in images.guessed_side_axes(shape)) // side
        if factor < 2:
            return self.unshrunk
        return replace(self, shape=_shrunk_shape(shape, factor), full_shape=shape, shrinking=factor)

    @property
    def _can_shrink(self) -> bool:
        """Whether this is an image of intensities. Means would spoil a mask or a map of tiles."""
        if self.kind != "box" or self.offset or not images.is_picture(self.given_shape):
            return False
        return self.low == (0,) and (self.high == (255,) or (self.high == (1,) and self.is_real))

    @cached_property
    def _shaped_offset(self) -> np.ndarray:
        return np.reshape(self.offset, self.shape)

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each element of a discrete leaf can take."""
        low, high = self.bounds
        return tuple((high - low + 1).astype(int).tolist())

    def level_numbers(self, values: np.ndarray) -> np.ndarray:
        """The choices that stand for `values[batch, size]`, with -1 for a value that is none."""
        numbers = np.full(values.shape, -1)
        for element, levels in enumerate(self.levels):
            for number, level in enumerate(levels):
                # A fraction may have been rounded to float32.
                is_level = np.isclose(values[:, element], level, 1e-6 * bool(level % 1), 0)
                numbers[is_level, element] = number
        return numbers

    @cached_property
    def stored_dtype(self) -> np.dtype:
        """The type in which observations of this leaf are kept."""
        if self.kind == "box":
            return np.dtype(np.uint8 if self.dtype in ("uint8", "bool") else np.float32)
        fits_a_byte = min(self.low, default=0) >= 0 and max(self.high, default=0) < 256
        return np.dtype(np.uint8 if fits_a_byte else np.int32)

    @cached_property
    def is_real(self) -> bool:
        """Whether values are stored as float32, unlike bytes and discrete values."""
        return self.stored_dtype == np.float32

    def __str__(self) -> str:
        if self.ragged:
            return f"up to {self.shape[0]} entities of {self.shape[1] - 1} values"
        if self.words:
            numbers = ", ".join(f"{n} {word}" for n, word in enumerate(self.words, 1))
            return f"{self.size} words, as numbers: 0 after the last word, {numbers}"
        if self.levels:
            each = "; ".join(", ".join(f"{x:.10g}" for x in levels) for levels in self.levels)
            return f"discrete {self.dtype}{list(self.shape)} among {each}"
        low, high = min(self.low, default=0), max(self.high, default=0)
        return f"{self.kind} {self.dtype}{list(self.given_shape)} from {low:g} to {high:g}"


@dataclass(frozen=True)
class Nest:
    """A Dict or Tuple space. A tuple's keys are positions, with gaps where a child was dropped."""

    kind: Literal["dict", "tuple"]
    children: "tuple[tuple[Key, Leaf | Nest], ...]"


@dataclass(frozen=True)
class Space:
    """An observation or action space: a tree of leaves.

    Each leaf is named by its dotted path, such as `observation.arm.angle`.
    """

    name: str
    root: Leaf | Nest

    def __post_init__(self) -> None:
        if len(self.leaves) != len(list(_walk(self.root, ()))):
            raise ValueError("two of its entries share a dotted path; rename one")
        if not 0 < sum(leaf.size for leaf in self.leaves.values()) <= MAX_VALUES:
            raise ValueError(f"it should hold from 1 to {MAX_VALUES:,} values")

    @cached_property
    def leaves(self) -> dict[str, Leaf]:
        return {self._name_of(path): leaf for path, leaf in _walk(self.root, ())}

    @cached_property
    def paths(self) -> dict[str, tuple[Key, ...]]:
        """For each leaf's name, the keys that lead to the leaf in a nested value."""
        return {self._name_of(path): path for path, _ in _walk(self.root, ())}

    def split(self, value: SpaceValue, ignoring: Container[str] = ()) -> dict[str, SpaceValue]:
        """Split a nested value, or a nested batch of values, into a flat dict by leaf name.

        Leaves named in `ignoring` are skipped. Raises a `ValueError` if any other leaf is missing.
        """
        parts = {}
        for name, path in self.paths.items():
            if name in ignoring:
                continue
            part = value
            try:
                for key in path:
                    part = part[key]
            except (LookupError, TypeError):
                raise ValueError(f"{name} is missing") from None
            parts[name] = part
        return parts

    def join(self, parts: Mapping[str, object], gap: object = None) -> SpaceValue:
        """Build a nested value from `parts`, which are by leaf name: the inverse of `split`.

        `gap` fills the position of a child that was dropped from a tuple. If `gap` is None, the
        later children move up instead.
        """
        ordered = (parts[name] for name in self.paths)
        return _build(self.root, ordered, gap)

    def without(self, paths: Container[str]) -> "Space":
        """A copy without the subspaces at `paths`, which are dotted and omit the space's name."""
        return self._rebuilt(lambda path, node: None if path in paths else node)

    def with_ragged(self, names: Container[str]) -> "Space":
        """A copy in which the leaves in `names` are marked as the padded rows of a `Sequence`."""

        def marked(path: str, node: Leaf | Nest) -> Leaf | Nest:
            is_named = self._name_at(path) in names
            return replace(node, ragged=True) if is_named and isinstance(node, Leaf) else node

        return self._rebuilt(marked)

    def with_leaves(self, leaves: Mapping[str, Leaf]) -> "Space":
        """A copy in which `leaves` take the place of those with the same names."""
        return self._rebuilt(lambda path, node: leaves.get(self._name_at(path), node))

    def with_offsets(self, offsets: Offsets) -> "Space":
        """A copy whose leaves have `offsets`. Raises a `ValueError` for a wrong name or size."""
        if unknown := offsets.keys() - self.leaves.keys():
            raise ValueError(f"there is no entry {min(unknown)}, only {', '.join(self.leaves)}")

        def shifted(path: str, node: Leaf | Nest) -> Leaf | Nest:
            offset = offsets.get(self._name_at(path))
            return (
                replace(node, offset=tuple(offset)) if offset and isinstance(node, Leaf) else node
            )

        return self._rebuilt(shifted)

    def with_image_size(self, side: int | None) -> "Space":
        """A copy whose large images are shrunk as `env.image_size` says. None undoes that."""

        def fitted(path: str, node: Leaf | Nest) -> Leaf | Nest:
            # Hindsight gives stored goals back to the environment's `compute_reward`.
            is_goal = path.startswith(("achieved_goal", "desired_goal"))
            return node.fitted_to(side) if isinstance(node, Leaf) and not is_goal else node

        return self._rebuilt(fitted)

    @property
    def offsets(self) -> Offsets:
        return {name: leaf.offset for name, leaf in self.leaves.items() if leaf.offset}

    def _rebuilt(self, change: Callable[[str, Leaf | Nest], Leaf | Nest | None]) -> "Space":
        def rebuilt(node: Any, path: tuple[Key, ...]) -> Any:
            node = change(".".join(map(str, path)), node)
            if not isinstance(node, Nest):
                return node
            children = ((key, rebuilt(child, (*path, key))) for key, child in node.children)
            return Nest(node.kind, tuple(pair for pair in children if pair[1] is not None))

        return Space(self.name, rebuilt(self.root, ()))

    def _name_at(self, path: str) -> str:
        return f"{self.name}.{path}" if path else self.name

    def _name_of(self, path: tuple[Key, ...]) -> str:
        return ".".join(map(str, (self.name, *path)))

    def __str__(self) -> str:
        return "; ".join(f"{name}: {leaf}" for name, leaf in self.leaves.items())


def _shrunk_shape(shape: tuple[int, ...], factor: int) -> tuple[int, ...]:
    if factor < 2 or not images.is_picture(shape):
        raise ValueError(f"{shape} cannot be shrunk by {factor}")
    axes = images.guessed_side_axes(shape)
    return tuple(n // factor if axis in axes else n for axis, n in enumerate(shape, -len(shape)))


def _walk(node: Leaf | Nest, path: tuple[Key, ...]) -> Iterator[tuple[tuple[Key, ...], Leaf]]:
    if isinstance(node, Leaf):
        yield path, node
    else:
        for key, child in node.children:
            yield from _walk(child, (*path, key))


def _build(node: Leaf | Nest, parts: Iterator[object], gap: object) -> object:
    if isinstance(node, Leaf):
        return next(parts)
    children: dict[Any, Any] = {key: _build(child, parts, gap) for key, child in node.children}
    if node.kind == "dict":
        return children
    places = children if gap is None else range(max(children, default=-1) + 1)
    return tuple(children.get(place, gap) for place in places)
