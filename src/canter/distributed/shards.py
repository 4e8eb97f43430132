"""Running one program on several devices, each with a share of the lanes."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from canter.core.devices import LANE_AXIS, in_order
from canter.core.seeds import draw_keys
from canter.core.system.trace_cache import cached_jit
from canter.core.trees import PyTree, to_device, unstacked

Program = Callable[..., PyTree]


class Shards:
    """The devices that a job runs on. This base class is one device; `MeshShards` is several.

    A *part* is the pytree that one device works on. A *joined* pytree holds the parts of all
    devices, and is what a compiled program takes and returns. On one device the two are the same.
    """

    count = 1
    """The number of devices in the whole run, over all ranks."""
    own = range(1)
    """The numbers of the devices that belong to this process."""

    def __init__(self, device: jax.Device) -> None:
        self.device = device
        """This process's first device."""

    @staticmethod
    def on(devices: Sequence[jax.Device]) -> "Shards":
        return MeshShards(devices) if len(devices) > 1 else Shards(devices[0])

    def compile(self, function: Program, donated: Sequence[int] = ()) -> Program:
        """Compile a function of parts into a function of joined pytrees."""
        return jax.jit(function, donate_argnums=tuple(donated))

    def compile_update(self, function: Program, states: int) -> Program:
        """Like `compile`, for a function that `cached_jit` accepts. It explains `states`."""
        return cached_jit(function, states)

    def build(self, make: Callable[[int], PyTree]) -> PyTree:
        """Return a joined pytree whose part on this process's `n`th device is `make(n)`.

        JAX arrays that `make` returns may be donated to the result, so do not use them afterwards.
        """
        return jax.device_put(make(0), self.device)

    def split(self, tree: PyTree) -> list[PyTree]:
        """This process's parts of a joined pytree. They are valid until that pytree is donated."""
        return [tree]

    def first(self, tree: PyTree) -> PyTree:
        """One part of a joined pytree whose parts are all equal, such as the weights."""
        return tree

    def replicate(self, tree: PyTree) -> PyTree:
        """A joined pytree in which every device's part is `tree`."""
        return jax.device_put(tree)

    def join(self, parts: Sequence[PyTree]) -> PyTree:
        """A joined pytree from one part for each of this process's devices."""
        return parts[0]

    def keys(self, rng: np.random.Generator) -> np.ndarray:
        """Draw raw random keys `[device, 2]` for this process's devices. No two in a run match."""
        return draw_keys(rng, self.count)[self.own]

    def scatter_lanes(self, tree: PyTree, axis: int = 1) -> list[PyTree]:
        """Divide the lanes along `axis` among this process's devices, and return the parts.

        Lane `n` goes to device `n % devices`, so adding lanes leaves each one where it was.
        """
        if (count := len(self.own)) == 1:
            return [tree]

        def share(number: int, leaf: PyTree) -> PyTree:
            return leaf[(slice(None),) * axis + (slice(number, None, count),)]

        return [jax.tree.map(functools.partial(share, n), tree) for n in range(count)]

    def gather_lanes(self, parts: Sequence[PyTree]) -> PyTree:
        """Merge parts whose arrays are `[time, lane]` into one pytree. Undoes `scatter_lanes`."""
        return jax.tree.map(lambda *x: np.stack(x, axis=2).reshape(len(x[0]), -1), *parts)


class MeshShards(Shards):
    """Several devices. Each array of a joined pytree has a leading axis of devices."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        """`devices` are those of all processes, in the order of their ranks."""
        self._devices = [x for x in devices if x.process_index == jax.process_index()]
        self.device, self.count = self._devices[0], len(devices)
        self.own = range(start := devices.index(self.device), start + len(self._devices))
        self._sharding = NamedSharding(Mesh(devices, (LANE_AXIS,)), PartitionSpec(LANE_AXIS))

    def compile(self, function: Program, donated: Sequence[int] = ()) -> Program:
        def on_part(*arguments: PyTree) -> PyTree:
            with in_order() if self.device.platform == "cpu" else contextlib.nullcontext():
                results = function(*jax.tree.map(_only_entry, arguments))
            return jax.tree.map(lambda leaf: leaf[None], results)

        mesh, spec = self._sharding.mesh, self._sharding.spec
        # With the check, a learner would have to mark which of its values differ between devices.
        mapped = jax.shard_map(on_part, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
        return jax.jit(mapped, donate_argnums=tuple(donated), out_shardings=self._sharding)

    def compile_update(self, function: Program, states: int) -> Program:
        return self.compile(function, range(states))

    def build(self, make: Callable[[int], PyTree]) -> PyTree:
        parts = []
        for number, device in enumerate(self._devices):
            with jax.default_device(device):
                parts.append(jax.tree.map(functools.partial(_entry, device), make(number)))
        return jax.tree.map(self._joined, *parts)

    def split(self, tree: PyTree) -> list[PyTree]:
        return [self._part(tree, number) for number in range(len(self.own))]

    def first(self, tree: PyTree) -> PyTree:
        return to_device(self._part(tree, 0))

    def replicate(self, tree: PyTree) -> PyTree:
        return self.join([jax.device_get(tree)] * len(self.own))

    def join(self, parts: Sequence[PyTree]) -> PyTree:
        return self.build(parts.__getitem__)

    def _joined(self, *entries: jax.Array) -> jax.Array:
        shape = self.count, *entries[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, self._sharding, list(entries))

    def _part(self, tree: PyTree, number: int) -> PyTree:
        return unstacked(jax.tree.map(lambda leaf: leaf.addressable_data(number), tree), 0)


def _only_entry(leaf: jax.Array) -> jax.Array:
    # The compiler of JAX 0.11 crashes when an empty argument is read.
    return leaf[0] if leaf.size else jnp.zeros(leaf.shape[1:], leaf.dtype)


_with_axis = jax.jit(lambda leaf: leaf[None], donate_argnums=0)


def _entry(device: jax.Device, leaf: PyTree) -> jax.Array:
    if isinstance(leaf, jax.Array):
        return _with_axis(jax.device_put(leaf, device))  # In place, since it may be a replay.
    return jax.device_put(np.array(leaf)[None], device)
