"""Calling a host environment's `compute_reward` and `compute_terminated`, for hindsight."""

import contextlib
import logging
import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from canter.core.errors import EnvError
from canter.core.goals import GoalBatch, GoalRewards, Goals
from canter.core.spaces import FINITE_LIMIT, Space
from canter.envs.aliases import GymEnv
from canter.envs.env_info import EnvInfo
from canter.envs.errors import attempt, blamed_on
from canter.envs.kinds import attribute_of

log = logging.getLogger(__name__)

_TRIAL_SIZE = 8

_Table = dict[str, np.ndarray]
"""A batch of goals or of `info`s: one `[row, ...]` array for each name."""
_Convention = Callable[[_Table, _Table, _Table], np.ndarray]
"""One way to call the user's function on achieved goals, desired goals and `info`s."""


class HostGoalRewardFn:
    """The `GoalRewardFn` of a Gymnasium goal environment."""

    def __init__(self, env: GymEnv, env_info: EnvInfo) -> None:
        self._env_info, self._goals = env_info, Goals.of(env_info.behaviour.observation)
        reward, terminated = (attribute_of(env, f"compute_{x}") for x in ("reward", "terminated"))
        self._reward = _GoalFunction(reward, self._goals.desired)
        self._terminated = terminated and _GoalFunction(terminated, self._goals.desired)

    def __call__(self, goal_batch: GoalBatch) -> GoalRewards:
        asked, leaves = goal_batch.asked, self._goals.desired.leaves
        achieved, desired = (
            {
                name: leaf.as_given(goal[name][asked]).astype(leaf.dtype)
                for name, leaf in leaves.items()
            }
            for goal in (goal_batch.achieved, goal_batch.desired)
        )
        label, layout = self._env_info.label, self._env_info.info
        info = {name: x.restored(goal_batch.info[name][asked]) for name, x in layout.items()}
        goal_rewards = GoalRewards(np.zeros(asked.shape, np.float32), None)
        with blamed_on(f"{label}'s compute_reward"):
            goal_rewards.reward[asked] = self._reward(achieved, desired, info)
        if not (np.abs(goal_rewards.reward) < FINITE_LIMIT).all():
            raise EnvError(f"{label}'s compute_reward gave NaN or infinity.")
        # Gymnasium-Robotics' base class declares it, and may leave it unwritten.
        with blamed_on(f"{label}'s compute_terminated"), contextlib.suppress(NotImplementedError):
            if self._terminated:
                terminated = np.zeros(asked.shape, bool)
                terminated[asked] = self._terminated(achieved, desired, info)
                return goal_rewards._replace(terminated=terminated)
        return goal_rewards


class _GoalFunction:
    """`compute_reward` or `compute_terminated`, called on a whole batch if it can take one.

    The signature does not tell: every convention has the same three arguments. Many functions that
    take single goals give a wrong answer for a batch instead of raising. So each convention is
    compared with single calls: on a trial batch at first, and then on the last row of each batch.
    """

    def __init__(self, function: Callable[..., ArrayLike], space: Space) -> None:
        self._function, self._space = function, space
        self._call: _Convention | None = None
        self._is_checked = False

    def __call__(self, *arguments: _Table) -> np.ndarray:
        if not _count(arguments[0]):
            return np.zeros(0)
        if self._call is None:
            self._call = self._quickest(*arguments)
            log.debug(f"{self._function} is called through {self._call.__name__}.")
        answers = self._call(*arguments)
        last = ({name: column[-1:] for name, column in part.items()} for part in arguments)
        if self._is_checked and not _agree(answers[-1:], self._singly(*last)):
            log.debug(f"{self._function} got a batch wrong, and is now given single goals.")
            self._call, self._is_checked = self._singly, False
            return self._singly(*arguments)
        return answers

    def _quickest(self, achieved: _Table, desired: _Table, info: _Table) -> _Convention:
        """Return the fastest calling convention whose results match one call for each goal."""
        # Each goal is also paired with itself, so that the answers are sure to differ.
        some = np.arange(_TRIAL_SIZE) % _count(achieved)
        trial = [
            {name: np.concatenate([one[name][some], other[name][some]]) for name in one}
            for one, other in ((achieved, achieved), (desired, achieved), (info, info))
        ]
        expected, failure = None, None
        try:
            expected = self._singly(*trial)
        except Exception as error:  # A function that takes only batches may raise anything.
            failure = error
        for convention in (self._with_arrays, self._with_dicts, self._as_constant):
            with attempt(convention.__name__), warnings.catch_warnings(action="ignore"):
                answers = convention(*trial)
                if expected is None or _agree(answers, expected):
                    self._is_checked = expected is not None
                    return convention
        if failure:
            raise failure
        return self._singly

    def _as_constant(self, achieved: _Table, desired: _Table, info: _Table) -> np.ndarray:
        """Call once with dummy arguments, which succeeds only for a function that ignores them."""
        return np.full(_count(achieved), self._function(object(), object(), object()), np.float64)

    def _with_arrays(
        self, achieved: _Table, desired: _Table, info: _Table | np.ndarray
    ) -> np.ndarray:
        """Call the function once with batched goals, and with `info` as a dict of arrays."""
        answers = self._function(self._space.join(achieved), self._space.join(desired), info)
        return np.asarray(answers, np.float64).reshape(_count(achieved))

    def _with_dicts(self, achieved: _Table, desired: _Table, info: _Table) -> np.ndarray:
        """Pass batched goals, and `info` as an array of dicts, as Stable-Baselines3 does."""
        infos = np.array([_one(info, index) for index in range(_count(achieved))])
        return self._with_arrays(achieved, desired, infos)

    def _singly(self, achieved: _Table, desired: _Table, info: _Table) -> np.ndarray:
        join = self._space.join
        answers = [
            self._function(join(_one(achieved, n)), join(_one(desired, n)), _one(info, n))
            for n in range(_count(achieved))
        ]
        return np.asarray(answers, np.float64).reshape(len(answers))


def _agree(answers: np.ndarray, expected: np.ndarray) -> bool:
    return np.allclose(answers, expected, rtol=1e-5, atol=1e-7)


def _count(columns: _Table) -> int:
    return len(next(iter(columns.values())))


def _one(columns: _Table, index: int) -> _Table:
    return {name: column[index] for name, column in columns.items()}
