"""Two ways for one compiled program to take several seeds through an iteration."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.system.machine import core_count
from canter.core.trees import to_device, unstacked
from canter.distributed.shards import Shards
from canter.training.compiled_engine import CompiledEngine
from canter.training.replay_updater import UpdateArgs

Engines = Mapping[str, CompiledEngine]
Arguments = Mapping[str, tuple[Any, UpdateArgs]]
Program = Callable[[Arguments], Mapping[str, Any]]
"""It moves these engines' states on, and gives the results that each is to `receive`."""

_ORDERS_AXES: Any = UpdateArgs(0, 0, 0, None)  # type: ignore[arg-type]
"""The demonstrations are the same for all."""


def program_for(engines: Engines) -> Program:
    """XLA spreads one program badly over a CPU's cores, and a batch of seeds outgrows its cache."""
    is_cpu = next(iter(engines.values())).shards.device.platform == "cpu"
    return Threaded(engines) if is_cpu else Vectorised(engines)


class Threaded:
    """The program of an ordinary run, called for a seed on each core."""

    def __init__(self, engines: Engines) -> None:
        self._engines, first = engines, next(iter(engines.values()))
        self._device, self._play = first.shards.device, jax.jit(first.play, donate_argnums=0)
        self._threads = 1  # Until it is compiled, which each thread would do for itself.

    def __call__(self, arguments: Arguments) -> dict[str, Any]:
        with ThreadPoolExecutor(self._threads) as pool:
            results = pool.map(self._advance, arguments, arguments.values())
        self._threads = core_count()
        return dict(zip(arguments, results, strict=True))

    def _advance(self, name: str, arguments: tuple[Any, UpdateArgs]) -> Any:
        engine = self._engines[name]
        with jax.default_device(self._device):  # Each thread has its own.
            engine.state, results = self._play(engine.state, *arguments)
        return jax.device_get(results)


class Vectorised:
    """All seeds in one call, on arrays that have a leading axis of seeds.

    One that has ended keeps its seat, and its results are ignored: a program for fewer seeds
    would round differently, and a resume would not be exact.
    """

    def __init__(self, engines: Engines) -> None:
        self._engines, first = engines, next(iter(engines.values()))
        self._play = jax.jit(jax.vmap(first.play, (0, 0, _ORDERS_AXES)), donate_argnums=0)
        self._share(jax.jit(_stacked)([engine.state for engine in engines.values()]))
        for number, engine in enumerate(engines.values()):
            engine.shards = _Seat(engine.shards.device, number)

    def __call__(self, arguments: Arguments) -> dict[str, Any]:
        stand_in = next(iter(arguments.values()))
        seated = [arguments.get(name, stand_in) for name in self._engines]
        each = [(acting, args[:3]) for acting, args in seated]
        acting, args = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        shown = stand_in[1].demonstrations
        state, results = self._play(self._state, acting, UpdateArgs(*args, shown))  # type: ignore[call-arg]
        self._share(state)
        return dict.fromkeys(arguments, jax.device_get(results))

    def _share(self, state: Any) -> None:
        self._state = state
        for engine in self._engines.values():
            engine.state = state


class _Seat(Shards):
    """One seed's view of arrays that have a leading axis of seeds."""

    def __init__(self, device: Any, number: int) -> None:
        super().__init__(device)
        self._number = number

    def split(self, tree: Any) -> list[Any]:
        return [unstacked(tree, self._number)]

    def first(self, tree: Any) -> Any:
        return to_device(unstacked(tree, self._number))


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
