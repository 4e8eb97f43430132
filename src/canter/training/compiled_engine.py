"""The engine of JAX environments, which compile together with the learner."""

import functools
import time
from typing import Any

import jax
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import StepOutcomes
from canter.collect.jax import RolloutState
from canter.core.ranks import all_lanes, own_lanes
from canter.core.seeds import SEED_RANGE, Purpose, episode_seed, generator
from canter.core.tensors import Tensors, from_tensors, to_tensors
from canter.core.trees import as_key
from canter.distributed.layouts import merged, separated
from canter.envs.jax.jax_envs import JaxEnvs
from canter.training.build.parts import JobParts
from canter.training.engine import Engine, Iteration
from canter.training.interrupts import Interrupts
from canter.training.replay_updater import UpdateArgs


class CompiledEngine(Engine):
    """One call of `play` does everything, so all of its time is booked as updating."""

    _envs: JaxEnvs

    def __init__(self, parts: JobParts) -> None:
        super().__init__(parts)
        self._compiled = self.shards.compile(self.play, (0,))
        self._memory_size = parts.pipeline.policy.memory.size

    @property
    def state(self) -> Any:
        return self.pipeline, self.store, self._lanes

    @state.setter
    def state(self, state: Any) -> None:
        self.pipeline, self.store, self._lanes = state

    def arguments(self, number: int, step: int, episode_starts: Any) -> tuple[Any, UpdateArgs]:
        """Those of `play` that follow the state."""
        settings, shards, share = self.settings, self.shards, self._random_share(step)
        keys = shards.keys(generator(settings.seed, Purpose.ACTING, number))
        each = zip(keys, shards.deal(episode_starts), strict=True)
        args = self._update_args(number, step, settings.learner.rollout * settings.env.count)
        return shards.join([(share, key, own) for key, own in each]), args

    def play(self, state: Any, acting: Any, args: UpdateArgs) -> tuple[Any, Any]:
        """The next state, and the results to `receive`. It is a pure function of one part."""
        (pipeline, store, lanes), (random_share, key, episode_starts) = state, acting
        acting_policy = ActingPolicy(pipeline.policy, random_share)
        lanes, steps = lanes.collect(
            self._envs, acting_policy, self.settings.learner.rollout, as_key(key), episode_starts
        )
        pipeline, store, metrics = pipeline.learn(store, steps, args, self._envs.goal_reward_fn)
        is_open = self._envs.open_branches(steps.before.mask).all(0)
        return (pipeline, store, lanes), ((StepOutcomes.of(steps), is_open), metrics)

    def receive(self, results: Any, step: int, began: float) -> Iteration:
        outcomes, are_open = zip(*self.shards.split(results[0]), strict=True)
        self._envs.check_stayed_open(np.concatenate(are_open))
        metrics = self._checked(results[1], step)
        gathered = all_lanes(self.shards.collect(outcomes))
        return Iteration(gathered, metrics, {"updating": time.perf_counter() - began})

    def _iterate(
        self, number: int, step: int, episode_starts: Any, interrupts: Interrupts
    ) -> Iteration:
        began, arguments = time.perf_counter(), self.arguments(number, step, episode_starts)
        self.is_sound = False
        self.state, results = self._compiled(self.state, *arguments)
        return self.receive(results, step, began)

    def _start_lanes(self) -> None:
        first = episode_seed(self.settings.seed, Purpose.EPISODES)
        seeds = ((first + np.arange(self.settings.env.count)) % SEED_RANGE).astype(np.int32)
        parts = self.shards.deal((own_lanes(seeds, 0), self._playing), axis=0)
        start = jax.jit(functools.partial(RolloutState.start, self._envs, self._memory_size))
        self._lanes = self.shards.build(lambda number: start(*parts[number]))

    def _restore_lanes(self, tensors: Tensors) -> str | None:
        self._start_lanes()
        fresh, parts = self.shards.split(self._lanes)[0], separated(tensors, len(self.shards.own))
        try:
            stored = [from_tensors(fresh, part, "lanes.") for part in parts]
        except ValueError:
            return "the environment's state has changed its form"
        self._lanes = self.shards.build(lambda number: jax.device_put(stored[number]))
        return None

    def _lane_tensors(self) -> Tensors:
        return merged([to_tensors(part, "lanes.") for part in self.shards.split(self._lanes)])
