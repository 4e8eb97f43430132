"""Playing a policy in JAX environments, as pure functions."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import Episodes, was_shortened
from canter.core.records import INFO, PolicyInput, Steps
from canter.core.tensors import stored
from canter.core.trees import select, updated
from canter.envs.jax.jax_envs import JaxEnvs, JaxEnvState, finite


class RolloutState(eqx.Module):
    """Where all environments stand, and what the policy remembers in each."""

    envs: JaxEnvState = stored("envs")
    memory: jax.Array = stored("memory")

    @classmethod
    def start(
        cls, envs: JaxEnvs, memory_size: int, seeds: jax.Array, episode_starts: Any = None
    ) -> Self:
        """One new episode for each of `seeds`."""
        keys = jax.vmap(jax.random.key)(seeds)
        return cls(envs.reset(keys, episode_starts), jnp.zeros((len(seeds), memory_size)))

    def tick(
        self,
        envs: JaxEnvs,
        acting_policy: ActingPolicy,
        key: jax.Array,
        episode_starts: Any = None,
        *,
        restarts: bool = True,
    ) -> tuple[Self, Steps]:
        """One decision in every lane. The `Steps` are `[lane]`, with no time axis."""
        acting_key, env_key = jax.random.split(key)
        before = PolicyInput(finite(self.envs.observation), self.envs.mask, self.memory)
        action, memory = acting_policy(before, acting_key)
        moved, outcome = envs.step(self.envs, action, env_key, episode_starts, restarts=restarts)
        kept = acting_policy.policy.memory.recurrent
        steps = Steps(
            before=updated(before, memory=self.memory[:, :kept]),
            action=action,
            reward=outcome.reward,
            after=PolicyInput(outcome.observation, outcome.mask, memory[:, :kept]),
            first=self.envs.age == 0,
            decided=jnp.ones_like(outcome.last),
            faulty=outcome.faulty,
            last=outcome.last,
            terminal=outcome.terminal,
            success=outcome.success,
            extras={INFO + name: value for name, value in outcome.info.items()},
        )
        return type(self)(moved, select(moved.age > 0, memory, jnp.zeros_like(memory))), steps

    def collect(
        self,
        envs: JaxEnvs,
        acting_policy: ActingPolicy,
        ticks: int,
        key: jax.Array,
        episode_starts: Any = None,
    ) -> tuple[Self, Steps]:
        """An episode that begins after a tick uses `episode_starts[tick, lane, size]`."""

        def tick(lanes: Self, given: tuple[Any, Any]) -> tuple[Self, Steps]:
            return lanes.tick(envs, acting_policy, *given)

        return jax.lax.scan(tick, self, (jax.random.split(key, ticks), episode_starts))


def play_compiled(
    envs: JaxEnvs, acting_policy: ActingPolicy, seeds: jax.Array, limit: jax.Array, key: jax.Array
) -> tuple[Episodes, jax.Array]:
    """Play one episode for each of `seeds`, for at most `limit` decisions.

    Also gives which branches always had an allowed choice, `bool[episode, branch]`.
    """

    def tick(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, lanes, playing, so_far, is_open = carry
        is_open &= envs.open_branches(lanes.envs.mask) | ~playing[:, None]
        lanes, steps = lanes.tick(envs, acting_policy, jax.random.fold_in(key, count))
        is_over = steps.last | steps.faulty
        is_short = steps.last & was_shortened(envs.env_info, so_far.lengths + 1, steps.terminal)
        extended = Episodes(
            returns=so_far.returns + steps.reward,
            lengths=so_far.lengths + 1,
            success=jnp.where(steps.last, steps.success, so_far.success),
            faulty=steps.faulty,
            cut=~is_over | is_short,
        )
        return count + 1, lanes, playing & ~is_over, select(playing, extended, so_far), is_open

    zeros = jnp.zeros(len(seeds))
    none = Episodes(zeros, zeros.astype("i"), zeros.astype("int8") - 1, zeros > 0, cut=zeros == 0)
    lanes = RolloutState.start(envs, acting_policy.policy.memory.size, seeds)
    carry = (0, lanes, none.cut, none, envs.open_branches(lanes.envs.mask))
    return jax.lax.while_loop(lambda c: (c[0] < limit) & c[2].any(), tick, carry)[3:]
