"""Reaching the environments of an `AsyncVectorEnv` in the processes where they run."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import gymnasium
from gymnasium.vector import AsyncVectorEnv

from canter.core.errors import CanterError, EnvError
from canter.envs.aliases import EnvResult, Info, SpaceValue
from canter.envs.errors import blamed_on

T = TypeVar("T")

_VISITOR, _DIVERSION = "canter_visitor", "canter_diversion"
"""The names of the attributes that Canter sets on an environment in its own process."""
_FROM_CANTER = "canter.reset"
"""The option that tells Canter's resets from the user's."""


def in_each_process(vector: AsyncVectorEnv, function: Callable[[gymnasium.Env], T]) -> list[T]:
    """Call `function(env)` in each of the vector's processes, and return the results.

    The function and its results are pickled. A failure in any process is raised here.
    """
    vector.set_attr(_VISITOR, _Visitor(function))
    results = list(vector.call(_VISITOR))
    for result in results:
        if isinstance(result, CanterError):
            raise result
    return results


@dataclass
class _Visitor(Generic[T]):
    """Set as an attribute of each environment, so that the vector's `call` runs `function`."""

    function: Callable[[gymnasium.Env], T]

    def __call__(self) -> T | CanterError:
        """Run `function`. An error is returned, as raising ends the process."""
        # `call` passes no environment, so it is found among the variables of the calling worker.
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            for env in frame.f_locals.values():
                if isinstance(env, gymnasium.Env) and vars(env).get(_VISITOR) is self:
                    del vars(env)[_VISITOR]
                    return self._visit(env)
        return EnvError(
            "Canter cannot reach the wrappers inside this AsyncVectorEnv. Use a SyncVectorEnv, or "
            "pass a function that builds one environment."
        )

    def _visit(self, env: gymnasium.Env) -> T | CanterError:
        try:
            with blamed_on("an environment in the AsyncVectorEnv"):
                return self.function(env)
        except CanterError as error:
            return error


class Diversion:
    """Sends a worker's `reset` and `step` calls to a wrapper around the worker's environment.

    That lasts from a `marked_reset` to the user's next reset, so the user's vector stays usable.
    """

    def __init__(self, env: gymnasium.Env, wrapper: gymnasium.Env) -> None:
        self._env, self._wrapper, self._target = env, wrapper, env
        self._own = {name: vars(env)[name] for name in ("reset", "step") if name in vars(env)}
        self._install()

    @staticmethod
    def remove_from(env: gymnasium.Env) -> None:
        """Give `env` its own `reset` and `step` back, if it has a diversion."""
        if diversion := vars(env).pop(_DIVERSION, None):
            del vars(env)["reset"], vars(env)["step"]
            vars(env).update(diversion._own)

    def _install(self) -> None:
        vars(self._env).update({"reset": self._reset, "step": self._step, _DIVERSION: self})

    def _reset(self, **arguments: Any) -> EnvResult:
        if arguments:  # The worker's automatic resets have none.
            options = dict(arguments.get("options") or {})
            self._target = self._wrapper if options.pop(_FROM_CANTER, False) else self._env
            if self._target is self._wrapper:
                arguments["options"] = options or None
        return self._call("reset", **arguments)

    def _step(self, action: SpaceValue) -> EnvResult:
        return self._call("step", action)

    def _call(self, method: str, *args: object, **kwargs: object) -> EnvResult:
        self.remove_from(self._env)
        try:
            return getattr(self._target, method)(*args, **kwargs)
        finally:
            self._install()


def marked_reset(reset: Callable[..., T], *, seed: object = None, options: Info | None = None) -> T:
    """Call a vector's `reset` so that each `Diversion` in the vector takes effect."""
    return reset(seed=seed, options={**(options or {}), _FROM_CANTER: True})
