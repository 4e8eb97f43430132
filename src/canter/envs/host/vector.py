"""A Gymnasium vector environment in any autoreset mode: a user's own, or EnvPool's."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.core.errors import EnvError
from canter.core.masks import MASK_KEY
from canter.core.seeds import SEED_RANGE
from canter.envs.aliases import GymEnv, Info, SpaceValue
from canter.envs.describe import describe, has_choices, has_mask_entry
from canter.envs.env_info import EnvInfo
from canter.envs.errors import blamed_on, close_all
from canter.envs.final_info import Numbers, floats_in
from canter.envs.host.base import MAX_RESET_ATTEMPTS
from canter.envs.host.goal_rewards import HostGoalRewardFn
from canter.envs.host.step_buffer import (
    ALL,
    Columns,
    Lanes,
    StepBuffer,
    success_of,
)
from canter.envs.kinds import attribute_of, is_envpool, lane_spaces
from canter.envs.masks.vector import VectorMasks, lane_info
from canter.envs.settings import EnvSettings
from canter.envs.step_info import layout_of
from canter.envs.wrappers.adjusted import AdjustedVector, adjustments_of
from canter.envs.wrappers.endings import ENDED_BY, ending_of
from canter.envs.wrappers.limits import vector_limits
from canter.envs.wrappers.own_reward import OWN_REWARD, VECTOR_REWARD


class VectorEnvs:
    """`HostEnvs` for a `VectorEnv`.

    Every autoreset mode gives the same transitions, and none leads from an episode's final
    observation to the next episode's first.
    """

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
        """`close` closes `env` only if `owned` is true. `info` is as in `EnvFactory.info`.

        `reseed` builds a new vector from a seed, for EnvPool, which takes a seed only when built.
        """
        self.env, self._owned, self._reseed = env, owned, reseed
        self.lanes = env.num_envs
        # The attribute comes first: Gymnasium keeps the mode in a dict that instances share.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        given = env.env if isinstance(env, AdjustedVector) else env
        self._resets_single_lanes = self._mode is AutoresetMode.DISABLED or isinstance(
            given, SyncVectorEnv | AsyncVectorEnv
        )
        spaces = lane_spaces(env)
        self._mask_in_observation = has_mask_entry(spaces[0])
        is_discrete = has_choices(spaces[1])
        self._watches_masks, self.has_seen_mask = is_discrete and settings.masks != "reset", False
        with blamed_on(label):
            first_info = {} if self._mask_in_observation else env.reset()[1]
            self._masks = VectorMasks(env, first_info, reads_attributes=self._watches_masks)
            self.shows_masks_at_reset = self._mask_in_observation or (
                is_discrete and any(mask is not None for mask in self._masks(None, first_info))
            )
        masked = self.shows_masks_at_reset or settings.masks == "always"
        adjustments, (limit, threshold) = adjustments_of(env), vector_limits(env)
        self._reward_key = _own_reward_key(env, settings)
        self.env_info = EnvInfo(
            describe(*spaces, settings, masked=masked),
            label,
            max_steps=limit,
            reward_threshold=None if adjustments.has_other_units else threshold,
            own_limit=limit,
            normalized=adjustments.normalized,
        )
        self._resetting = np.zeros(self.lanes, bool)
        """Lanes that will spend the next step on a reset, and ignore its action."""
        self._make_buffer()
        if info is not None:
            layout = layout_of(self._sample_info(), info)
            self.env_info = dataclasses.replace(self.env_info, info=layout)
            self._make_buffer()

    def reset(self, seed: int) -> None:
        # Lane i gets this seed plus i, by Gymnasium's convention.
        seed = (seed + int(self._buffer.episode.max()) - self.lanes + 1) % (SEED_RANGE - self.lanes)
        with blamed_on(self.env_info.label):
            if self._reseed:
                self.env.close()
                self.env = self._reseed(seed)
            result = self.env.reset() if self._reseed else self.env.reset(seed=seed)
            self._resetting[:] = False
            self.take_final_infos()
            self._restart(self._start(np.ones(self.lanes, bool), *result))

    def step(self) -> None:
        with blamed_on(self.env_info.label):
            self._step()

    def take_final_infos(self) -> dict[int, Numbers]:
        return self._buffer.take_final_infos()

    def close(self) -> None:
        if self._owned:
            close_all([self.env])

    @functools.cached_property
    def goal_reward_fn(self) -> HostGoalRewardFn:
        return HostGoalRewardFn(with_goal_rules(self.env), self.env_info)

    def _make_buffer(self) -> None:
        self._buffer = StepBuffer.allocate(self.env_info, self.lanes)
        self.records = self._buffer.records

    def _sample_info(self) -> Info:
        """Reset, take one step with a default action, and return the first lane's `info`."""
        self.reset(self.lanes)
        self._buffer.choose()
        with blamed_on(self.env_info.label):
            info = self.env.step(self.env_info.behaviour.action.join(self._buffer.actions()))[-1]
        final = info.get("final_info", {})
        names = [name for name in info | final if not name.startswith(("_", "final_"))]
        return lane_info(info, 0, names) | lane_info(final, 0, names)

    def _step(self) -> None:
        buffer, space = self._buffer, self.env_info.behaviour.action
        observations, *result, info = self.env.step(space.join(buffer.actions()))
        rewards, terminated, truncated = map(np.asarray, result)
        ended = (terminated | truncated).astype(bool) & ~self._resetting
        lanes = np.flatnonzero(~self._resetting) if self._resetting.any() else ALL
        columns, final_info = self._columns(observations, info), info
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            columns = self._with_finals(columns, ended, info)
            final_info = info.get("final_info", {})
        columns = {name: _pick(column, lanes) for name, column in columns.items()}
        buffer.write_outcomes(lanes, columns, rewards[lanes], terminated[lanes], truncated[lanes])
        if self._reward_key:
            own = np.array(info.get(self._reward_key, rewards), np.float64)
            for each in (each for each in (info, final_info) if OWN_REWARD in each):
                np.copyto(own, each[OWN_REWARD], where=each[f"_{OWN_REWARD}"])
            buffer.write_own_rewards(lanes, own[lanes])
        for lane in np.flatnonzero(ended).tolist():
            own_info = lane_info(final_info, lane, ("is_success", "success", ENDED_BY))
            buffer.success[lane], buffer.ended_by[lane] = success_of(own_info), ending_of(own_info)
            numbers = floats_in(final_info, lane)
            numbers.pop("env_id", None)  # EnvPool and ale-py repeat the lane's number there.
            buffer.write_final_info(lane, numbers)
        kept = self.env_info.info
        for lane in range(self.lanes) if kept else ():
            buffer.write_info(lane, lane_info(final_info if ended[lane] else info, lane, kept))

        started, broken = self._resetting, buffer.faulty & ~ended
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode is AutoresetMode.SAME_STEP:
            started = ended
        else:
            broken |= ended
        if started.any():
            buffer.episode[started] += self.lanes
            broken |= self._start(started, observations, info)
        self._restart(broken)

    def _start(self, lanes: np.ndarray, observations: SpaceValue, info: Info) -> np.ndarray:
        """Record the first observations of new episodes where the `bool[lane]` `lanes` is true.

        Returns `bool[lane]`, which is true where such an observation holds NaN or infinity.
        """
        numbers = np.flatnonzero(lanes)
        columns = {name: _pick(x, numbers) for name, x in self._columns(observations, info).items()}
        return np.isin(np.arange(self.lanes), self._buffer.write_starts(numbers, columns))

    def _restart(self, lanes: np.ndarray) -> None:
        """Explicitly reset the lanes where the `bool[lane]` `lanes` is true.

        A vector that cannot reset single lanes is reset whole. A lane whose first observation is
        not finite is reset again, up to `MAX_RESET_ATTEMPTS` times.
        """
        for _ in range(MAX_RESET_ATTEMPTS):
            if not lanes.any():
                return
            if self._resets_single_lanes:
                result = self.env.reset(options={"reset_mask": lanes.copy()})
            else:
                # The other lanes' episodes are cut too, which the tape takes as a time limit.
                lanes, result = np.ones(self.lanes, bool), self.env.reset()
            self._resetting = self._resetting & ~lanes
            self._buffer.episode[lanes] += self.lanes
            lanes = self._start(lanes, *result)
        problem = f"NaN or infinity from {MAX_RESET_ATTEMPTS} resets in a row"
        raise self._buffer.failure(int(lanes.argmax()), problem)

    def _columns(self, observations: SpaceValue, info: Info) -> Columns:
        """Split batched observations into one batch for each leaf, and add the masks."""
        behaviour = self.env_info.behaviour
        try:
            columns = behaviour.observation.split(observations)
            for name, column in columns.items():
                is_ragged = behaviour.observation.leaves[name].ragged
                if not is_ragged and np.shape(column)[:1] != (self.lanes,):
                    raise ValueError(f"{name} has shape {np.shape(column)}, for {self.lanes} lanes")
        except ValueError as error:
            raise EnvError(f"{self.env_info.label}: {error}") from None
        is_due = self._watches_masks and (self.has_seen_mask or self._masks.may_exist(info))
        if not (behaviour.masked or is_due):
            return columns
        masks = self._masks(observations, info)
        self.has_seen_mask |= any(mask is not None for mask in masks)
        if behaviour.masked:
            columns[MASK_KEY] = masks
        else:
            for lane, mask in enumerate(masks):
                self._buffer.note_late_mask(lane, mask)
        return columns

    def _with_finals(self, columns: Columns, ended: np.ndarray, info: Info) -> Columns:
        """Return `columns` with each ended lane's final observation and mask, taken from `info`.

        In same-step autoreset mode, `step` returns the next episode's first observation instead.
        """
        behaviour, label = self.env_info.behaviour, self.env_info.label
        if "final_obs" not in info:
            raise EnvError(f"{label} resets in the same step, but gives no 'final_obs'")
        columns = {name: list(column) for name, column in columns.items()}
        for lane in np.flatnonzero(ended).tolist():
            final = behaviour.observation.split(info["final_obs"][lane])
            if behaviour.masked and self._mask_in_observation:
                final[MASK_KEY] = info["final_obs"][lane].get(MASK_KEY)
            elif behaviour.masked:
                final[MASK_KEY] = self._masks.in_info(info.get("final_info", {}), lane)
            for name, value in final.items():
                columns[name][lane] = value
        return columns


def with_goal_rules(env: VectorEnv) -> GymEnv:
    """Return the object on which to call `compute_reward`: the vector, or one environment of it.

    For an `AsyncVectorEnv`, that environment is a new, already closed instance in this process.
    """
    inner = env.unwrapped
    env = env.env if isinstance(env, AdjustedVector) else env
    if attribute_of(env, "compute_reward") is None:
        if isinstance(inner, SyncVectorEnv):
            return inner.envs[0]
        if isinstance(inner, AsyncVectorEnv):
            # Its environments are in other processes, which any error in a call would end.
            close_all([spare := inner.env_fns[0]()])
            return spare
    return env


def _own_reward_key(env: VectorEnv, settings: EnvSettings) -> str | None:
    """The `info` key of the task's own rewards, or None if nothing changes the rewards."""
    if isinstance(env, AdjustedVector):
        return VECTOR_REWARD
    config = getattr(env.spec, "config", None) if is_envpool(env) else None
    is_clipped = getattr(config, "reward_clip", False)
    return "reward" if is_clipped and settings.scored_reward == "task" else None


def _pick(column: SpaceValue, lanes: Lanes) -> SpaceValue:
    if isinstance(lanes, slice):
        return column
    if isinstance(column, list | tuple):
        return [column[lane] for lane in lanes]
    return np.asarray(column)[lanes]
