"""The task's own reward: which layer of an environment gives it, and reading it there.

The learner trains on the reward that leaves the outermost wrapper. Returns add up the task's own.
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
    """The index in `layers`, outermost first, of the layer that gives the task's own reward.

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


def registered_depth(layers: Sequence[GymEnv]) -> int | None:
    """The index in `layers` of the registered environment, or None if it is not registered.

    Wrappers that the entry point applies are part of it. `gymnasium.make` puts its checks around.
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
    """Adds up the rewards that one layer gives. A wrapper may step that layer many times."""

    def __init__(self, layer: GymEnv, overrides: Overrides) -> None:
        self._step = overrides.get(layer, "step")
        self._total: float | np.ndarray = 0.0
        self.terminated: bool | np.ndarray = False
        self.truncated: bool | np.ndarray = False
        """This flag and `terminated` are those of the layer's latest step."""
        overrides.set(layer, "step", self._measure)

    def take(self) -> float | np.ndarray:
        """The sum since the last call: a number, or `[lane]` for a vector environment."""
        total, self._total = self._total, 0.0
        return total

    def _measure(self, action: SpaceValue) -> EnvResult:
        result = self._step(action)
        self._total = self._total + result[1]  # A new array: wrappers may clip theirs in place.
        self.terminated, self.truncated = copy.copy(result[2]), copy.copy(result[3])
        return result
