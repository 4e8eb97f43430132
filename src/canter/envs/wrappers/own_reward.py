"""The task's own reward: which layer of an environment gives it, and reading it there.

The learner trains on the reward that leaves the outermost wrapper. Returns add up the task's own.
"""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium import vector, wrappers

from canter.envs.wrappers.layers import Overrides, is_users

OWN_REWARD, VECTOR_REWARD = "canter.reward", "canter.vector_reward"
"""The entries of `info` that carry it: from a single environment, and from a vector's wrappers."""

_MARKERS = ("RecordEpisodeStatistics", "Monitor")
_CHECKS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
_REWARD_WRAPPERS = (
    *(gymnasium.RewardWrapper, wrappers.NormalizeReward),
    *(vector.VectorRewardWrapper, wrappers.vector.NormalizeReward),
)


def task_depth(layers: Sequence[Any], built: Any, registered: int | None) -> int:
    """Which of `layers`, outermost first, gives the task's own reward.

    `built` is the layer that `env.wrappers` are put around. `registered` is `registered_depth`.
    """
    outer = list(enumerate(layers[:-1]))
    if marked := [n for n, layer in outer if is_marker(layer)]:
        return marked[-1]
    if goal_wrappers := [n for n, layer in outer if hasattr(type(layer), "compute_reward")]:
        return goal_wrappers[0]
    beneath_rewards = [n + 1 for n, layer in outer if isinstance(layer, _REWARD_WRAPPERS)]
    of_built = [n for n, layer in enumerate(layers) if layer is built]
    return max([*beneath_rewards, *of_built, registered or 0])


def registered_depth(layers: Sequence[Any]) -> int | None:
    """Which of `layers` is the registered environment, if there is one.

    Wrappers that the entry point applies are part of it. `gymnasium.make` puts its checks around.
    """
    if getattr(layers[-1], "spec", None) is None:
        return None
    checks = (n for n, layer in enumerate(layers) if isinstance(layer, _CHECKS))
    return next(checks, len(layers) - 1)


def is_marker(wrapper: Any) -> bool:
    return any(kind.__name__ in _MARKERS for kind in type(wrapper).__mro__)


def may_change_reward(wrapper: Any) -> bool:
    return isinstance(wrapper, _REWARD_WRAPPERS) or is_users(type(wrapper).step)


class RewardMeter:
    """Adds up the rewards that one layer gives. A wrapper may step that layer many times."""

    def __init__(self, layer: Any, overrides: Overrides) -> None:
        self._step = overrides.get(layer, "step")
        self._total: Any = 0.0
        self.terminated: Any = False
        self.truncated: Any = False
        """Like `terminated`, of the layer's latest step."""
        overrides.set(layer, "step", self._measure)

    def take(self) -> Any:
        """The sum since the last call: a number, or `[lane]` for a vector environment."""
        total, self._total = self._total, 0.0
        return total

    def _measure(self, action: Any) -> Any:
        result = self._step(action)
        self._total = self._total + result[1]  # A new array: wrappers may clip theirs in place.
        self.terminated, self.truncated = copy.copy(result[2]), copy.copy(result[3])
        return result
