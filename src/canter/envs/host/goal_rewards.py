"""Asking a host environment what steps would have earned, had the goal been another."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.core.errors import EnvError
from canter.core.goals import GoalBatch, GoalRewards, Goals
from canter.core.spaces import FINITE_LIMIT, Space
from canter.envs.env_info import EnvInfo
from canter.envs.errors import blamed_on
from canter.envs.kinds import attribute_of

_TRIAL_SIZE = 8

Columns = dict[str, np.ndarray]


class HostGoalRewardFn:
    def __init__(self, env: Any, env_info: EnvInfo) -> None:
        self._env_info, self._goals = env_info, Goals.of(env_info.behaviour.observation)
        reward, terminated = (attribute_of(env, f"compute_{x}") for x in ("reward", "terminated"))
        self._reward = _Rule(reward, self._goals.desired)
        self._terminated = terminated and _Rule(terminated, self._goals.desired)

    def __call__(self, goal_batch: GoalBatch) -> GoalRewards:
        asked, leaves = goal_batch.asked, self._goals.desired.leaves
        achieved, desired = (
            {
                name: leaf.with_offset(goal[name][asked]).astype(leaf.dtype)
                for name, leaf in leaves.items()
            }
            for goal in (goal_batch.achieved, goal_batch.desired)
        )
        info = {
            name: x.restored(goal_batch.info[name][asked])
            for name, x in self._env_info.info.items()
        }
        goal_rewards = GoalRewards(np.zeros(asked.shape, np.float32), None)
        with blamed_on(f"{self._env_info.label}'s compute_reward"):
            goal_rewards.reward[asked] = self._reward(achieved, desired, info)
        if not (np.abs(goal_rewards.reward) < FINITE_LIMIT).all():
            raise EnvError(f"{self._env_info.label}'s compute_reward gave NaN or infinity.")
        # Gymnasium-Robotics' base class declares it, and may leave it unwritten.
        blame = blamed_on(f"{self._env_info.label}'s compute_terminated")
        with blame, contextlib.suppress(NotImplementedError):
            if self._terminated:
                terminated = np.zeros(asked.shape, bool)
                terminated[asked] = self._terminated(achieved, desired, info)
                return goal_rewards._replace(terminated=terminated)
        return goal_rewards


class _Rule:
    """One of the environment's functions, called on a whole batch if it can take one.

    Many take single goals only, and give a wrong answer for a batch instead of raising. So each
    way of batching is tried against single calls: well at first, and then in each batch's last row.
    """

    def __init__(self, function: Callable[..., Any], space: Space) -> None:
        self._function, self._space = function, space
        self._call: Callable[..., np.ndarray] | None = None
        self._is_checked = False

    def __call__(self, *question: Columns) -> np.ndarray:
        if not _count(question[0]):
            return np.zeros(0)
        self._call = self._call or self._quickest(*question)
        answers = self._call(*question)
        last = ({name: column[-1:] for name, column in part.items()} for part in question)
        if self._is_checked and not _agree(answers[-1:], self._singly(*last)):
            self._call, self._is_checked = self._singly, False
            return self._singly(*question)
        return answers

    def _quickest(self, achieved: Columns, desired: Columns, info: Columns) -> Any:
        # Each goal is also paired with itself, so that the answers are sure to differ.
        some = np.arange(_TRIAL_SIZE) % _count(achieved)
        trial = [
            {name: np.concatenate([one[name][some], other[name][some]]) for name in one}
            for one, other in ((achieved, achieved), (desired, achieved), (info, info))
        ]
        expected, failure = None, None
        try:
            expected = self._singly(*trial)
        except Exception as error:
            failure = error
        for way in (self._with_arrays, self._with_dicts, self._as_constant):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                answers = way(*trial)
                if expected is None or _agree(answers, expected):
                    self._is_checked = expected is not None
                    return way
        if failure:
            raise failure
        return self._singly

    def _as_constant(self, achieved: Columns, desired: Columns, info: Columns) -> np.ndarray:
        """One answer stands for a batch only if the function reads none of its arguments."""
        return np.full(_count(achieved), self._function(object(), object(), object()), np.float64)

    def _with_arrays(self, achieved: Columns, desired: Columns, info: Any) -> np.ndarray:
        answers = self._function(self._space.join(achieved), self._space.join(desired), info)
        return np.asarray(answers, np.float64).reshape(_count(achieved))

    def _with_dicts(self, achieved: Columns, desired: Columns, info: Columns) -> np.ndarray:
        """As Stable-Baselines3 calls it."""
        infos = np.array([_one(info, index) for index in range(_count(achieved))])
        return self._with_arrays(achieved, desired, infos)

    def _singly(self, achieved: Columns, desired: Columns, info: Columns) -> np.ndarray:
        join = self._space.join
        answers = [
            self._function(join(_one(achieved, n)), join(_one(desired, n)), _one(info, n))
            for n in range(_count(achieved))
        ]
        return np.asarray(answers, np.float64).reshape(len(answers))


def _agree(answers: np.ndarray, expected: np.ndarray) -> bool:
    return np.allclose(answers, expected, rtol=1e-5, atol=1e-7)


def _count(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _one(columns: Columns, index: int) -> dict[str, Any]:
    return {name: column[index] for name, column in columns.items()}
