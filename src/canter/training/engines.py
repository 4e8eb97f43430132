"""The two ways to run an iteration: beside host environments, or with JAX ones in one call."""

import abc
import functools
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from canter.collect.chooser import Chooser
from canter.collect.compiled import Lanes
from canter.collect.episodes import Outcomes
from canter.collect.host import HostCollector
from canter.core.errors import RunError
from canter.core.seeds import SEED_RANGE, Purpose, draw_keys, episode_seed, generator
from canter.core.tensors import Tensors, from_tensors, to_tensors
from canter.core.trees import as_key, to_device
from canter.envs.compiled import CompiledEnvs
from canter.envs.host import HostEnvs
from canter.envs.opening import Envs
from canter.experience.store import Store
from canter.learners.settings import ReplayLearnerSettings
from canter.training.interrupts import Interrupts
from canter.training.pipeline import Orders, Pipeline
from canter.training.settings import Settings


class Iteration(NamedTuple):
    outcomes: Outcomes
    metrics: dict[str, float]
    seconds: dict[str, float]
    """By what they were spent on."""


class Engine(abc.ABC):
    """Holds all of a run's arrays. Between iterations they are exactly a checkpoint."""

    store: Store

    def __init__(self, settings: Settings, pipeline: Pipeline) -> None:
        self.settings = settings
        self.pipeline = pipeline
        self.is_sound = True
        """False while the arrays are with a compiled call, and for good if they went bad."""
        self._prefix = f"{pipeline.policy.behaviour.name}."
        self._episode_seed = episode_seed(settings.seed, Purpose.EPISODES)

    def start(self) -> None:
        self.pipeline = to_device(self.pipeline)
        self.store = self._empty_store()
        self._start_lanes()

    def restore(self, tensors: Tensors) -> str | None:
        """Continue from a `snapshot`. If episodes have to restart, say why."""
        self.pipeline = to_device(from_tensors(self.pipeline, tensors, self._prefix))
        self.store = self._empty_store().refilled(tensors, f"{self._prefix}tape.")
        lanes = {k.removeprefix("lanes."): v for k, v in tensors.items() if k.startswith("lanes.")}
        return self._restore_lanes(lanes)

    def snapshot(self) -> Tensors:
        tensors = to_tensors(self.pipeline, self._prefix)
        tensors |= self.store.to_tensors(f"{self._prefix}tape.")
        return tensors | {f"lanes.{name}": tensor for name, tensor in self._lane_tensors().items()}

    @abc.abstractmethod
    def iterate(self, number: int, step: int, interrupts: Interrupts) -> Iteration:
        """Collect one rollout, starting at `step`, and learn from it."""

    @abc.abstractmethod
    def _start_lanes(self) -> None: ...

    @abc.abstractmethod
    def _restore_lanes(self, tensors: Tensors) -> str | None: ...

    @abc.abstractmethod
    def _lane_tensors(self) -> Tensors: ...

    def _empty_store(self) -> Store:
        return jax.jit(lambda: self.pipeline.empty_store(self.settings.env.count))()

    def _random_share(self, step: int) -> Any:
        learner = self.settings.learner
        if not isinstance(learner, ReplayLearnerSettings):
            return None
        # A warm start fills the replay with its own policy, which is better than chance.
        is_warming_up = step < learner.warmup and self.settings.warm_start is None
        return np.float32(1 if is_warming_up else learner.random_share)

    def _orders(self, number: int, step: int, decisions: int) -> Orders:
        learner, updates = self.settings.learner, 0
        if isinstance(learner, ReplayLearnerSettings):
            before, after = (
                math.floor(max(steps - learner.warmup, 0) * learner.updates_per_step)
                for steps in (step, step + decisions)
            )
            updates = after - before
        key = draw_keys(generator(self.settings.seed, Purpose.LEARNING, number))
        fields: Any = np.float32(step / self.settings.total_steps), np.int32(updates), key
        return Orders(*fields)

    def _checked(self, metrics: dict[str, Any], step: int) -> dict[str, float]:
        values = {name: float(value) for name, value in metrics.items()}
        if not values.pop("finite"):
            raise RunError(
                f"training diverged after step {step:,}: the weights hold NaN or infinity, and "
                "were not saved. Lower learner.learning_rate, or check the scale of the rewards "
                "and observations."
            )
        self.is_sound = True
        return values


_absorb = jax.jit(Pipeline.absorb, donate_argnums=(0, 1))


class HostEngine(Engine):
    def __init__(self, settings: Settings, pipeline: Pipeline, envs: HostEnvs) -> None:
        super().__init__(settings, pipeline)
        memory_size, restore = pipeline.policy.memory.size, settings.env.restore
        self._collector = HostCollector(
            envs, self._episode_seed, memory_size, replay_actions=restore
        )

    def iterate(self, number: int, step: int, interrupts: Interrupts) -> Iteration:
        began = time.perf_counter()
        # With no random actions, a leaner program acts.
        chooser = Chooser(self.pipeline.policy, self._random_share(step) or None)
        rng = generator(self.settings.seed, Purpose.ACTING, number)
        with interrupts.allowed():
            steps = self._collector.collect(chooser, self.settings.learner.rollout, rng)
        collected = time.perf_counter()
        orders = self._orders(number, step, decisions=int(steps.decided.sum()))
        self.is_sound = False
        self.pipeline, self.store, metrics = _absorb(self.pipeline, self.store, steps, orders)
        metrics = self._checked(metrics, step)
        self._collector.commit()
        acting = self._collector.acting_seconds
        seconds = {
            "environment": collected - began - acting,
            "acting": acting,
            "updating": time.perf_counter() - collected,
        }
        return Iteration(Outcomes.of(steps), metrics, seconds)

    def _start_lanes(self) -> None:
        self._collector.start()

    def _restore_lanes(self, tensors: Tensors) -> str | None:
        return self._collector.restore(tensors)

    def _lane_tensors(self) -> Tensors:
        return self._collector.snapshot()


class CompiledEngine(Engine):
    """One call does everything, so all of its time is booked as updating."""

    _lanes: Lanes

    def __init__(self, settings: Settings, pipeline: Pipeline, envs: CompiledEnvs) -> None:
        super().__init__(settings, pipeline)
        self._envs = envs
        self._iterate = jax.jit(self._collect_and_absorb, donate_argnums=0)
        memory_size = pipeline.policy.memory.size
        self._new_lanes = jax.jit(functools.partial(Lanes.start, envs, memory_size=memory_size))
        self._seeds = ((self._episode_seed + np.arange(envs.lanes)) % SEED_RANGE).astype(np.int32)

    def iterate(self, number: int, step: int, interrupts: Interrupts) -> Iteration:
        began = time.perf_counter()
        key = draw_keys(generator(self.settings.seed, Purpose.ACTING, number))
        orders = self._orders(number, step, self.settings.learner.rollout * self._envs.lanes)
        self.is_sound = False
        state = self.pipeline, self.store, self._lanes
        state, results = self._iterate(state, self._random_share(step), key, orders)
        self.pipeline, self.store, self._lanes = state
        outcomes, is_open, metrics = jax.device_get(results)
        self._envs.check_stayed_open(is_open)
        metrics = self._checked(metrics, step)
        return Iteration(outcomes, metrics, {"updating": time.perf_counter() - began})

    def _collect_and_absorb(self, state: Any, random_share: Any, key: Any, orders: Orders) -> Any:
        pipeline, store, lanes = state
        chooser = Chooser(pipeline.policy, random_share)
        lanes, steps = lanes.collect(
            self._envs, chooser, self.settings.learner.rollout, as_key(key)
        )
        pipeline, store, metrics = pipeline.absorb(store, steps, orders)
        is_open = self._envs.open_branches(steps.before.mask).all(0)
        return (pipeline, store, lanes), (Outcomes.of(steps), is_open, metrics)

    def _start_lanes(self) -> None:
        self._lanes = self._new_lanes(self._seeds)

    def _restore_lanes(self, tensors: Tensors) -> str | None:
        self._start_lanes()
        try:
            self._lanes = jax.device_put(from_tensors(self._lanes, tensors))
        except ValueError:
            return "the environment's state has changed its form"
        return None

    def _lane_tensors(self) -> Tensors:
        return to_tensors(self._lanes)


def engine_for(settings: Settings, pipeline: Pipeline, envs: Envs) -> Engine:
    if isinstance(envs, CompiledEnvs):
        return CompiledEngine(settings, pipeline, envs)
    return HostEngine(settings, pipeline, envs)
