"""What every way of running an iteration shares: the run's arrays, on its devices."""

import abc
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from canter.collect.episodes import StepOutcomes
from canter.core.errors import RunError
from canter.core.ranks import own_lanes
from canter.core.records import Metrics, Steps
from canter.core.seeds import Purpose, generator
from canter.core.tensors import Tensors, to_tensors, under
from canter.core.trees import to_device
from canter.distributed.layouts import DeviceLayout, merged, separated
from canter.experience.demonstrations import Demonstrations
from canter.hindsight.endings import Endings
from canter.learners.settings import ReplayLearnerSettings
from canter.networks.policy import Policy
from canter.training.build.parts import JobParts
from canter.training.interrupts import Interrupts
from canter.training.pipeline import Pipeline, stored_lanes
from canter.training.replay_updater import UpdateArgs

_SEEDING_TICKS = 256
_REFILLED = "replay_refilled_from"


class Iteration(NamedTuple):
    outcomes: StepOutcomes | int
    """Of all ranks. With no environment, just the number of steps."""
    metrics: dict[str, float]
    seconds: dict[str, float]
    """By what they were spent on."""


class Engine(abc.ABC):
    """Holds all of a run's arrays. Between iterations they are exactly a checkpoint.

    `pipeline` and `store` are joined, as `Shards` has it.
    """

    pipeline: Any
    store: Any
    updates = 0
    """The learner's, after the latest iteration."""

    def __init__(self, parts: JobParts) -> None:
        self.settings, self.shards, self._coach = parts.settings, parts.shards, parts.coach
        self._envs: Any = parts.envs
        self._widen(parts.envs.lanes if parts.envs else parts.settings.env.count)
        self._fresh, self._actor = parts.pipeline.with_lanes(self._width), parts.actor
        shown = dict(parts.shown.tapes)
        self._seeds_of_replay = shown.pop("replay", None)
        self._demonstrations = self.shards.copies(shown)
        self._absorbing = self.shards.compile(Pipeline.learn, (0, 1))
        self.is_sound = True
        """False while the arrays are with a compiled call, and for good if they went bad."""
        self._prefix = f"{self._fresh.policy.behaviour.name}."
        self._refilled_from = 0

    @property
    def policy(self) -> Policy:
        """On the device that acts."""
        policy = self.shards.first(self.pipeline.policy)
        return jax.device_put(policy, self._actor) if self._actor else policy

    def start(self) -> None:
        self.pipeline = self.shards.build(lambda _: to_device(self._fresh))
        self._start_store()
        if self._coach:
            self._coach.start()
        self._start_lanes()

    def restore(self, tensors: Tensors, layout: DeviceLayout, step: int) -> str | None:
        """Continue from a `snapshot`. If anything has to restart, say what and why."""
        if self._coach:
            self._coach.restore(under("curriculum.", tensors))
        if layout == (now := DeviceLayout.of(self.shards)):
            self._restore_shards(separated(tensors, len(self.shards.own)))
            self._refilled_from = int(tensors.get(_REFILLED, 0))
            reason = self._restore_lanes(tensors)
            return reason and f"episodes restart: {reason}"
        stored = self._fresh.with_lanes(stored_lanes(tensors, self._fresh.policy.behaviour))
        pipeline = stored.restored(tensors, self._prefix).with_lanes(self._width)
        self.pipeline = self.shards.build(lambda _: to_device(pipeline))
        self._start_store()
        self._refilled_from = step
        self._regroup_lanes(tensors)
        lost = "episodes and the replay" if self.settings.replay else "episodes"
        return f"{lost} restart: it ran on {layout}, and now has {now}"

    def snapshot(self) -> Tensors:
        """This rank's."""
        pipelines = [to_tensors(x, self._prefix) for x in self.shards.split(self.pipeline)]
        tapes = [x.to_tensors(f"{self._prefix}tape.") for x in self.shards.split(self.store)]
        tensors = merged(pipelines, mostly_alike=True) | merged(tapes) | self._lane_tensors()
        if self._refilled_from:
            tensors[_REFILLED] = np.array(self._refilled_from)
        return tensors | to_tensors(self._coach and self._coach.snapshot(), "curriculum.")

    def iterate(self, number: int, step: int, interrupts: Interrupts) -> Iteration:
        """Collect one rollout, starting at `step`, and learn from it."""
        return self.reviewed(self._iterate(number, step, self.deal(number, step), interrupts))

    def deal(self, number: int, step: int) -> np.ndarray | None:
        """A curriculum's openings for this rank's lanes."""
        began = time.perf_counter()
        episode_starts = own_lanes(self._coach.deal(number, step)) if self._coach else None
        self._dealing_seconds = time.perf_counter() - began
        return episode_starts

    def reviewed(self, iteration: Iteration) -> Iteration:
        if not self._coach:
            return iteration
        outcomes, metrics, seconds = iteration
        seconds["environment"] = seconds.get("environment", 0) + self._dealing_seconds
        assert isinstance(outcomes, StepOutcomes)
        return Iteration(outcomes, metrics | self._coach.review(outcomes), seconds)

    @property
    def _playing(self) -> np.ndarray | None:
        return own_lanes(self._coach.playing, 0) if self._coach else None

    @abc.abstractmethod
    def _iterate(
        self, number: int, step: int, episode_starts: Any, interrupts: Interrupts
    ) -> Iteration: ...

    @abc.abstractmethod
    def _start_lanes(self) -> None: ...

    @abc.abstractmethod
    def _restore_lanes(self, tensors: Tensors) -> str | None:
        """From those that are named `lanes.`. If episodes have to restart, say why."""

    @abc.abstractmethod
    def _lane_tensors(self) -> Tensors: ...

    def _regroup_lanes(self, tensors: Tensors) -> None:
        """In place of `_restore_lanes`, on other devices than the snapshot's."""
        self._start_lanes()

    def _widen(self, lanes: int) -> None:
        """Share this process's lanes out, so that each device has `_width`."""
        self._lane_count, self._width = lanes, -(-lanes // len(self.shards.own))

    def _empty_store(self) -> Any:
        """One part."""
        return jax.jit(lambda: self._fresh.empty_store(self._width, self.shards.count))()

    def _start_store(self) -> None:
        self.store = self.shards.build(lambda _: self._empty_store())
        if self._seeds_of_replay:
            self._seed_replay(self._seeds_of_replay)

    def _restore_shards(self, parts: list[Tensors]) -> None:
        fresh, prefix, build = self._fresh.with_lanes(self._width), self._prefix, self.shards.build
        self.pipeline = build(lambda n: to_device(fresh.restored(parts[n], prefix)))
        self.store = build(lambda n: self._empty_store().refilled(parts[n], f"{prefix}tape."))

    def _seed_replay(self, shown: Demonstrations) -> None:
        lanes = self._width * self.shards.count
        seeded = self.shards.compile(Pipeline.seeded, (0, 1))
        ticks = min(shown.stretch(lanes), _SEEDING_TICKS)
        for start in range(0, shown.stretch(lanes), ticks):
            steps = jax.tree.map(own_lanes, jax.device_get(_as_steps(shown, start, ticks, lanes)))
            self.pipeline, self.store = seeded(self.pipeline, self.store, self._prepared(steps))

    def _prepared(self, steps: Steps) -> Any:
        """This rank's steps, joined."""
        if hindsight := self._fresh.hindsight:
            steps = Endings.annotated(steps, hindsight.goals, self._envs.goal_reward_fn)
        return self.shards.join(self.shards.deal(steps))

    def _random_share(self, step: int) -> Any:
        learner = self.settings.learner
        if not isinstance(learner, ReplayLearnerSettings):
            return None
        # A warm start fills the replay with its own policy, which is better than chance.
        is_warming_up = step < learner.warmup and self.settings.warm_start is None
        return np.float32(1 if is_warming_up else learner.random_share)

    def _update_args(self, number: int, step: int, decisions: int) -> UpdateArgs:
        """Joined. The `decisions` are those of all ranks."""
        learner, updates = self.settings.learner, 0
        if isinstance(learner, ReplayLearnerSettings):
            start = self._refilled_from + learner.warmup
            before, after = (
                math.floor(max(steps - start, 0) * learner.updates_per_step)
                for steps in (step, step + decisions)
            )
            updates = after - before
        fields: Any = np.float32(step / self.settings.total_steps), np.int32(updates)
        keys = self.shards.keys(generator(self.settings.seed, Purpose.LEARNING, number))
        args = self.shards.join([UpdateArgs(*fields, key) for key in keys])  # type: ignore[call-arg]
        return args._replace(demonstrations=self._demonstrations)

    def _absorb(self, steps: Any, args: UpdateArgs) -> Metrics:
        """All three are joined."""
        self.pipeline, self.store, metrics = self._absorbing(self.pipeline, self.store, steps, args)
        return metrics

    def _checked(self, metrics: Metrics, step: int) -> dict[str, float]:
        """From joined ones."""
        values = {name: float(value) for name, value in self.shards.split(metrics)[0].items()}
        if not values.pop("finite"):
            raise RunError(
                f"training diverged after step {step:,}: the weights hold NaN or infinity, and "
                "were not saved. Lower learner.learning_rate, or check the scale of the rewards "
                "and observations."
            )
        self.is_sound, self.updates = True, int(values.pop("updates"))
        return values


_as_steps = jax.jit(Demonstrations.as_steps, static_argnums=(2, 3))
