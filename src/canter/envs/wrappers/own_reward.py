"""The task's own reward: finding the wrapper or environment that returns it, and reading it.

The learner trains on the reward that leaves the outermost wrapper. Reported returns add up the
task's own reward.
"""

import copy
from collections.abc import Sequence

import gymnasium
import numpy as np
from gymnasium import vector, wrappers

from canter.envs.aliases import EnvResult, GymEnv, SpaceValue
from canter.envs.kinds import is_kind
from canter.envs.wrappers.layers import Overrides, is_users

OWN_REWARD, VECTOR_REWARD = "canter.reward", "canter.vector_reward"
"""The `info` keys of the task's own reward: in a single environment, and in a wrapped vector."""

_CHECKS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
_REWARD_WRAPPERS = (
    *(gymnasium.RewardWrapper, wrappers.NormalizeReward),
    *(vector.VectorRewardWrapper, wrappers.vector.NormalizeReward),
)


def task_depth(layers: Sequence[GymEnv], built: GymEnv, registered: int | None) -> int:
    """Return the index in `layers` of the wrapper or environment whose reward is the task's own.

    `layers` is the result of `layers_of`. `built` is the environment as it was before the
    `env.wrappers` setting was applied. `registered` is the result of `registered_depth`.
    """
    outer = list(enumerate(layers[:-1]))
    if marked := [n for n, layer in outer if is_marker(layer)]:
        return marked[-1]
    if goal_wrappers := [n for n, layer in outer if hasattr(type(layer), "compute_reward")]:
        return goal_wrappers[0]
    beneath_rewards = [n + 1 for n, layer in outer if isinstance(layer, _REWARD_WRAPPERS)]
    of_built = [n for n, layer in enumerate(layers) if layer is built]
    return max([*beneath_rewards, *of_built, registered or 0])


def registered_depth(layers: Sequence[GymEnv]) -> int | None:
    """Return the index in `layers` at which the registered environment begins, or None.

    None means that the environment is not registered. The wrappers that its entry point applies
    count as part of it. The boundary is the outermost checking wrapper that `gymnasium.make` adds.
    """
    if getattr(layers[-1], "spec", None) is None:
        return None
    checks = (n for n, layer in enumerate(layers) if isinstance(layer, _CHECKS))
    return next(checks, len(layers) - 1)


def is_marker(wrapper: GymEnv) -> bool:
    """Whether a wrapper records episode returns, and so marks the reward that the user reports."""
    return is_kind(wrapper, "RecordEpisodeStatistics", "Monitor")


def may_change_reward(wrapper: GymEnv) -> bool:
    """Whether a wrapper is one of Gymnasium's reward wrappers, or has the user's own `step`."""
    return isinstance(wrapper, _REWARD_WRAPPERS) or is_users(type(wrapper).step)


class RewardMeter:
    """Adds up the rewards of one inner wrapper or environment, by overriding its `step`.

    An outer wrapper may call that `step` many times in one of its own steps.
    """

    def __init__(self, layer: GymEnv, overrides: Overrides) -> None:
        self._step = overrides.get(layer, "step")
        self._total: float | np.ndarray = 0.0
        self.terminated: bool | np.ndarray = False
        self.truncated: bool | np.ndarray = False
        """This flag and `terminated` come from the latest metered step."""
        overrides.set(layer, "step", self._measure)

    def take(self) -> float | np.ndarray:
        """Return the sum since the last call, and reset it. For a vector, the sum is `[lane]`."""
        total, self._total = self._total, 0.0
        return total

    def _measure(self, action: SpaceValue) -> EnvResult:
        result = self._step(action)
        self._total = self._total + result[1]  # A new array: wrappers may clip theirs in place.
        self.terminated, self.truncated = copy.copy(result[2]), copy.copy(result[3])
        return result
