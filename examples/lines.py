"""Two tasks to compose: come to the line x = 2, and come to the line y = -2.

canter train examples/lines.yaml --set env.kwargs.y=null --out runs/x
canter train examples/lines.yaml --set env.kwargs.x=null --out runs/y
canter compose runs/x runs/y --out runs/both
canter eval runs/both --set env.kwargs.y=-2
"""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces


class Lines:
    """Pays minus the distance to each line that is not None."""

    observation_space = spaces.Box(-4, 4, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    max_steps = 20

    def __init__(self, x: float | None, y: float | None) -> None:
        self.lines = {axis: line for axis, line in enumerate((x, y)) if line is not None}

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        position = jax.random.uniform(key, (2,), minval=-4, maxval=4)
        return position, position

    def step(self, position: jax.Array, action: jax.Array, key: jax.Array) -> tuple[Any, ...]:
        position = jnp.clip(position + action, -4, 4)
        gaps = jnp.array([position[axis] - line for axis, line in self.lines.items()])
        info = {"is_success": jnp.linalg.norm(gaps) < 0.5}
        return position, position, -jnp.abs(gaps).sum(), False, False, info
