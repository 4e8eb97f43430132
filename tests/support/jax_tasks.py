"""Tiny pure-JAX environments."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces


class JaxWalk:
    """`tasks.Walk` as pure functions. Its state holds a key and a Python number on purpose."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    max_steps = 23

    def __init__(self, nan_at=None):
        self.nan_at = nan_at

    def reset(self, key):
        position = jax.random.uniform(key, (2,), minval=-1)
        return {"position": position, "age": 0, "key": key}, position

    def step(self, state, action, key):
        position = state["position"] + 0.2 * action + 0.05 * jax.random.normal(key, (2,))
        distance, age = jnp.linalg.norm(position), state["age"] + 1
        observation = (
            position if self.nan_at is None else jnp.where(age == self.nan_at, np.nan, position)
        )
        state = state | {"position": position, "age": age}
        return state, observation, -distance, distance < 0.15, False, {"success": distance < 0.15}


class JaxCounter:
    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=3):
        self.length = length

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, count, action, key):
        return count + 1, count + 1, 1.0, count + 1 == self.length, False, {}


class JaxDoors:
    """One step, in which the mask allows one of two doors, or none if they are `sealed`."""

    observation_space = spaces.Dict(view=spaces.Box(-1, 1, (1,)), action_mask=spaces.MultiBinary(2))
    action_space = spaces.Discrete(2)

    def __init__(self, sealed=False):
        self.sealed = sealed

    def reset(self, key):
        is_open = (jax.random.permutation(key, 2) == 0) & (not self.sealed)
        return is_open, {"view": jnp.zeros(1), "action_mask": is_open}

    def step(self, is_open, action, key):
        end = {"view": jnp.zeros(1), "action_mask": jnp.zeros(2, bool)}
        return is_open, end, is_open[action], True, False, {}
