"""A point that must come near a goal, in the open or in four rooms (Yang et al. 2021)."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.core.spaces import Array
from canter.core.trees import PyTree
from canter.tasks.drawing import AGENT, GOAL, WALL, Canvas

EDGE = 4.0
_CLEARANCE = 0.01
_CANDIDATES = 16
"""Points drawn for each start and goal. The chance that all lie in walls is below 1e-11."""


class PointState(NamedTuple):
    """The state of a `Point`.

    The field names are tensor names in checkpoints, so they must stay.
    """

    position: jax.Array
    goal: jax.Array


@dataclass(frozen=True)
class Point:
    """A goal-conditioned JAX environment: a point that moves by its action, towards a random goal.

    The reward is 0 within `radius` of the goal, and -1 elsewhere. Success does not end the episode.
    """

    radius: float = 1.0

    max_steps: ClassVar = 100
    walls: ClassVar = np.zeros((0, 2, 2), np.float32)
    """The extent of each rectangular wall, as `[wall, axis, (low, high)]`."""

    @property
    def observation_space(self) -> spaces.Dict:
        keys = ("observation", "achieved_goal", "desired_goal")
        return spaces.Dict({key: spaces.Box(-EDGE, EDGE, (2,)) for key in keys})

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(-1, 1, (2,))

    def reset(self, key: jax.Array) -> tuple[PointState, dict[str, jax.Array]]:
        candidates = jax.random.uniform(key, (2, _CANDIDATES, 2), minval=-EDGE, maxval=EDGE)
        state = PointState(*candidates[jnp.arange(2), self.is_in_wall(candidates).argmin(1)])
        return state, _observe(state)

    def step(self, state: PointState, action: jax.Array, key: jax.Array) -> tuple[PyTree, ...]:
        state = state._replace(position=self._moved(state.position, jnp.clip(action, -1, 1)))
        reward = self.compute_reward(state.position, state.goal, {})
        return state, _observe(state), reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: object) -> Array:
        """The reward for goals `[..., 2]`, which may be NumPy's arrays or JAX's."""
        return (((achieved_goal - desired_goal) ** 2).sum(-1) <= self.radius**2) - 1.0

    def render(self, state: PointState) -> np.ndarray:
        canvas = Canvas(-EDGE, EDGE)
        canvas.disc(state.goal, self.radius, GOAL)
        canvas.fill(self.is_in_wall(canvas.points), WALL)
        canvas.disc(state.position, 0.2, AGENT)
        return canvas.pixels

    def is_in_wall(self, points: Any) -> Any:
        points = points[..., None, :]
        return ((points >= self.walls[..., 0]) & (points <= self.walls[..., 1])).all(-1).any(-1)

    def _moved(self, start: jax.Array, move: jax.Array) -> jax.Array:
        end = start + move
        if len(self.walls):
            stopped = _stopped(start, end, self.walls)
            # In a corner the order of the walls matters, and the reversed order is used.
            end = jnp.where((stopped != end).all(), _stopped(start, end, self.walls[::-1]), stopped)
        return jnp.clip(end, -EDGE, EDGE)


_SPANS = ((-5.6, -3.4), (-1.48, 1.48), (3.4, 5.6))
_THICKNESS = (-0.8, 0.8)


class FourRoom(Point):
    """`Point` in four rooms, which a cross of walls with four doors divides."""

    walls = np.array(
        [(span, _THICKNESS) for span in _SPANS] + [(_THICKNESS, span) for span in _SPANS[::-1]],
        np.float32,
    )


def _observe(state: PointState) -> dict[str, jax.Array]:
    position, goal = state
    return {"observation": position, "achieved_goal": position, "desired_goal": goal}


def _stopped(start: jax.Array, end: jax.Array, walls: np.ndarray) -> jax.Array:
    """Where a move from `start` to `end` finishes, if it slides along each wall that it hits."""

    def meet(end: jax.Array, wall: jax.Array) -> tuple[jax.Array, None]:
        for axis in (0, 1):
            low, high = wall.T
            touches = ((jnp.minimum(start, end) <= high) & (jnp.maximum(start, end) >= low)).all()
            held = jnp.where(start < low, low - _CLEARANCE, high + _CLEARANCE)
            from_outside = (start < low) | (start > high)
            end = jnp.where(touches & from_outside & (np.arange(2) == axis), held, end)
        return end, None

    return jax.lax.scan(meet, end, jnp.asarray(walls))[0]
