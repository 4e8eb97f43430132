"""Playing a policy in JAX environments, as pure functions."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.base import PREFIX, Block, Collector, Interruptible
from canter.collect.episodes import StepOutcomes
from canter.core.ranks import own_lanes, rank, rank_count
from canter.core.records import INFO, Action, PolicyInput, Steps
from canter.core.seeds import SEED_RANGE, Purpose, episode_seed, generator
from canter.core.tensors import Tensors, from_tensors, stored, to_tensors
from canter.core.trees import PyTree, as_key, select, updated
from canter.distributed.layouts import merged, separated
from canter.distributed.shards import Shards
from canter.envs.jax.jax_envs import JaxEnvs, JaxEnvState, JaxStepResult, finite
from canter.networks.policy import Policy

RolloutInputs = tuple[jax.Array, jax.Array | None, jax.Array]
"""The `key` in raw form, the `episode_starts` and the `clocks` of `RolloutState.collect`."""
RolloutSummary = tuple[StepOutcomes, jax.Array]
"""A rollout's outcomes, and `bool[lane, branch]`: whether the mask always allowed some choice."""


class RolloutState(eqx.Module):
    """The state of every lane's environment, with the policy's memory in that lane."""

    envs: JaxEnvState = stored("envs")
    memory: jax.Array = stored("memory")

    @classmethod
    def start(
        cls,
        envs: JaxEnvs,
        memory_size: int,
        seeds: jax.Array,
        episode_starts: jax.Array | None = None,
    ) -> Self:
        """Begin an episode for each seed, with a curriculum's `episode_starts[lane, size]`."""
        keys = jax.vmap(jax.random.key)(seeds)
        return cls(envs.reset(keys, episode_starts), jnp.zeros((len(seeds), memory_size)))

    def collect(
        self,
        envs: JaxEnvs,
        policy: ActingPolicy,
        ticks: int,
        key: jax.Array,
        episode_starts: jax.Array | None = None,
        clocks: jax.Array | None = None,
    ) -> tuple[Self, Steps]:
        """Take `ticks` steps in every lane, and reset each lane whose episode ends.

        An episode that begins after a tick uses `episode_starts[tick, lane, size]`.

        Held noise needs a number for each episode, and takes the lane's clock at the episode's
        start. `clocks[lane]` is `uint32`: each lane's clock now, which advances by one each tick.
        """

        def tick(state: Self, given: PyTree) -> tuple[Self, Steps]:
            tick_key, starts, elapsed = given
            acting_key, env_key = jax.random.split(tick_key)

            def act(policy_input: PolicyInput) -> tuple[Action, jax.Array]:
                if not policy.held_noise:
                    return policy(policy_input, acting_key)
                ages = state.envs.age.astype(jnp.uint32)
                return policy.act_with_held_noise(policy_input, clocks + elapsed - ages, ages)

            return state._tick(policy, act, lambda x: envs.step(state.envs, x, env_key, starts))

        each_tick = jax.random.split(key, ticks), episode_starts, jnp.arange(ticks, dtype="uint32")
        return jax.lax.scan(tick, self, each_tick)

    def tick_without_reset(
        self, envs: JaxEnvs, policy: ActingPolicy, keys: jax.Array
    ) -> tuple[Self, Steps]:
        """Take one step in every lane, with the randomness of `keys[lane]`, and reset no lane.

        Returns the new state, and steps that have no time axis.
        """
        acting_keys, env_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        return self._tick(
            policy,
            lambda policy_input: policy.act_per_lane(policy_input, acting_keys),
            lambda action: envs.advance(self.envs, action, env_keys),
        )

    def _tick(
        self,
        policy: ActingPolicy,
        act: Callable[[PolicyInput], tuple[Action, jax.Array]],
        step: Callable[[Action], tuple[JaxEnvState, JaxStepResult]],
    ) -> tuple[Self, Steps]:
        before = PolicyInput(finite(self.envs.observation), self.envs.mask, self.memory)
        action, memory = act(before)
        moved, result = step(action)
        recurrent = policy.policy.memory.recurrent
        steps = Steps(
            before=updated(before, memory=self.memory[:, :recurrent]),
            action=action,
            reward=result.reward,
            after=PolicyInput(result.observation, result.mask, memory[:, :recurrent]),
            first=self.envs.age == 0,
            decided=jnp.ones_like(result.last),
            faulty=result.faulty,
            last=result.last,
            terminal=result.terminal,
            success=result.success,
            final_info=result.numbers,
            extras={INFO + name: value for name, value in result.info.items()},
        )
        return type(self)(moved, select(moved.age > 0, memory, jnp.zeros_like(memory))), steps


class JaxCollector(Collector):
    """Collects steps from environments that are written in JAX.

    Training does not call `collect`. It compiles `rollout` together with the learner's update,
    because two separate calls would be slower.
    """

    rollout_state: RolloutState
    """The state of all lanes, as a pytree that is joined over the devices (see `Shards`)."""

    def __init__(self, envs: JaxEnvs, seed: int, memory_size: int, shards: Shards) -> None:
        """`seed` is the run's, and `envs` has this rank's lanes."""
        self.envs, self.shards = envs, shards
        self._seed, self._memory_size = seed, memory_size
        # The lanes' clocks start far apart, so that their episodes get different numbers.
        rng = generator(seed, Purpose.HELD_NOISE, rank=rank())
        self._first_clocks = rng.integers(2**32, size=envs.lanes, dtype=np.uint32)

    def start(self, policy: Policy, episode_starts: np.ndarray | None = None) -> None:
        first = episode_seed(self._seed, Purpose.EPISODES)
        seeds = ((first + np.arange(self.envs.lanes * rank_count())) % SEED_RANGE).astype(np.int32)
        parts = self.shards.scatter_lanes((own_lanes(seeds, 0), episode_starts), axis=0)
        start = jax.jit(functools.partial(RolloutState.start, self.envs, self._memory_size))
        self.rollout_state = self.shards.build(lambda number: start(*parts[number]))

    def rollout_inputs(
        self, iteration: int, step: int, episode_starts: np.ndarray | None
    ) -> RolloutInputs:
        """The `inputs` of `rollout` for the iteration after `step`, joined over the devices."""
        shards, ticks_so_far = self.shards, step // (self.envs.lanes * rank_count())
        keys = shards.keys(generator(self._seed, Purpose.ACTING, iteration))
        clocks = shards.scatter_lanes(self._first_clocks + np.uint32(ticks_so_far % 2**32), axis=0)
        return shards.join(
            list(zip(keys, shards.scatter_lanes(episode_starts), clocks, strict=True))
        )

    def rollout(
        self, state: RolloutState, policy: ActingPolicy, inputs: RolloutInputs, ticks: int
    ) -> tuple[RolloutState, Steps, RolloutSummary]:
        """Take `ticks` steps in one device's lanes. This is a pure function."""
        key, episode_starts, clocks = inputs
        state, steps = state.collect(self.envs, policy, ticks, as_key(key), episode_starts, clocks)
        has_choices = self.envs.open_branches(steps.before.mask).all(0)
        return state, steps, (StepOutcomes.of(steps), has_choices)

    def outcomes(self, summary: RolloutSummary) -> StepOutcomes:
        """Return this rank's `[time, lane]` outcomes from the joined `summary` of `rollout`.

        Raises an error if an action mask allowed no action.
        """
        outcomes, has_choices = zip(*self.shards.split(summary), strict=True)
        self.envs.check_stayed_open(np.concatenate(has_choices))
        return self.shards.gather_lanes(outcomes)

    def collect(self, interruptible: Interruptible = nullcontext) -> Block:
        request, shards = self._request, self.shards
        rollout = shards.compile(functools.partial(self.rollout, ticks=request.rollout))
        inputs = self.rollout_inputs(request.iteration, request.step, request.episode_starts)
        self._pending, steps, summary = rollout(
            self.rollout_state, shards.replicate(request.policy), inputs
        )
        parts = jax.device_get(shards.split(steps))
        return Block(
            parts[0] if len(parts) == 1 else shards.gather_lanes(parts), self.outcomes(summary)
        )

    def commit(self, get_policy: Callable[[], Policy]) -> dict[str, float]:
        self.rollout_state = self._pending
        return {}

    def state(self) -> Tensors:
        return merged([to_tensors(part, PREFIX) for part in self.shards.split(self.rollout_state)])

    def restore(
        self, tensors: Tensors, policy: Policy, episode_starts: np.ndarray | None = None
    ) -> str | None:
        self.start(policy, episode_starts)
        fresh = self.shards.split(self.rollout_state)[0]
        try:
            parts = [
                from_tensors(fresh, x, PREFIX) for x in separated(tensors, len(self.shards.own))
            ]
        except ValueError:
            return "the environment's state has changed its form"
        self.rollout_state = self.shards.build(lambda number: jax.device_put(parts[number]))
        return None
