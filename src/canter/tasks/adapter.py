"""A built-in task as a Gymnasium environment."""

import functools
import importlib
from typing import Any

import gymnasium
import jax
import numpy as np
from numpy.typing import ArrayLike

from canter.core.spaces import SpaceValue
from canter.core.trees import PyTree, as_key
from canter.tasks import has_registered_limit
from canter.tasks.drawing import FPS

_FOR_HINDSIGHT = ("compute_reward",)
_FOR_CURRICULA = ("goal_state", "read_state", "reset_to")


class GymnasiumTask(gymnasium.Env):
    """Wraps the built-in JAX task `module:Class` in Gymnasium's interface.

    Unless a Gymnasium wrapper is added, Canter bypasses this class and trains on `self.task`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FPS}  # noqa: RUF012
    _state: PyTree
    _age: int

    def __init__(self, task: str, render_mode: str | None = None, **kwargs: object) -> None:
        module, _, name = task.partition(":")
        self.task = getattr(importlib.import_module(f"canter.tasks.{module}"), name)(**kwargs)
        self.observation_space = self.task.observation_space
        self.action_space = self.task.action_space
        self.max_steps: int | None = None if has_registered_limit(task) else self.task.max_steps
        self.render_mode = render_mode
        for name in (*_FOR_HINDSIGHT, *_FOR_CURRICULA):
            if hasattr(self.task, name):
                setattr(self, name, getattr(self, f"_{name}"))

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[SpaceValue, dict[str, object]]:
        super().reset(seed=seed)
        return self._begin(_call(self.task, "reset", self._key()))

    def step(self, action: ArrayLike) -> tuple[SpaceValue, float, bool, bool, dict[str, object]]:
        action = np.asarray(action, np.float32)
        self._state, *results = _call(self.task, "step", self._key(), self._state, action)
        observation, reward, terminated, _, info = jax.tree.map(np.array, results)
        self._age += 1
        out_of_time = self.max_steps is not None and self._age >= self.max_steps
        info = {name: value.item() for name, value in info.items()}
        return observation, float(reward), bool(terminated), out_of_time, info

    def render(self) -> Any:
        return self.task.render(jax.device_get(self._state)) if self.render_mode else None

    def _compute_reward(
        self, achieved_goal: ArrayLike, desired_goal: ArrayLike, info: object
    ) -> np.ndarray:
        return self.task.compute_reward(np.asarray(achieved_goal), np.asarray(desired_goal), info)

    @property
    def _goal_state(self) -> np.ndarray:
        return self.task.goal_state

    def _read_state(self) -> np.ndarray:
        return np.array(self.task.read_state(self._state))

    def _reset_to(self, state: ArrayLike) -> tuple[SpaceValue, dict[str, object]]:
        return self._begin(_call(self.task, "reset_to", self._key(), np.asarray(state, np.float32)))

    def _begin(self, start: tuple[PyTree, PyTree]) -> tuple[SpaceValue, dict[str, object]]:
        self._state, self._age = start[0], 0
        return jax.tree.map(np.array, start[1]), {}

    def _key(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call(task: object, method: str, key: np.ndarray, *arguments: PyTree) -> PyTree:
    """Call a task's method, compiled. Tasks with equal arguments share one compiled program."""
    return getattr(task, method)(*arguments, as_key(key))
