"""gymnax environments as `JaxEnv`s."""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np

from canter.core.errors import SettingError, import_extra, suggest
from canter.core.trees import PyTree
from canter.envs.aliases import EnvResult, Info
from canter.envs.building.calls import call_with
from canter.envs.building.registries import unknown_id
from canter.envs.settings import EnvSettings


class GymnaxEnv:
    """A gymnax environment as a `JaxEnv`, whose last step returns the true final observation.

    Its state is gymnax's state together with the episode's changed parameters.
    """

    def __init__(self, env: Any, params: Any, settings: EnvSettings) -> None:
        from gymnax.environments.spaces import gymnax_space_to_gym_space

        params = env.default_params if params is None else params
        self.max_steps = params.max_steps_in_episode
        if settings.max_steps:
            params = params.replace(
                max_steps_in_episode=settings.max_steps * settings.action_repeat
            )
        self._env, self._params = env, params
        self.observation_space = gymnax_space_to_gym_space(env.observation_space(params))
        self.action_space = gymnax_space_to_gym_space(env.action_space(params))

    def reset(self, key: jax.Array, options: Info | None = None) -> tuple[PyTree, PyTree]:
        """`options` replace some of the environment's parameters for this episode."""
        options, known = options or {}, [field.name for field in dataclasses.fields(self._params)]
        for name in options.keys() - known:
            problem = f"the environment has no such parameter. {suggest(name, known)}"
            raise SettingError(f"curriculum.parameters.{name}", problem)
        observation, state = self._env.reset(key, self._params.replace(**options))
        return (state, options), observation

    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> EnvResult:
        state, options = state
        _, state, reward, terminated, truncated, info = self._env.step(
            key, state, action, self._params.replace(**options)
        )
        return (state, options), info["final_observation"], reward, terminated, truncated, info

    def render(self, state: PyTree) -> np.ndarray | None:
        """An RGBA picture, or None. Only a few of gymnax's environments can draw one."""
        if not hasattr(self._env, "render"):
            return None
        from matplotlib import pyplot

        figure, _ = self._env.render(state[0], self._params)
        figure.canvas.draw()
        picture = np.array(figure.canvas.buffer_rgba())
        pyplot.close(figure)
        return picture


def as_gymnax(built: object, settings: EnvSettings) -> GymnaxEnv | None:
    """Adapt a gymnax environment or an `(env, params)` pair. None for anything else."""
    env, params = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    is_gymnax = "gymnax" in sys.modules and hasattr(env, "default_params")
    return GymnaxEnv(env, params, settings) if is_gymnax else None


def make_gymnax(name: str, settings: EnvSettings) -> GymnaxEnv:
    """Build a registered environment. `env.kwargs` holds constructor arguments and parameters."""
    gymnax = import_extra("gymnax", "gymnax")
    if name not in gymnax.registered_envs:
        raise unknown_id(name, gymnax.registered_envs, "gymnax")
    parameters = {field.name for field in dataclasses.fields(gymnax.make(name)[1])}
    arguments = {key: value for key, value in settings.kwargs.items() if key not in parameters}
    env, params = call_with(lambda **kwargs: gymnax.make(name, **kwargs), arguments, "env.kwargs")
    changes = {key: value for key, value in settings.kwargs.items() if key in parameters}
    return GymnaxEnv(env, params.replace(**changes), settings)
