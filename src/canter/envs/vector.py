"""A Gymnasium vector environment in any autoreset mode: a user's own, or EnvPool's."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.core.errors import EnvError, import_extra
from canter.core.goals import Questions, Verdict
from canter.core.masks import MASK_KEY, unbatch
from canter.core.seeds import SEED_RANGE
from canter.envs.board import ALL, Board, board_dtype, success_of
from canter.envs.describe import describe, has_mask_entry
from canter.envs.group import close_all
from canter.envs.host import MAX_RESET_ATTEMPTS, Task
from canter.envs.infos import layout_of
from canter.envs.judges import HostJudge
from canter.envs.limits import own_limit, threshold_for
from canter.envs.settings import EnvSettings
from canter.envs.source import attribute_of, blamed_on, unknown_id


class VectorEnvs:
    """Gives the same transitions in every mode, and none from a final observation to a first."""

    replayable = False
    placement = "in a vector environment"

    def __init__(
        self,
        env: VectorEnv,
        settings: EnvSettings,
        label: str,
        *,
        owned: bool = True,
        reseed: Callable[[int], VectorEnv] | None = None,
        info: tuple[str, ...] | None = None,
    ) -> None:
        """`reseed` builds a new environment, for one that takes its seed only when it is built."""
        self.env, self._owned, self._reseed = env, owned, reseed
        self.lanes = env.num_envs
        # The attribute comes first: Gymnasium keeps the mode in a dict that instances share.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._resets_single_lanes = self._mode is AutoresetMode.DISABLED or isinstance(
            env, SyncVectorEnv | AsyncVectorEnv
        )
        spaces = env.single_observation_space, env.single_action_space
        self._mask_in_observation = has_mask_entry(spaces[0])
        with blamed_on(label):
            masked = self._mask_in_observation or MASK_KEY in env.reset()[1]
        limit, threshold = _limits(env)
        behaviour = describe(*spaces, settings, masked=masked)
        self.task = Task(behaviour, label, limit, threshold, own_limit=limit)
        self._resetting = np.zeros(self.lanes, bool)
        """Lanes that will spend the next step on a reset, and ignore its action."""
        self._make_board()
        if info is not None:
            self.task = dataclasses.replace(self.task, info=layout_of(self._trial(), info))
            self._make_board()

    def reset(self, seed: int) -> None:
        # Lane i gets this seed plus i, by Gymnasium's convention.
        seed = (seed + int(self._board.episode.max()) - self.lanes + 1) % (SEED_RANGE - self.lanes)
        with blamed_on(self.task.label):
            if self._reseed:
                self.env.close()
                self.env = self._reseed(seed)
            result = self.env.reset() if self._reseed else self.env.reset(seed=seed)
            self._resetting[:] = False
            self._restart(self._start(np.ones(self.lanes, bool), *result))

    def step(self) -> None:
        with blamed_on(self.task.label):
            self._step()

    def judge(self, questions: Questions) -> Verdict:
        return self._judge(questions)

    def close(self) -> None:
        if self._owned:
            close_all([self.env])

    @functools.cached_property
    def _judge(self) -> HostJudge:
        return HostJudge(with_goal_rules(self.env), self.task)

    def _make_board(self) -> None:
        self.records = np.zeros(self.lanes, board_dtype(self.task))
        self._board = Board(self.records, self.task)

    def _trial(self) -> dict[str, Any]:
        """The first lane's `info` after one neutral step."""
        self.reset(self.lanes)
        self._board.choose()
        with blamed_on(self.task.label):
            info = self.env.step(self.task.behaviour.action.join(self._board.actions()))[-1]
        final = info.get("final_info", {})
        names = [name for name in info | final if not name.startswith(("_", "final_"))]
        return _info_of(info, 0, names) | _info_of(final, 0, names)

    def _step(self) -> None:
        board, space = self._board, self.task.behaviour.action
        observations, *result, info = self.env.step(space.join(board.actions()))
        rewards, terminated, truncated = map(np.asarray, result)
        ended = (terminated | truncated).astype(bool) & ~self._resetting
        lanes = np.flatnonzero(~self._resetting) if self._resetting.any() else ALL
        columns, final_info = self._columns(observations, info), info
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            columns = self._with_finals(columns, ended, info)
            final_info = info.get("final_info", {})
        columns = {name: _pick(column, lanes) for name, column in columns.items()}
        board.write_outcomes(lanes, columns, rewards[lanes], terminated[lanes], truncated[lanes])
        for lane in np.flatnonzero(ended).tolist():
            board.success[lane] = success_of(_info_of(final_info, lane))
        for lane in range(self.lanes) if self.task.info else ():
            board.write_info(
                lane, _info_of(final_info if ended[lane] else info, lane, self.task.info)
            )

        started, broken = self._resetting, board.faulty & ~ended
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode is AutoresetMode.SAME_STEP:
            started = ended
        else:
            broken |= ended
        if started.any():
            board.episode[started] += self.lanes
            broken |= self._start(started, observations, info)
        self._restart(broken)

    def _start(self, lanes: np.ndarray, observations: Any, info: dict[str, Any]) -> np.ndarray:
        """Begin episodes in `bool[lane]`, and give those whose first observation is not finite."""
        numbers = np.flatnonzero(lanes)
        columns = {name: _pick(x, numbers) for name, x in self._columns(observations, info).items()}
        return np.isin(np.arange(self.lanes), self._board.write_starts(numbers, columns))

    def _restart(self, lanes: np.ndarray) -> None:
        for _ in range(MAX_RESET_ATTEMPTS):
            if not lanes.any():
                return
            if self._resets_single_lanes:
                result = self.env.reset(options={"reset_mask": lanes.copy()})
            else:
                # The other lanes' episodes are cut too, which the tape takes as a time limit.
                lanes, result = np.ones(self.lanes, bool), self.env.reset()
            self._resetting = self._resetting & ~lanes
            self._board.episode[lanes] += self.lanes
            lanes = self._start(lanes, *result)
        problem = f"NaN or infinity from {MAX_RESET_ATTEMPTS} resets in a row"
        raise self._board.failure(int(lanes.argmax()), problem)

    def _columns(self, observations: Any, info: dict[str, Any]) -> dict[str, Any]:
        behaviour = self.task.behaviour
        try:
            columns = behaviour.observation.split(observations)
            for name, column in columns.items():
                is_ragged = behaviour.observation.leaves[name].ragged
                if not is_ragged and np.shape(column)[:1] != (self.lanes,):
                    raise ValueError(f"{name} has shape {np.shape(column)}, for {self.lanes} lanes")
        except ValueError as error:
            raise EnvError(f"{self.task.label}: {error}") from None
        if behaviour.masked:
            masks = [
                _info_of(observations if self._mask_in_observation else info, lane).get(MASK_KEY)
                for lane in range(self.lanes)
            ]
            anything = np.ones(behaviour.mask_size, bool)
            columns[MASK_KEY] = [anything if mask is None else mask for mask in masks]
        return columns

    def _with_finals(
        self, columns: dict[str, Any], ended: np.ndarray, info: dict[str, Any]
    ) -> dict[str, Any]:
        """`columns` with the final observations that same-step mode puts in `info`."""
        if "final_obs" not in info:
            raise EnvError(f"{self.task.label} resets in the same step, but gives no 'final_obs'")
        columns = {name: list(column) for name, column in columns.items()}
        for lane in np.flatnonzero(ended).tolist():
            final = self.task.behaviour.observation.split(info["final_obs"][lane])
            if self.task.behaviour.masked:
                source = info["final_obs"][lane] if self._mask_in_observation else {}
                source = source or _info_of(info.get("final_info", {}), lane)
                final[MASK_KEY] = source.get(MASK_KEY, np.ones(self.task.behaviour.mask_size))
            for name, value in final.items():
                columns[name][lane] = value
        return columns


def open_envpool(name: str, settings: EnvSettings, count: int) -> VectorEnvs:
    envpool = import_extra("envpool", "envpool")
    if name not in envpool.list_all_envs():
        raise unknown_id(name, envpool.list_all_envs(), "EnvPool")
    limit = {"max_episode_steps": settings.max_steps} if settings.max_steps else {}

    def build(seed: int) -> VectorEnv:
        return envpool.make_gymnasium(name, num_envs=count, seed=seed, **settings.kwargs | limit)

    with blamed_on(name):
        envs = VectorEnvs(build(0), settings, name, reseed=build)
        if limit:
            own = _envpool_limit(envpool.make_spec(name, **settings.kwargs))
            envs.task = dataclasses.replace(envs.task, own_limit=own)
    envs.placement = "in EnvPool"
    return envs


def with_goal_rules(env: VectorEnv) -> Any:
    """What has this vector's `compute_reward`: the vector itself, or one of its environments."""
    inner = env.unwrapped
    if attribute_of(env, "compute_reward") is None:
        if isinstance(inner, SyncVectorEnv):
            return inner.envs[0]
        if isinstance(inner, AsyncVectorEnv):
            # Its own are in other processes, which any error in a call would end.
            close_all([spare := inner.env_fns[0]()])
            return spare
    return env


def _limits(env: VectorEnv) -> tuple[int | None, float | None]:
    """The episode limit and the reward threshold, wherever this kind of vector keeps them."""
    inner = env.unwrapped
    spec: Any = inner.envs[0].spec if isinstance(inner, SyncVectorEnv) else env.spec
    if hasattr(spec, "config"):
        return _envpool_limit(spec), getattr(spec, "reward_threshold", None)
    if isinstance(inner, SyncVectorEnv):
        limit = own_limit(inner.envs[0])
    else:
        limit = getattr(inner, "max_episode_steps", getattr(spec, "max_episode_steps", None))
    return limit, threshold_for(spec, limit)


def _envpool_limit(spec: Any) -> int | None:
    """EnvPool writes the largest integer where there is no limit."""
    limit = spec.config.max_episode_steps
    return limit if 0 < limit < 2**31 - 1 else None


def _pick(column: Any, lanes: Any) -> Any:
    if lanes is ALL:
        return column
    if isinstance(column, list | tuple):
        return [column[lane] for lane in lanes]
    return np.asarray(column)[lanes]


def _info_of(
    info: dict[str, Any], lane: int, keys: Iterable[str] = (MASK_KEY, "is_success", "success")
) -> dict[str, Any]:
    """One lane's entries of a batched dict, where `_KEY` says who has `KEY`."""
    return {
        key: unbatch(info[key], lane)
        for key in keys
        if key in info and (f"_{key}" not in info or info[f"_{key}"][lane])
    }
