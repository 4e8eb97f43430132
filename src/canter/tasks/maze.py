"""A point mass in a maze, with a reward only at the goal (Florensa et al. 2017)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.core.errors import SettingError, suggest
from canter.core.trees import PyTree
from canter.tasks.drawing import AGENT, GOAL, WALL, Canvas

CELL = 2.0
_RADIUS, _FORCE, _ACCELERATION, _SECONDS = 0.3, 2.0, 4.8, 0.02


class MazeLayout(NamedTuple):
    """A maze's grid and time limit. `#` is a wall, `G` the goal, and `S` the start, at the origin.

    Later rows have a larger y.
    """

    rows: tuple[str, ...]
    max_steps: int

    def cell_of(self, mark: str) -> np.ndarray:
        """The (column, row) of the first cell that holds `mark`."""
        return np.argwhere(self.marks == mark)[0, ::-1]

    @property
    def marks(self) -> np.ndarray:
        return np.array([list(row) for row in self.rows])


LAYOUTS = {
    "spiral": MazeLayout(
        ("#######", "#.....#", "#.###.#", "#.#S..#", "#.#####", "#....G#", "#######"), 500
    ),
    "u": MazeLayout(("#####", "#S..#", "###.#", "#G..#", "#####"), 200),
}


@dataclass(frozen=True)
class Maze:
    """A JAX environment: a point mass that is pushed through a maze, and earns 1 at the goal.

    The state and the observation are its position and velocity. Every episode starts at rest.
    """

    layout: str = "spiral"

    def __post_init__(self) -> None:
        if not isinstance(self.layout, str) or self.layout.lower() not in LAYOUTS:
            hint = suggest(str(self.layout), LAYOUTS)
            raise SettingError("env.kwargs.layout", f"there is no maze {self.layout!r}. {hint}")

    @property
    def max_steps(self) -> int:
        return self._plan.max_steps

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (4,))

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(-_FORCE, _FORCE, (2,))

    @property
    def goal_state(self) -> np.ndarray:
        return np.float32(CELL) * (self._plan.cell_of("G") - self._plan.cell_of("S")).astype("f")

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.reset_to(jnp.zeros(2), key)

    def reset_to(self, position: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.concatenate([position, jnp.zeros(2)])
        return state, state

    def read_state(self, state: jax.Array) -> jax.Array:
        return state[:2]

    def step(self, state: jax.Array, action: jax.Array, key: jax.Array) -> tuple[PyTree, ...]:
        velocity = state[2:] + _ACCELERATION * _SECONDS * jnp.clip(action, -_FORCE, _FORCE)
        position = state[:2] + _SECONDS * velocity
        position = jnp.where(self.is_in_wall(position), state[:2], position)
        state = jnp.concatenate([position, velocity])
        arrived = jnp.square(position - self.goal_state).sum() < _RADIUS**2
        return state, state, arrived.astype(jnp.float32), arrived, False, {"is_success": arrived}

    def render(self, state: np.ndarray) -> np.ndarray:
        low = -CELL * (self._plan.cell_of("S")[0] + 0.5)
        canvas = Canvas(low, low + CELL * len(self._plan.rows))
        canvas.fill(self.is_in_wall(canvas.points), WALL)
        canvas.disc(self.goal_state, _RADIUS, GOAL)
        canvas.disc(state[:2], 0.2, AGENT)
        return canvas.pixels

    def is_in_wall(self, points: jax.Array | np.ndarray) -> jax.Array:
        cells = jnp.round(points / CELL).astype(int) + self._plan.cell_of("S")
        column, row = jnp.unstack(jnp.clip(cells, 0, len(self._plan.rows) - 1), axis=-1)
        return jnp.asarray(self._plan.marks == "#")[row, column]

    @property
    def _plan(self) -> MazeLayout:
        return LAYOUTS[self.layout.lower()]
