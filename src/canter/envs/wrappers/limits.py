"""An environment's own episode limit and reward threshold, apart from `env.max_steps`."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from canter.envs.wrappers.async_vector import in_each_process
from canter.envs.wrappers.layers import layers_of
from canter.tasks import is_built_in


class StepLimit(gymnasium.wrappers.TimeLimit):
    """The `TimeLimit` for `env.max_steps`, a subclass so as to differ from the task's own limit."""


def own_limit(env: gymnasium.Env, replaced: EnvSpec | None = None) -> int | None:
    """The environment's own episode limit in simulator steps, or None.

    `replaced` is the registry entry whose limit `env.max_steps` has replaced, if it has.
    """
    limits: list[int | None] = [
        layer._max_episode_steps
        for layer in layers_of(env)
        if isinstance(layer, gymnasium.wrappers.TimeLimit) and not isinstance(layer, StepLimit)
    ]
    base: Any = env.unwrapped
    limits.append(replaced.max_episode_steps if replaced else None)
    limits.append(base.task.max_steps if is_built_in(base.spec) and not any(limits) else None)
    return min(filter(None, limits), default=None)


def reached_limits(env: gymnasium.Env) -> list[gymnasium.wrappers.TimeLimit]:
    """The `TimeLimit` wrappers whose limit the current episode has reached."""
    return [
        layer
        for layer in layers_of(env)
        if isinstance(layer, gymnasium.wrappers.TimeLimit)
        and (layer._elapsed_steps or 0) >= layer._max_episode_steps
    ]


def threshold_for(spec: object, limit: int | None) -> float | None:
    """Return the reward threshold in `spec`, or None if it has none or it does not apply.

    It does not apply if `limit`, the environment's own episode limit, differs from the registered
    limit, as after `gymnasium.make(max_episode_steps=...)`.
    """
    registered = gymnasium.registry.get(getattr(spec, "id", ""))
    if registered and registered.max_episode_steps not in (None, limit):
        return None
    return getattr(spec, "reward_threshold", None)


def vector_limits(env: VectorEnv) -> tuple[int | None, float | None]:
    """Return the longest episode limit of a vector's lanes, and its reward threshold.

    Either is None if it is unknown. The threshold is also None if the lanes' limits differ.
    """
    inner = env.unwrapped
    spec: Any = inner.envs[0].spec if isinstance(inner, SyncVectorEnv) else env.spec
    if hasattr(spec, "config"):
        return envpool_limit(spec), getattr(spec, "reward_threshold", None)
    if isinstance(inner, SyncVectorEnv):
        limits = [own_limit(each) for each in inner.envs]
    elif isinstance(inner, AsyncVectorEnv):
        limits = in_each_process(inner, own_limit)
    else:
        limits = [getattr(inner, "max_episode_steps", getattr(spec, "max_episode_steps", None))]
    longest = max(filter(None, limits)) if all(limits) else None
    return longest, threshold_for(spec, longest) if len(set(limits)) == 1 else None


def envpool_limit(spec: Any) -> int | None:
    """Return the episode limit in EnvPool's `spec`, or None if it has no limit.

    EnvPool marks the lack of a limit with the largest int32.
    """
    limit = spec.config.max_episode_steps
    return limit if 0 < limit < 2**31 - 1 else None


def in_decisions(steps: int | None, action_repeat: int) -> int | None:
    """How many decisions an episode of this many simulator steps has."""
    return -(-int(steps) // action_repeat) if steps else None
