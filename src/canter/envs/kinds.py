"""Telling the kinds of environment apart, without importing the optional libraries."""

import inspect
from typing import Any, TypeGuard

import gymnasium
from gymnasium.vector import VectorEnv


def is_env_object(value: object) -> bool:
    """Whether `value` is an environment, as opposed to a function or a class that builds one."""
    if isinstance(value, tuple) and len(value) == 2:  # What `gymnax.make` returns.
        value = value[0]
    return not inspect.isclass(value) and hasattr(value, "step") and hasattr(value, "reset")


def is_single(env: object) -> TypeGuard[gymnasium.Env]:
    """Whether `env` is one Gymnasium environment, and not a vector of them."""
    return isinstance(env, gymnasium.Env) and not isinstance(env, VectorEnv)


def is_envpool(env: object) -> bool:
    """Whether `env` is from EnvPool, whose classes derive from both `Env` and `VectorEnv`."""
    return isinstance(env, gymnasium.Env) and isinstance(env, VectorEnv)


def is_game(env: object) -> bool:
    """Whether `env` is a PettingZoo environment, turn-based or parallel."""
    return is_kind(env, "AECEnv", "ParallelEnv")


def is_brax(env: object) -> bool:
    """Whether `env` has Brax's interface, which MuJoCo Playground's environments have too."""
    bases = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(env).__mro__}
    return bool(bases & {("brax", "Env"), ("mujoco_playground", "MjxEnv")})


def is_kind(value: object, *names: str) -> bool:
    """`isinstance` by the names of classes, for libraries that need not be installed."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def lane_spaces(env: object) -> tuple[Any, Any]:
    """Return the observation and action spaces of `env`, or of one lane if it is a vector.

    A space that `env` lacks is None. For example, an inner environment may leave its wrappers to
    declare it.
    """
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    return getattr(env, f"{prefix}observation_space", None), getattr(
        env, f"{prefix}action_space", None
    )


def attribute_of(env: object, name: str) -> Any:
    """The attribute `name` of the outermost wrapper or environment that has it, or None."""
    if is_single(env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None) or getattr(getattr(env, "unwrapped", None), name, None)
