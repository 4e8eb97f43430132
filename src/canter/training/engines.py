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
from canter.core.records import Metrics, Steps
from canter.core.seeds import SEED_RANGE, Purpose, draw_keys, episode_seed, generator
from canter.core.tensors import Tensors, from_tensors, to_tensors
from canter.core.trees import as_key, to_device
from canter.envs.compiled import CompiledEnvs
from canter.envs.host import HostEnvs
from canter.envs.opening import Envs
from canter.experience.store import Store
from canter.hindsight.endings import Endings
from canter.learners.settings import ReplayLearnerSettings
from canter.training.coach import Coach
from canter.training.interrupts import Interrupts
from canter.training.pipeline import Pipeline
from canter.training.replaying import Orders
from canter.training.settings import Settings


class Iteration(NamedTuple):
    outcomes: Outcomes
    metrics: dict[str, float]
    seconds: dict[str, float]
    """By what they were spent on."""


class Engine(abc.ABC):
    """Holds all of a run's arrays. Between iterations they are exactly a checkpoint."""

    store: Store

    def __init__(self, settings: Settings, pipeline: Pipeline, coach: Coach | None) -> None:
        self.settings = settings
        self._coach = coach
        self.pipeline = pipeline
        self.is_sound = True
        """False while the arrays are with a compiled call, and for good if they went bad."""
        self._prefix = f"{pipeline.policy.behaviour.name}."
        self._episode_seed = episode_seed(settings.seed, Purpose.EPISODES)

    def start(self) -> None:
        self.pipeline = to_device(self.pipeline)
        self.store = self._empty_store()
        if self._coach:
            self._coach.start()
        self._start_lanes()

    def restore(self, tensors: Tensors) -> str | None:
        """Continue from a `snapshot`. If episodes have to restart, say why."""
        self.pipeline = to_device(from_tensors(self.pipeline, tensors, self._prefix))
        self.store = self._empty_store().refilled(tensors, f"{self._prefix}tape.")
        if self._coach:
            self._coach.restore(_under("curriculum.", tensors))
        return self._restore_lanes(_under("lanes.", tensors))

    def snapshot(self) -> Tensors:
        tensors = to_tensors(self.pipeline, self._prefix)
        tensors |= self.store.to_tensors(f"{self._prefix}tape.")
        tensors |= to_tensors(self._coach and self._coach.snapshot(), "curriculum.")
        return tensors | to_tensors(self._lane_tensors(), "lanes.")

    def iterate(self, number: int, step: int, interrupts: Interrupts) -> Iteration:
        """Collect one rollout, starting at `step`, and learn from it."""
        if not self._coach:
            return self._iterate(number, step, None, interrupts)
        began = time.perf_counter()
        openings = self._coach.deal(number, step)
        dealing = time.perf_counter() - began
        outcomes, metrics, seconds = self._iterate(number, step, openings, interrupts)
        seconds["environment"] = seconds.get("environment", 0) + dealing
        return Iteration(outcomes, metrics | self._coach.review(outcomes), seconds)

    @property
    def _playing(self) -> np.ndarray | None:
        return self._coach.playing if self._coach else None

    @abc.abstractmethod
    def _iterate(
        self, number: int, step: int, openings: Any, interrupts: Interrupts
    ) -> Iteration: ...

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


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


_absorb, _prepare, _complete = (
    jax.jit(method, donate_argnums=(0, 1))
    for method in (Pipeline.absorb, Pipeline.prepare, Pipeline.complete)
)


class HostEngine(Engine):
    def __init__(
        self, settings: Settings, pipeline: Pipeline, envs: HostEnvs, coach: Coach | None
    ) -> None:
        super().__init__(settings, pipeline, coach)
        memory_size, restore = pipeline.policy.memory.size, settings.env.restore
        self._collector = HostCollector(
            envs, self._episode_seed, memory_size, replay_actions=restore
        )

    def _iterate(self, number: int, step: int, openings: Any, interrupts: Interrupts) -> Iteration:
        began = time.perf_counter()
        # With no random actions, a leaner program acts.
        chooser = Chooser(self.pipeline.policy, self._random_share(step) or None)
        rng = generator(self.settings.seed, Purpose.ACTING, number)
        with interrupts.allowed():
            steps = self._collector.collect(chooser, self.settings.learner.rollout, rng, openings)
            if hindsight := self.pipeline.hindsight:
                steps = Endings.annotated(steps, hindsight.goals, self._collector.envs.judge)
        collected = time.perf_counter()
        orders = self._orders(number, step, decisions=int(steps.decided.sum()))
        self.is_sound = False
        metrics = self._checked(self._learn(steps, orders), step)
        self._collector.commit()
        acting = self._collector.acting_seconds
        seconds = {
            "environment": collected - began - acting,
            "acting": acting,
            "updating": time.perf_counter() - collected,
        }
        return Iteration(Outcomes.of(steps), metrics, seconds)

    def _learn(self, steps: Steps, orders: Orders) -> Metrics:
        if not self.pipeline.hindsight:
            self.pipeline, self.store, metrics = _absorb(self.pipeline, self.store, steps, orders)
            return metrics
        # The environment's rules are Python, so they run between two compiled calls.
        pipeline, store, plan, questions, metrics = _prepare(
            self.pipeline, self.store, steps, orders
        )
        plan = plan._replace(
            verdict=self._collector.envs.judge(jax.tree.map(np.asarray, questions))
        )
        self.pipeline, self.store, more = _complete(pipeline, store, plan, orders)
        return metrics | more

    def _start_lanes(self) -> None:
        self._collector.start(self._playing)

    def _restore_lanes(self, tensors: Tensors) -> str | None:
        return self._collector.restore(tensors, self._playing)

    def _lane_tensors(self) -> Tensors:
        return self._collector.snapshot()


class CompiledEngine(Engine):
    """One call does everything, so all of its time is booked as updating."""

    _lanes: Lanes

    def __init__(
        self, settings: Settings, pipeline: Pipeline, envs: CompiledEnvs, coach: Coach | None
    ) -> None:
        super().__init__(settings, pipeline, coach)
        self._envs = envs
        self._compiled = jax.jit(self._collect_and_absorb, donate_argnums=0)
        memory_size = pipeline.policy.memory.size
        self._new_lanes = jax.jit(functools.partial(Lanes.start, envs, memory_size))
        self._seeds = ((self._episode_seed + np.arange(envs.lanes)) % SEED_RANGE).astype(np.int32)

    def _iterate(self, number: int, step: int, openings: Any, interrupts: Interrupts) -> Iteration:
        began = time.perf_counter()
        key = draw_keys(generator(self.settings.seed, Purpose.ACTING, number))
        orders = self._orders(number, step, self.settings.learner.rollout * self._envs.lanes)
        self.is_sound = False
        state = self.pipeline, self.store, self._lanes
        state, results = self._compiled(state, self._random_share(step), key, openings, orders)
        self.pipeline, self.store, self._lanes = state
        outcomes, is_open, metrics = jax.device_get(results)
        self._envs.check_stayed_open(is_open)
        metrics = self._checked(metrics, step)
        return Iteration(outcomes, metrics, {"updating": time.perf_counter() - began})

    def _collect_and_absorb(
        self, state: Any, random_share: Any, key: Any, openings: Any, orders: Orders
    ) -> Any:
        pipeline, store, lanes = state
        chooser = Chooser(pipeline.policy, random_share)
        lanes, steps = lanes.collect(
            self._envs, chooser, self.settings.learner.rollout, as_key(key), openings
        )
        pipeline, store, metrics = pipeline.absorb(store, steps, orders, self._envs.judge)
        is_open = self._envs.open_branches(steps.before.mask).all(0)
        return (pipeline, store, lanes), (Outcomes.of(steps), is_open, metrics)

    def _start_lanes(self) -> None:
        self._lanes = self._new_lanes(self._seeds, self._playing)

    def _restore_lanes(self, tensors: Tensors) -> str | None:
        self._start_lanes()
        try:
            self._lanes = jax.device_put(from_tensors(self._lanes, tensors))
        except ValueError:
            return "the environment's state has changed its form"
        return None

    def _lane_tensors(self) -> Tensors:
        return to_tensors(self._lanes)


def engine_for(settings: Settings, pipeline: Pipeline, envs: Envs, coach: Coach | None) -> Engine:
    if isinstance(envs, CompiledEnvs):
        return CompiledEngine(settings, pipeline, envs, coach)
    return HostEngine(settings, pipeline, envs, coach)
