"""Playing a policy in JAX environments, as pure functions."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.collect.chooser import Chooser
from canter.collect.episodes import Episodes, was_shortened
from canter.core.records import INFO, Situation, Steps
from canter.core.tensors import stored
from canter.core.trees import select, updated
from canter.envs.compiled import CompiledEnvs, Lane, finite


class Lanes(eqx.Module):
    """Where all environments stand, and what the policy remembers in each."""

    envs: Lane = stored("envs")
    memory: jax.Array = stored("memory")

    @classmethod
    def start(
        cls, envs: CompiledEnvs, memory_size: int, seeds: jax.Array, openings: Any = None
    ) -> Self:
        """One new episode for each of `seeds`."""
        keys = jax.vmap(jax.random.key)(seeds)
        return cls(envs.reset(keys, openings), jnp.zeros((len(seeds), memory_size)))

    def tick(
        self,
        envs: CompiledEnvs,
        chooser: Chooser,
        key: jax.Array,
        openings: Any = None,
        *,
        restarts: bool = True,
    ) -> tuple[Self, Steps]:
        """One decision in every lane. The `Steps` are `[lane]`, with no time axis."""
        acting_key, env_key = jax.random.split(key)
        before = Situation(finite(self.envs.observation), self.envs.mask, self.memory)
        action, memory = chooser(before, acting_key)
        moved, outcome = envs.step(self.envs, action, env_key, openings, restarts=restarts)
        kept = chooser.policy.memory.recurrent
        steps = Steps(
            before=updated(before, memory=self.memory[:, :kept]),
            action=action,
            reward=outcome.reward,
            after=Situation(outcome.observation, outcome.mask, memory[:, :kept]),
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
        self, envs: CompiledEnvs, chooser: Chooser, ticks: int, key: jax.Array, openings: Any = None
    ) -> tuple[Self, Steps]:
        """An episode that begins after a tick has that tick's `openings[tick, lane, size]`."""

        def tick(lanes: Self, given: tuple[Any, Any]) -> tuple[Self, Steps]:
            return lanes.tick(envs, chooser, *given)

        return jax.lax.scan(tick, self, (jax.random.split(key, ticks), openings))


def play_compiled(
    envs: CompiledEnvs, chooser: Chooser, seeds: jax.Array, limit: jax.Array, key: jax.Array
) -> tuple[Episodes, jax.Array]:
    """Play one episode for each of `seeds`, for at most `limit` decisions.

    Also gives which branches always had an allowed choice, `bool[episode, branch]`.
    """

    def tick(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, lanes, playing, so_far, is_open = carry
        is_open &= envs.open_branches(lanes.envs.mask) | ~playing[:, None]
        lanes, steps = lanes.tick(envs, chooser, jax.random.fold_in(key, count))
        is_over = steps.last | steps.faulty
        is_short = steps.last & was_shortened(envs.task, so_far.lengths + 1, steps.terminal)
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
    lanes = Lanes.start(envs, chooser.policy.memory.size, seeds)
    carry = (0, lanes, none.cut, none, envs.open_branches(lanes.envs.mask))
    return jax.lax.while_loop(lambda c: (c[0] < limit) & c[2].any(), tick, carry)[3:]
