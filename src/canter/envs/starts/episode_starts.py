"""Turning a curriculum's start vector into the arguments of an environment's `reset`.

A curriculum chooses each episode's start as one vector of `size` numbers, so that the choice fits
in the step buffer or in a compiled rollout. Each class here gives that vector one meaning.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from canter.core.errors import SettingError
from canter.core.seeds import Purpose, generator
from canter.envs.aliases import EnvResult, Info
from canter.envs.building import references
from canter.envs.errors import blamed_on

if TYPE_CHECKING:  # Workers import this module, and must not load JAX.
    import jax

_STATE, _KEY = "canter.state", "curriculum.function"
RESETTABLE = ("read_state", "reset_to")
"""The methods that an environment needs for a reverse curriculum."""


@dataclass(frozen=True)
class StateStarts:
    """The start vector is a state that the environment's `read_state` has returned."""

    size: int

    def options(self, start: np.ndarray) -> Info:
        """The `options` from which the `Resettable` wrapper reads the state."""
        return {_STATE: start.copy()}


@dataclass(frozen=True)
class ParameterStarts:
    """The start vector holds one number for each of `names`, which are `options` of `reset`."""

    names: tuple[str, ...]
    whole: frozenset[str]
    """The names whose values are always whole numbers, and are passed as integers."""

    @property
    def size(self) -> int:
        return len(self.names)

    def options(self, start: "np.ndarray | jax.Array") -> Info:
        """The options by name: Python numbers for a NumPy vector, and JAX scalars for JAX's."""
        options = {
            name: value.astype(int) if name in self.whole else value
            for name, value in zip(self.names, start, strict=True)
        }
        is_host = isinstance(start, np.ndarray)
        return {name: value.item() for name, value in options.items()} if is_host else options


@dataclass(frozen=True)
class SuppliedStarts:
    """The start vector holds the run's step count, from which a user's function makes `options`."""

    function: Callable[[int, np.random.Generator], object] | str
    """The function of the step and a generator, or a reference such as `file.py:name`."""
    seed: int
    _latest: dict[int, Info] = field(default_factory=dict)
    size = 1

    def options(self, start: "np.ndarray | jax.Array") -> Info:
        """Return the function's `options` for the step `start[0]`. The latest result is cached."""
        if (step := int(start[0])) not in self._latest:
            options = self._supplied(step)
            self._latest.clear()
            self._latest[step] = options
        return self._latest[step]

    def _supplied(self, step: int) -> Info:
        given = self.function
        with blamed_on(_KEY):
            function = references.resolve(given, _KEY) if isinstance(given, str) else given
            options = function(step, generator(self.seed, Purpose.OPENINGS, step))
        if not isinstance(options, Mapping):
            problem = f"it should return a dict of the options of `reset`, not {options!r:.60}."
            raise SettingError(_KEY, problem)
        return dict(options)


EpisodeStarts = StateStarts | ParameterStarts | SuppliedStarts


class Resettable(gymnasium.Wrapper):
    """Starts an episode from the state that `StateStarts` puts in the options of `reset`.

    It calls the environment's `read_state` and `reset_to`, or does their work for a `MujocoEnv`.
    """

    def read_state(self) -> np.ndarray:
        """The environment's state as `float64[size]`."""
        env: Any = self.env
        if env.has_wrapper_attr("read_state"):
            return np.asarray(env.get_wrapper_attr("read_state")(), np.float64).ravel()
        return np.concatenate([env.data.qpos, env.data.qvel, env.data.act])

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> EnvResult:
        if not options or _STATE not in options:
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
    """Return the names in `RESETTABLE` that `env` lacks. A `MujocoEnv` may do without both."""
    base = env.unwrapped
    is_mujoco = all(hasattr(base, name) for name in ("model", "data", "set_state", "_get_obs"))
    lacking = [name for name in RESETTABLE if not env.has_wrapper_attr(name)]
    return [] if is_mujoco and len(lacking) == len(RESETTABLE) else lacking


def resettable(env: gymnasium.Env) -> gymnasium.Env:
    """Insert a `Resettable` around the wrapper or environment that has `reset_to`.

    If none has, it goes around the innermost environment. The wrappers outside it see an ordinary
    reset. They are changed in place, and the outermost is returned.
    """
    if isinstance(env, Resettable):
        return env
    if hasattr(env, "reset_to") or not isinstance(env, gymnasium.Wrapper):
        return Resettable(env)
    env.env = resettable(env.env)
    return env
