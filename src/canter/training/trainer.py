"""The learning side of a job: the pipeline and its tape, on any number of devices."""

import functools
import math
from zlib import crc32

import jax
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.held_noise import HeldNoise
from canter.collect.multiagent.collector import LANE_COUNT
from canter.core.errors import RunError
from canter.core.goals import GoalRewardFn
from canter.core.hyperparameters import split_hyperparameters
from canter.core.ranks import own_lanes, rank
from canter.core.records import Metrics, Steps
from canter.core.seeds import Purpose, draw_keys, generator
from canter.core.tensors import Tensors, to_tensors
from canter.core.trees import PyTree, assembled, to_device, updated
from canter.distributed.layouts import merged, separated
from canter.envs.multiagent.base import BehaviourInfo
from canter.experience.demonstrations import Demonstrations
from canter.experience.store import Store
from canter.hindsight.endings import Endings
from canter.learners.settings import ExploringLearnerSettings, ReplayLearnerSettings
from canter.networks.policy import Policy
from canter.training.build.parts import JobParts
from canter.training.counters import Counters
from canter.training.pipeline import Pipeline, stored_lanes
from canter.training.replay_updater import UpdateArgs

_SEEDING_TICKS = 256
"""Demonstrations enter the replay in blocks of at most this many steps for each lane."""
_REFILLED = "replay_refilled_from"
"""The tensor that holds the step at which a change of devices emptied the replay."""


class Trainer:
    """Holds one behaviour's weights, optimisers and tape, and updates them from blocks of steps.

    It is the same for every kind of environment. With several devices, `pipeline`, `store`,
    `UpdateArgs` and the raw metrics are *joined*: they have a leading device axis (see `Shards`).
    """

    pipeline: Pipeline
    store: Store

    def __init__(self, parts: JobParts) -> None:
        self.settings, self.shards, self._envs = parts.settings, parts.shards, parts.envs
        self.updates = 0
        """The learner's gradient steps, as of the latest iteration."""
        self.is_sound = True
        """Whether `pipeline` and `store` are safe to save.

        False from when their arrays are donated to an update until `checked` accepts its result. It
        stays false if the update failed or diverged.
        """
        self._set_lanes(parts.envs.lanes if parts.envs else parts.settings.env.count)
        # The traced settings travel in `UpdateArgs`, so that their values are in no program.
        pipeline, hyperparameters = split_hyperparameters(parts.pipeline)
        self._hyperparameters = self.shards.replicate(hyperparameters)
        self._initial, self._acting_device = pipeline.with_lanes(self._width), parts.actor
        demonstrations = dict(parts.demonstrations.tapes)
        is_seeded = not (parts.settings.replay and parts.settings.replay.demo_share)
        self._replay_demonstrations = demonstrations.pop("replay", None) if is_seeded else None
        self._demonstrations = self.shards.replicate(demonstrations)
        self._prefix, self._refilled_from = f"{parts.env_info.behaviour.name}.", 0
        # A scene's behaviours share the run's seed, and must not draw the same noise.
        seed = self.settings.seed + crc32(self._prefix.encode())
        self._noise_seed: PyTree = draw_keys(generator(seed, Purpose.HELD_NOISE, rank=rank()))
        learner, compile_ = self.settings.learner, self.shards.compile
        self._learn = self.shards.compile_update(Pipeline.learn, states=2)
        self._prepare = compile_(Pipeline.prepare, (0, 1))
        self._complete = self.shards.compile_update(Pipeline.complete, states=2)
        self._learn_offline = compile_(
            functools.partial(Pipeline.learn_offline, updates=learner.rollout, batch=learner.batch),
            (0,),
        )

    @property
    def policy(self) -> Policy:
        """The current policy, on the device that acts. The next update invalidates its arrays."""
        policy = self.shards.first(self.pipeline.policy)
        return jax.device_put(policy, self._acting_device) if self._acting_device else policy

    def acting_policy(self, counters: Counters, *, deterministic: bool = False) -> ActingPolicy:
        """The current policy, with the exploration that it has at this point of the run."""
        # With no random actions, a leaner program acts.
        random_share = self.random_share(counters.step) or None
        return assembled(
            ActingPolicy,
            policy=self.policy,
            random_share=random_share,
            deterministic=deterministic,
            held_noise=self.held_noise(counters),
        )

    def held_noise(self, counters: Counters) -> HeldNoise | None:
        """How exploration noise is held in the next rollout. None if the learner never holds it."""
        learner = self.settings.learner
        if not isinstance(learner, ExploringLearnerSettings) or learner.hold == 1:
            return None
        # Holds shrink because they bias the gradient, which does no harm while the policy waits.
        progress = (counters.step - counters.waited_steps) / self.settings.total_steps
        strength = 1 if learner.hold_until is None else max(1 - progress / learner.hold_until, 0)
        if learner.hold_share and (length := counters.mean_episode_length):
            longest = math.floor(learner.hold_share * length)
            strength = min(strength, math.log(longest + 1, learner.hold + 1))
        seed, scalar = self._noise_seed, np.float32(strength)
        return assembled(HeldNoise, seed=seed, strength=scalar, longest=learner.hold)

    def random_share(self, step: int) -> PyTree:
        """The chance of a uniformly random action, or None for a learner without a replay."""
        learner = self.settings.learner
        if not isinstance(learner, ReplayLearnerSettings):
            return None
        # A warm start fills the replay with its own policy, which is better than chance.
        is_warming_up = step < learner.warmup and self.settings.warm_start is None
        return np.float32(1 if is_warming_up else learner.random_share)

    def update_args(self, iteration: int, step: int, new_steps: int) -> UpdateArgs:
        """The arguments of the update that follows `new_steps` steps, counted over all ranks."""
        learner, updates = self.settings.learner, 0
        if isinstance(learner, ReplayLearnerSettings):
            start = self._refilled_from + learner.warmup
            before, after = (
                math.floor(max(steps - start, 0) * learner.updates_per_step)
                for steps in (step, step + new_steps)
            )
            updates = after - before
        shared: PyTree = np.float32(step / self.settings.total_steps), np.int32(updates)
        keys = self.shards.keys(generator(self.settings.seed, Purpose.LEARNING, iteration))
        args = self.shards.join([UpdateArgs(shared[0], shared[1], key) for key in keys])
        return args._replace(
            demonstrations=self._demonstrations, hyperparameters=self._hyperparameters
        )

    def learn(self, steps: Steps | None, args: UpdateArgs) -> Metrics:
        """Update from this rank's `[time, lane]` steps, or from the dataset if there are none.

        Pass the returned metrics to `checked`.
        """
        # Only metrics read these, and each new set of `info` keys would compile the update again.
        steps = steps and updated(steps, own_reward=None, ended_by=None, final_info={})
        joined = steps and self._joined(steps)
        self.is_sound = False
        if joined is None:
            self.pipeline, metrics = self._learn_offline(self.pipeline, args)
            return metrics
        if not self.pipeline.hindsight:
            self.pipeline, self.store, metrics = self._learn(
                self.pipeline, self.store, joined, args
            )
            return metrics
        # The environment's `compute_reward` is Python, so it runs between two compiled calls.
        pipeline, store, plan, goal_batch, metrics = self._prepare(
            self.pipeline, self.store, joined, args
        )
        batches = [jax.tree.map(np.asarray, part) for part in self.shards.split(goal_batch)]
        goal_rewards = self.shards.join([self._goal_reward_fn(batch) for batch in batches])
        plan = plan._replace(goal_rewards=goal_rewards)
        self.pipeline, self.store, more = self._complete(pipeline, store, plan, args)
        return metrics | more

    def checked(self, metrics: Metrics, step: int) -> dict[str, float]:
        """An update's metrics as plain numbers. Raises a `RunError` if the update has diverged."""
        # Through NumPy, because JAX's own conversion takes several times as long.
        values = {k: float(np.asarray(x)) for k, x in self.shards.split(metrics)[0].items()}
        if not values.pop("finite"):
            raise RunError(
                f"training diverged after step {step:,}: the weights hold NaN or infinity, and "
                "were not saved. Lower learner.learning_rate, or check the scale of the rewards "
                "and observations."
            )
        self.is_sound, self.updates = True, int(values.pop("updates"))
        return values

    def start(self) -> None:
        """Put the initial weights and an empty tape on the devices."""
        self._start_from(self._initial)

    def state(self) -> Tensors:
        """This rank's weights, optimisers and tape, under their names in a checkpoint."""
        pipelines = [to_tensors(x, self._prefix) for x in self.shards.split(self.pipeline)]
        tapes = [x.to_tensors(f"{self._prefix}tape.") for x in self.shards.split(self.store)]
        refilled = {_REFILLED: np.array(self._refilled_from)} if self._refilled_from else {}
        return merged(pipelines, mostly_alike=True) | merged(tapes) | refilled

    def restore(self, tensors: Tensors) -> None:
        """Continue exactly, from a checkpoint that was written on the same number of devices."""
        self._set_lanes(int(tensors.get(LANE_COUNT, self._lanes)))
        parts, prefix = separated(tensors, len(self.shards.own)), self._prefix
        template, build = self._initial.with_lanes(self._width), self.shards.build
        self.pipeline = build(lambda n: to_device(template.restored(parts[n], prefix)))
        self.store = build(lambda n: self._empty_store().refilled(parts[n], f"{prefix}tape."))
        self._refilled_from = int(tensors.get(_REFILLED, 0))

    def restore_without_tape(self, tensors: Tensors, step: int) -> None:
        """Restore the weights from a checkpoint of another number of devices, with a new tape.

        The stored tape does not fit the devices, so the replay's warm-up starts again at `step`.
        """
        self._set_lanes(int(tensors.get(LANE_COUNT, self._lanes)))
        template = self._initial.with_lanes(stored_lanes(tensors, self._initial.policy.behaviour))
        self._start_from(template.restored(tensors, self._prefix).with_lanes(self._width))
        self._refilled_from = step

    def _start_from(self, pipeline: Pipeline) -> None:
        self.pipeline = self.shards.build(lambda _: to_device(pipeline))
        self.store = self.shards.build(lambda _: self._empty_store())
        if kept_apart := self._demonstrations.get("replay"):
            self.pipeline = self.shards.compile(Pipeline.having_read, (0,))(
                self.pipeline, kept_apart
            )
        if not (demonstrations := self._replay_demonstrations):
            return
        lanes = self._width * self.shards.count
        add_to_replay = self.shards.compile(Pipeline.seeded, (0, 1))
        ticks = min(demonstrations.stretch(lanes), _SEEDING_TICKS)
        for start in range(0, demonstrations.stretch(lanes), ticks):
            steps = jax.device_get(_as_steps(demonstrations, start, ticks, lanes))
            joined = self._joined(jax.tree.map(own_lanes, steps))
            self.pipeline, self.store = add_to_replay(self.pipeline, self.store, joined)

    def _set_lanes(self, lanes: int) -> None:
        """Spread this many lanes over this rank's devices, which each get `_width` of them."""
        self._lanes, self._width = lanes, -(-lanes // len(self.shards.own))

    def _empty_store(self) -> Store:
        """Allocate an empty store for one device."""
        return jax.jit(lambda: self._initial.empty_store(self._width, self.shards.count))()

    def _joined(self, steps: Steps) -> Steps:
        """Divide this rank's steps among its devices, and return them as a joined pytree.

        Hindsight's columns are added first. If the steps have more lanes than the tape, the
        pipeline and the tape are enlarged.
        """
        if hindsight := self._initial.hindsight:
            steps = Endings.annotated(steps, hindsight.goals, self._goal_reward_fn)
        lanes = steps.first.shape[1]
        if lanes > self._width * len(self.shards.own):  # More agents have joined the scene.
            self._grow(lanes)
        if idle := self._width * len(self.shards.own) - lanes:
            padding = [(0, 0), (0, idle)]
            steps = jax.tree.map(lambda x: np.pad(x, padding + [(0, 0)] * (x.ndim - 2)), steps)
        return self.shards.join(self.shards.scatter_lanes(steps))

    def _grow(self, lanes: int) -> None:
        self.is_sound = False
        self._set_lanes(lanes)
        shards, pipelines = self.shards, self.shards.split(self.pipeline)
        self.pipeline = shards.build(lambda n: to_device(pipelines[n].with_lanes(self._width)))
        empty = shards.build(lambda _: self._empty_store())
        self.store = shards.compile(Store.taking_over, (0,))(empty, self.store)

    @property
    def _goal_reward_fn(self) -> GoalRewardFn:
        assert self._envs and not isinstance(self._envs, BehaviourInfo)
        return self._envs.goal_reward_fn


_as_steps = jax.jit(Demonstrations.as_steps, static_argnums=(2, 3))
