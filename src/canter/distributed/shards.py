"""Running one program on several devices, each with a share of the lanes."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from canter.core.devices import LANE_AXIS, in_order
from canter.core.seeds import draw_keys
from canter.core.trees import to_device, unstacked


class Shards:
    """A single device, on which all of this changes nothing. `MeshShards` has several.

    A *part* is one device's pytree, and `join` makes parts into what a compiled program takes.
    """

    count = 1
    """In the whole run."""
    own = range(1)
    """The numbers of this process's."""

    def __init__(self, device: Any) -> None:
        self.device = device
        """This process's first."""

    @staticmethod
    def on(devices: Sequence[Any]) -> "Shards":
        return MeshShards(devices) if len(devices) > 1 else Shards(devices[0])

    def compile(self, function: Callable[..., Any], donated: Sequence[int] = ()) -> Any:
        """From a function of parts, one of joined trees."""
        return jax.jit(function, donate_argnums=tuple(donated))

    def build(self, make: Callable[[int], Any]) -> Any:
        """Join `make(n)` for this process's `n`th device. Its arrays are used up."""
        return make(0)

    def split(self, tree: Any) -> list[Any]:
        """This process's parts. They are valid only until the tree is donated."""
        return [tree]

    def first(self, tree: Any) -> Any:
        """Of a tree whose parts are all alike."""
        return tree

    def copies(self, tree: Any) -> Any:
        """With the same on every device."""
        return jax.device_put(tree)

    def join(self, parts: Sequence[Any]) -> Any:
        return self.build(parts.__getitem__)

    def keys(self, rng: np.random.Generator) -> np.ndarray:
        """A raw key for each of this process's devices, and no two in the run alike."""
        return draw_keys(rng, self.count)[self.own]

    def deal(self, tree: Any, axis: int = 1) -> list[Any]:
        """This process's lanes, like cards: so more lanes leave each where it was."""
        if (hands := len(self.own)) == 1:
            return [tree]

        def hand(number: int, leaf: Any) -> Any:
            return leaf[(slice(None),) * axis + (slice(number, None, hands),)]

        return [jax.tree.map(functools.partial(hand, n), tree) for n in range(hands)]

    def collect(self, parts: Sequence[Any]) -> Any:
        """The inverse of `deal`, for `[time, lane]` leaves."""
        return jax.tree.map(lambda *x: np.stack(x, axis=2).reshape(len(x[0]), -1), *parts)


class MeshShards(Shards):
    """Every leaf of a joined tree has a leading axis, with one entry on each device."""

    def __init__(self, devices: Sequence[Any]) -> None:
        """Those of all processes, in the order of their ranks."""
        self._devices = [x for x in devices if x.process_index == jax.process_index()]
        self.device, self.count = self._devices[0], len(devices)
        self.own = range(start := devices.index(self.device), start + len(self._devices))
        self._sharding = NamedSharding(Mesh(devices, (LANE_AXIS,)), PartitionSpec(LANE_AXIS))

    def compile(self, function: Callable[..., Any], donated: Sequence[int] = ()) -> Any:
        def on_part(*arguments: Any) -> Any:
            with in_order() if self.device.platform == "cpu" else contextlib.nullcontext():
                results = function(*jax.tree.map(_only_entry, arguments))
            return jax.tree.map(lambda leaf: leaf[None], results)

        mesh, spec = self._sharding.mesh, self._sharding.spec
        # With the check, a learner would have to mark which of its values differ between devices.
        mapped = jax.shard_map(on_part, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        return jax.jit(mapped, donate_argnums=tuple(donated), out_shardings=self._sharding)

    def build(self, make: Callable[[int], Any]) -> Any:
        parts = []
        for number, device in enumerate(self._devices):
            with jax.default_device(device):
                parts.append(jax.tree.map(functools.partial(_entry, device), make(number)))
        return jax.tree.map(self._joined, *parts)

    def split(self, tree: Any) -> list[Any]:
        return [self._part(tree, number) for number in range(len(self.own))]

    def first(self, tree: Any) -> Any:
        return to_device(self._part(tree, 0))

    def copies(self, tree: Any) -> Any:
        return self.join([jax.device_get(tree)] * len(self.own))

    def _joined(self, *entries: jax.Array) -> jax.Array:
        shape = self.count, *entries[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self._sharding, list(entries))

    def _part(self, tree: Any, number: int) -> Any:
        return unstacked(jax.tree.map(lambda leaf: leaf.addressable_data(number), tree), 0)


def _only_entry(leaf: jax.Array) -> jax.Array:
    # The compiler of JAX 0.11 crashes when an empty argument is read.
    return leaf[0] if leaf.size else jnp.zeros(leaf.shape[1:], leaf.dtype)


_with_axis = jax.jit(lambda leaf: leaf[None], donate_argnums=0)


def _entry(device: Any, leaf: Any) -> jax.Array:
    if isinstance(leaf, jax.Array):
        return _with_axis(jax.device_put(leaf, device))  # In place, since it may be a replay.
    return jax.device_put(np.array(leaf)[None], device)
