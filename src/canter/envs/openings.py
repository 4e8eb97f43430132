"""How a curriculum says where an episode begins: by one vector, called its opening."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

_STATE = "canter.state"
RESETTABLE = ("read_state", "reset_to")
"""What an environment needs for a reverse curriculum."""


@dataclass(frozen=True)
class StateOpenings:
    """The vector is a state that the environment's `read_state` gave."""

    size: int

    def options(self, opening: np.ndarray) -> dict[str, Any]:
        return {_STATE: opening.copy()}


@dataclass(frozen=True)
class ParameterOpenings:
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


Openings = StateOpenings | ParameterOpenings


class Resettable(gymnasium.Wrapper):
    """Begins an episode from the state in `reset`'s options. For MuJoCo it has the two methods."""

    def read_state(self) -> np.ndarray:
        env: Any = self.env
        if hasattr(env, "read_state"):
            return np.asarray(env.read_state(), np.float64).ravel()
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
    lacking = [name for name in RESETTABLE if not hasattr(base, name)]
    return [] if is_mujoco and len(lacking) == len(RESETTABLE) else lacking


def resettable(env: gymnasium.Env) -> gymnasium.Env:
    """With `Resettable` under all its wrappers, so that they see a start like any other."""
    if isinstance(env, Resettable):
        return env
    if not isinstance(env, gymnasium.Wrapper):
        return Resettable(env)
    env.env = resettable(env.env)
    return env
