"""Recognising what was written for `gym`, the package that Gymnasium replaced."""

from typing import Any

import gymnasium

from canter.core.errors import UsageError


def refuse_old_gym(env: Any, label: str) -> None:
    """Raise for an environment of `gym`, unless it is also one of Gymnasium's."""
    if _is_from_gym(env) and not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        raise UsageError(
            f"{label} is written for the old 'gym' package, and Canter needs Gymnasium. To port "
            "it, use `import gymnasium as gym`, let reset(seed=None, options=None) return "
            "(observation, info), and let step return (observation, reward, terminated, "
            "truncated, info). Or wrap it in Shimmy's GymV21CompatibilityV0 or "
            "GymV26CompatibilityV0."
        )


def refuse_old_space(space: Any, name: str) -> None:
    if _is_from_gym(space):
        kind = type(space).__name__
        raise UsageError(
            f"{name} is a {kind} space of the old 'gym' package, and Canter needs Gymnasium's. "
            f"Build it with gymnasium.spaces.{kind}, as `import gymnasium as gym` does."
        )


def _is_from_gym(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "gym" for kind in type(value).__mro__)
