"""Random walks from given states, by which a reverse curriculum finds new start states."""

import abc
import dataclasses
from contextlib import ExitStack
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import SettingError
from canter.core.masks import most_preferred
from canter.core.records import Action
from canter.core.seeds import SEED_RANGE, draw_keys
from canter.core.trees import PyTree, as_key
from canter.envs.env_info import EnvInfo
from canter.envs.errors import blamed_on, close_all
from canter.envs.factory import EnvFactory
from canter.envs.host.sync_envs import SyncEnvs
from canter.envs.jax.jax_envs import JaxEnvs, JaxEnvState
from canter.envs.kinds import attribute_of, is_single
from canter.envs.opening import as_jax_env
from canter.envs.starts.episode_starts import RESETTABLE, StateStarts, lacks_for_states, resettable

_Actions = tuple[np.ndarray, np.ndarray]
"""Continuous actions, and a positive preference for each choice. Both are `[step, walk, n]`."""
_Walks = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each `[step, walk]`: the state, whether the step terminated, and whether it failed."""


class Walker(abc.ABC):
    """Takes random actions from given states. A walk continues where an episode would end.

    `size` is the length of a state, and `goal` is the environment's `goal_state` if it has one.
    """

    def __init__(self, env_info: EnvInfo, size: int, goal: ArrayLike | None) -> None:
        self.label, self.size = env_info.label, size
        self.goal = None if goal is None else np.asarray(goal, np.float64).ravel()
        self._codec = env_info.behaviour.codec

    def walk(
        self, origins: np.ndarray, steps: int, noise: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Walk `steps` steps from each of `origins[walk, size]`.

        Returns the states after each step, `[step, walk, size]`, and `bool[step, walk]`, which is
        true where a state is valid and not terminal. Continuous actions have the deviation `noise`,
        and discrete ones are uniform among those allowed. After a walk fails, its states are NaN.
        """
        shape = steps, len(origins)
        continuous = noise * rng.standard_normal((*shape, self._codec.continuous), np.float32)
        preferences = 1 - rng.random((*shape, sum(self._codec.branches)), np.float32)
        states, terminal, failed = self._play(origins, (continuous, preferences), rng)
        is_over = np.logical_or.accumulate(failed | ~np.isfinite(states).all(-1))
        return np.where(is_over[..., None], np.nan, states.astype(np.float64)), ~is_over & ~terminal

    @abc.abstractmethod
    def _play(self, origins: np.ndarray, actions: _Actions, rng: np.random.Generator) -> _Walks:
        """Reset to each of `origins` and take its `actions`. Returns the `_Walks` arrays."""


class _Unending(SyncEnvs):
    """Environments that are not reset when an episode ends."""

    def _restart(self, lanes: np.ndarray) -> None:
        pass


class HostWalker(Walker):
    """Walks in one Gymnasium environment, one walk after another."""

    def __init__(self, env: gymnasium.Env, factory: EnvFactory) -> None:
        env = resettable(env)
        self._read = env.get_wrapper_attr("read_state")
        with blamed_on(factory.label):
            env.reset(seed=0)
            size = np.size(self._read())
        factory = dataclasses.replace(factory, episode_starts=StateStarts(size))
        self._envs = _Unending([env], factory)
        super().__init__(self._envs.env_info, size, attribute_of(env, "goal_state"))

    def _play(self, origins: np.ndarray, actions: _Actions, rng: np.random.Generator) -> _Walks:
        envs, buffer, (continuous, preferences) = self._envs, self._envs.buffer, actions
        states = np.full((*continuous.shape[:2], self.size), np.nan)
        terminal, failed = np.zeros((2, *continuous.shape[:2]), bool)
        for walk, origin in enumerate(origins):
            buffer.episode_start[:], buffer.episode[:] = origin, 0
            envs.reset(int(rng.integers(SEED_RANGE)))
            for place in ((step, walk) for step in range(len(states))):
                if not buffer.has_choice():  # A mask may forbid everything once an episode is over.
                    break
                buffer.choose(continuous[place], preferences[place])
                envs.step()
                terminal[place] = buffer.terminal[0]
                failed[place] = buffer.faulty[0] or (terminal[place] and buffer.success[0] == 0)
                if failed[place]:
                    break
                with blamed_on(self.label):
                    states[place] = np.ravel(self._read())
        return states, terminal, failed


class CompiledWalker(Walker):
    """Walks in a JAX environment, all walks in one compiled call."""

    def __init__(self, env: Any, factory: EnvFactory) -> None:
        with blamed_on(factory.label):
            size = jax.eval_shape(lambda: env.read_state(env.reset(jax.random.key(0))[0])).size
        self._envs = JaxEnvs(env, dataclasses.replace(factory, episode_starts=StateStarts(size)), 1)
        self._compiled = jax.jit(self._scan)
        super().__init__(self._envs.env_info, size, getattr(env, "goal_state", None))

    def _play(self, origins: np.ndarray, actions: _Actions, rng: np.random.Generator) -> _Walks:
        keys = draw_keys(rng, len(actions[0]) + 1, len(origins))
        return jax.device_get(self._compiled(origins, actions, keys))

    def _scan(self, origins: jax.Array, actions: _Actions, keys: jax.Array) -> PyTree:
        envs, branches, keys = self._envs, self._codec.branches, as_key(keys)

        def step(lanes: JaxEnvState, drawn: PyTree) -> tuple[JaxEnvState, PyTree]:
            continuous, liked, keys = drawn
            liked = liked * lanes.mask if lanes.mask.size else liked
            choices = most_preferred(liked, branches, jnp) if branches else liked.astype(int)
            is_stuck = ~envs.open_branches(lanes.mask).all(-1)
            lanes, outcome = envs.advance(lanes, Action(continuous, choices), keys)
            states = jax.vmap(envs.env.read_state)(lanes.state).reshape(len(keys), -1)
            failed = is_stuck | outcome.faulty | (outcome.terminal & (outcome.success == 0))
            return lanes, (states, outcome.terminal, failed)

        start = envs.reset(keys[0], origins)
        return jax.lax.scan(step, start, (*actions, keys[1:]))[1]


def open_walker(factory: EnvFactory, stack: ExitStack) -> Walker:
    """A walker with an instance of its own, which `stack` closes.

    Raises a `SettingError` if the environment cannot be reset to a state.
    """
    factory, built = dataclasses.replace(factory, info=None), factory.peek()
    compiled = None if built is None else as_jax_env(built, factory)
    if compiled is None and is_single(built):
        lacking = lacks_for_states(built)
    else:
        lacking = [name for name in RESETTABLE if not hasattr(compiled, name)]
    if lacking:
        raise SettingError(
            "curriculum.kind",
            f"{factory.label} cannot be reset to a state. A reverse curriculum needs one Gymnasium "
            f"or JAX environment with the methods {' and '.join(lacking)}, or a MujocoEnv.",
        )
    if compiled is not None:
        return CompiledWalker(compiled, factory)
    env = factory.build()
    stack.callback(close_all, [env])
    return HostWalker(env, factory)
