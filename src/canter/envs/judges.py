"""Asking a host environment what steps would have earned, had the goal been another."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.core.errors import EnvError
from canter.core.goals import Goals, Questions, Verdict
from canter.core.spaces import FINITE_LIMIT, Space
from canter.envs.host import Task
from canter.envs.source import attribute_of, blamed_on

_TRIAL_SIZE = 8

Columns = dict[str, np.ndarray]


class HostJudge:
    def __init__(self, env: Any, task: Task) -> None:
        self._task, self._goals = task, Goals.of(task.behaviour.observation)
        reward, terminated = (attribute_of(env, f"compute_{x}") for x in ("reward", "terminated"))
        self._reward = _Rule(reward, self._goals.desired)
        self._terminated = terminated and _Rule(terminated, self._goals.desired)

    def __call__(self, questions: Questions) -> Verdict:
        asked, leaves = questions.asked, self._goals.desired.leaves
        achieved, desired = (
            {name: goal[name][asked].astype(leaf.dtype) for name, leaf in leaves.items()}
            for goal in (questions.achieved, questions.desired)
        )
        info = {
            name: x.restored(questions.info[name][asked]) for name, x in self._task.info.items()
        }
        verdict = Verdict(np.zeros(asked.shape, np.float32), None)
        with blamed_on(f"{self._task.label}'s compute_reward"):
            verdict.reward[asked] = self._reward(achieved, desired, info)
        if not (np.abs(verdict.reward) < FINITE_LIMIT).all():
            raise EnvError(f"{self._task.label}'s compute_reward gave NaN or infinity.")
        # Gymnasium-Robotics' base class declares it, and may leave it unwritten.
        blame = blamed_on(f"{self._task.label}'s compute_terminated")
        with blame, contextlib.suppress(NotImplementedError):
            if self._terminated:
                terminated = np.zeros(asked.shape, bool)
                terminated[asked] = self._terminated(achieved, desired, info)
                return verdict._replace(terminated=terminated)
        return verdict


class _Rule:
    """One of the environment's functions, called on a whole batch if it can take one.

    Many take single goals only, and give one wrong answer for a batch instead of raising. So the
    first call tries each way of batching against single calls.
    """

    def __init__(self, function: Callable[..., Any], space: Space) -> None:
        self._function, self._space = function, space
        self._call: Callable[..., np.ndarray] | None = None

    def __call__(self, achieved: Columns, desired: Columns, info: Columns) -> np.ndarray:
        if not _count(achieved):
            return np.zeros(0)
        self._call = self._call or self._quickest(achieved, desired, info)
        return self._call(achieved, desired, info)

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
        for way in (self._with_arrays, self._with_dicts):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                answers = way(*trial)
                if expected is None or np.allclose(answers, expected, rtol=1e-5, atol=1e-7):
                    return way
        if failure:
            raise failure
        return self._singly

    def _with_arrays(self, achieved: Columns, desired: Columns, info: Any) -> np.ndarray:
        answers = self._function(self._space.join(achieved), self._space.join(desired), info)
        return np.broadcast_to(np.asarray(answers, np.float64).ravel(), _count(achieved))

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


def _count(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _one(columns: Columns, index: int) -> dict[str, Any]:
    return {name: column[index] for name, column in columns.items()}
