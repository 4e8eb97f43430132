"""Four goals that are equally good, to see whether a policy keeps all (Haarnoja et al. 2017)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.tasks.drawing import AGENT, GOAL, Picture

EDGE = 7.0
GOALS = np.array([(5, 0), (0, 5), (-5, 0), (0, -5)], np.float32)
_RADIUS, _EFFORT_COST, _BONUS = 1.0, 30.0, 10.0


@dataclass(frozen=True)
class MultiGoal:
    """The state is the position. `info["goal"]` is the number of the nearest goal."""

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

    def step(self, position: jax.Array, action: jax.Array, key: jax.Array) -> tuple[Any, ...]:
        action = jnp.clip(action, -1, 1)
        position = jnp.clip(position + action, -EDGE, EDGE)
        squared = jnp.square(position - GOALS).sum(-1)
        arrived = squared.min() < _RADIUS**2
        reward = _BONUS * arrived - _EFFORT_COST * jnp.square(action).sum() - squared.min()
        info = {"is_success": arrived, "goal": squared.argmin()}
        return position, position, reward, arrived, False, info

    def render(self, position: np.ndarray) -> np.ndarray:
        picture = Picture(-EDGE, EDGE)
        for goal in GOALS:
            picture.disc(goal, _RADIUS, GOAL)
        picture.disc(position, 0.3, AGENT)
        return picture.pixels
