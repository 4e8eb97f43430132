"""A task with four equally good goals, to test multimodal policies (Haarnoja et al. 2017)."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.core.trees import PyTree
from canter.tasks.drawing import AGENT, GOAL, Canvas

EDGE = 7.0
GOALS = np.array([(5, 0), (0, 5), (-5, 0), (0, -5)], np.float32)
_RADIUS, _EFFORT_COST, _BONUS = 1.0, 30.0, 10.0


@dataclass(frozen=True)
class MultiGoal:
    """A JAX environment: a point that starts near the origin, and may go to any of four goals.

    The state is the position. `info["goal"]` is the index of the nearest goal.
    """

    max_steps: ClassVar = 30

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(-EDGE, EDGE, (2,))

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(-1, 1, (2,))

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        position = 0.1 * jax.random.normal(key, (2,))
        return position, position

    def step(self, position: jax.Array, action: jax.Array, key: jax.Array) -> tuple[PyTree, ...]:
        action = jnp.clip(action, -1, 1)
        position = jnp.clip(position + action, -EDGE, EDGE)
        squared = jnp.square(position - GOALS).sum(-1)
        arrived = squared.min() < _RADIUS**2
        reward = _BONUS * arrived - _EFFORT_COST * jnp.square(action).sum() - squared.min()
        info = {"is_success": arrived, "goal": squared.argmin()}
        return position, position, reward, arrived, False, info

    def render(self, position: np.ndarray) -> np.ndarray:
        canvas = Canvas(-EDGE, EDGE)
        for goal in GOALS:
            canvas.disc(goal, _RADIUS, GOAL)
        canvas.disc(position, 0.3, AGENT)
        return canvas.pixels
