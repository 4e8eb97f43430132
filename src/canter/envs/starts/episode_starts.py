"""How a curriculum says where an episode begins: by one vector, called its opening."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from canter.core.errors import CanterError, RunError, SettingError
from canter.core.seeds import Purpose, generator
from canter.envs.building import references
from canter.envs.errors import user_traceback

_STATE, _KEY = "canter.state", "curriculum.function"
RESETTABLE = ("read_state", "reset_to")
"""What an environment needs for a reverse curriculum."""


@dataclass(frozen=True)
class StateStarts:
    """The vector is a state that the environment's `read_state` gave."""

    size: int

    def options(self, opening: np.ndarray) -> dict[str, Any]:
        return {_STATE: opening.copy()}


@dataclass(frozen=True)
class ParameterStarts:
    """The vector holds the `options` of the environment's `reset`."""

    names: tuple[str, ...]
    whole: frozenset[str]
    """Those that are only ever whole numbers, and are passed as such."""

    @property
    def size(self) -> int:
        return len(self.names)

    def options(self, opening: Any) -> dict[str, Any]:
        """Python's numbers from a NumPy vector, and JAX's from JAX's."""
        options = {
            name: value.astype(int) if name in self.whole else value
            for name, value in zip(self.names, opening, strict=True)
        }
        is_host = isinstance(opening, np.ndarray)
        return {name: value.item() for name, value in options.items()} if is_host else options


@dataclass(frozen=True)
class SuppliedStarts:
    """The vector is a step of the run, for which a user's function gives the `options`."""

    function: Any
    """Or its name."""
    seed: int
    _latest: dict[int, dict[str, Any]] = field(default_factory=dict)
    size = 1

    def options(self, opening: Any) -> dict[str, Any]:
        if (step := int(opening[0])) not in self._latest:
            options = self._supplied(step)
            self._latest.clear()
            self._latest[step] = options
        return self._latest[step]

    def _supplied(self, step: int) -> dict[str, Any]:
        function = self.function
        try:
            function = references.resolve(function, _KEY) if isinstance(function, str) else function
            options = function(step, generator(self.seed, Purpose.OPENINGS, step))
        except CanterError:
            raise
        except Exception as error:
            raise RunError(f"{_KEY} raised\n{user_traceback(error)}") from error
        if not isinstance(options, Mapping):
            problem = f"it should return a dict of the options of `reset`, not {options!r:.60}."
            raise SettingError(_KEY, problem)
        return dict(options)


EpisodeStarts = StateStarts | ParameterStarts | SuppliedStarts


class Resettable(gymnasium.Wrapper):
    """Begins an episode from the state in `reset`'s options. For MuJoCo it has the two methods."""

    def read_state(self) -> np.ndarray:
        env: Any = self.env
        if env.has_wrapper_attr("read_state"):
            return np.asarray(env.get_wrapper_attr("read_state")(), np.float64).ravel()
        return np.concatenate([env.data.qpos, env.data.qvel, env.data.act])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if _STATE not in (options or {}):
            return self.env.reset(seed=seed, options=options)
        env: Any = self.env
        _, info = env.reset(seed=seed)
        if hasattr(env, "reset_to"):
            return env.reset_to(options[_STATE])
        edges = np.cumsum([env.model.nq, env.model.nv])
        positions, velocities, env.data.act[:] = np.split(options[_STATE], edges)
        env.set_state(positions, velocities)
        return env._get_obs(), info


def lacks_for_states(env: gymnasium.Env) -> list[str]:
    """The methods that it would need to be reset to a state."""
    base = env.unwrapped
    is_mujoco = all(hasattr(base, name) for name in ("model", "data", "set_state", "_get_obs"))
    lacking = [name for name in RESETTABLE if not env.has_wrapper_attr(name)]
    return [] if is_mujoco and len(lacking) == len(RESETTABLE) else lacking


def resettable(env: gymnasium.Env) -> gymnasium.Env:
    """With `Resettable` just above `reset_to`, so that wrappers see a start like any other."""
    if isinstance(env, Resettable):
        return env
    if hasattr(env, "reset_to") or not isinstance(env, gymnasium.Wrapper):
        return Resettable(env)
    env.env = resettable(env.env)
    return env
