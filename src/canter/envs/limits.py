"""An environment's own episode limit and reward threshold, apart from `env.max_steps`."""

from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from canter.envs.chains import layers_of
from canter.tasks import is_built_in


class StepLimit(gymnasium.wrappers.TimeLimit):
    """The limit that `env.max_steps` sets. It has its own class to be told from the task's."""


def own_limit(env: gymnasium.Env, replaced: EnvSpec | None = None) -> int | None:
    """In simulator steps. `replaced` is the entry whose limit `env.max_steps` has taken away."""
    limits: list[int | None] = [
        layer._max_episode_steps
        for layer in layers_of(env)
        if isinstance(layer, gymnasium.wrappers.TimeLimit) and not isinstance(layer, StepLimit)
    ]
    base: Any = env.unwrapped
    limits.append(replaced.max_episode_steps if replaced else None)
    limits.append(base.task.max_steps if is_built_in(base.spec) and not any(limits) else None)
    return min(filter(None, limits), default=None)


def threshold_for(spec: Any, limit: int | None) -> float | None:
    """The reward threshold in `spec`, unless it was registered for episodes of another length.

    `limit` is the environment's own, which `gymnasium.make(max_episode_steps=...)` can change.
    """
    registered = gymnasium.registry.get(getattr(spec, "id", ""))
    if registered and registered.max_episode_steps not in (None, limit):
        return None
    return getattr(spec, "reward_threshold", None)


def in_decisions(steps: int | None, action_repeat: int) -> int | None:
    """How many decisions an episode of this many simulator steps has."""
    return -(-int(steps) // action_repeat) if steps else None
