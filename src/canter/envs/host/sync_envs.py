"""Gymnasium environments stepped one after another: in this process, or inside a worker."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import gymnasium
import numpy as np

from canter.core.masks import MASK_KEY
from canter.core.seeds import SEED_RANGE
from canter.core.spaces import Space
from canter.envs.aliases import EnvResult, Info, SpaceValue
from canter.envs.describe import describe, has_choices
from canter.envs.env_info import EnvInfo
from canter.envs.errors import blamed_on, close_all, user_traceback
from canter.envs.factory import EnvFactory
from canter.envs.final_info import Numbers, floats_in
from canter.envs.host.base import MAX_RESET_ATTEMPTS
from canter.envs.host.goal_rewards import HostGoalRewardFn
from canter.envs.host.step_buffer import (
    ALL,
    Columns,
    Lanes,
    StepBuffer,
    step_buffer_dtype,
    success_of,
)
from canter.envs.masks.readers import MaskReader, MaskWatch
from canter.envs.starts.episode_starts import EpisodeStarts
from canter.envs.step_info import layout_of
from canter.envs.wrappers.adjusted import adjustments_of
from canter.envs.wrappers.endings import ending_of
from canter.envs.wrappers.limits import in_decisions, own_limit, threshold_for
from canter.envs.wrappers.own_reward import OWN_REWARD

_RETURNED = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


class SyncEnvs:
    """`HostEnvs` for a list of single Gymnasium environments, one for each lane.

    Each episode is reset with its own seed, so a lane's future never depends on the other lanes.
    """

    replayable = True
    placement = "in process"
    step_seconds: float | None = None
    """How long one instance's step takes, if `env.workers: auto` has timed it."""

    def __init__(
        self, envs: Sequence[gymnasium.Env], factory: EnvFactory, borrowed: int = 0
    ) -> None:
        """The first `borrowed` environments are the user's own objects, and are never closed."""
        self._envs, self._borrowed = envs, borrowed
        first, settings, label = envs[0], factory.settings, factory.label
        with blamed_on(label):
            spaces = first.observation_space, first.action_space
            looks_everywhere = settings.masks != "reset"
            readers = [MaskReader(env, reads_attribute=looks_everywhere) for env in envs]
            is_discrete = has_choices(first.action_space)
            self.shows_masks_at_reset = is_discrete and _shows_masks(envs, readers[0])
        masked = self.shows_masks_at_reset or (is_discrete and settings.masks == "always")
        self._mask_readers = readers if masked or (is_discrete and looks_everywhere) else []
        self._mask_watch, self.has_seen_mask = MaskWatch(self._mask_readers), False
        self._has_meter = any(adjustments_of(env).meter for env in envs)
        adjustments = adjustments_of(first)
        behaviour = describe(*spaces, settings, masked=masked)
        spec = first.spec
        limit = own_limit(first, factory.spec if settings.max_steps else None)
        self.env_info = EnvInfo(
            behaviour,
            label,
            max_steps=settings.max_steps or (spec.max_episode_steps if spec else None) or limit,
            reward_threshold=None if adjustments.has_other_units else threshold_for(spec, limit),
            own_limit=in_decisions(limit, settings.action_repeat),
            normalized=adjustments.normalized,
        )
        self._seed = 0
        self._episode_starts: EpisodeStarts | None = None
        if factory.info is not None:
            layout = layout_of(self._sample_info(), factory.info)
            self.env_info = dataclasses.replace(self.env_info, info=layout)
        if starts := factory.episode_starts:
            self._episode_starts = starts
            self.env_info = dataclasses.replace(self.env_info, start_size=starts.size)
        self._attach_own()

    @property
    def lanes(self) -> int:
        return len(self._envs)

    def attach(self, records: np.ndarray, first_lane: int, all_lanes: int) -> None:
        """Use `records` as the step buffer: lanes `first_lane` onwards, out of `all_lanes`."""
        self.records = records
        self.buffer = StepBuffer(records, self.env_info, first_lane)
        self._all_lanes = all_lanes

    def reset(self, seed: int) -> None:
        self._seed = seed
        self.take_final_infos()
        self._start(np.arange(self.lanes))

    def step(self) -> None:
        buffer = self.buffer
        lanes: Lanes = np.flatnonzero(~buffer.idle) if np.count_nonzero(buffer.idle) else ALL
        numbers = range(self.lanes) if isinstance(lanes, slice) else lanes.tolist()
        if not numbers:
            buffer.decided[:] = buffer.faulty[:] = buffer.last[:] = False
            return
        actions, results = self._actions(), []
        try:
            for lane in numbers:
                results.append(self._envs[lane].step(actions[lane]))
        except (Exception, SystemExit) as error:
            buffer.age[lane] += 1
            raise buffer.failure(lane, f"step() raised\n{user_traceback(error)}") from error
        self._check_arity(numbers, results, "step")
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        columns = self._columns(numbers, observations, infos)
        buffer.write_outcomes(lanes, columns, rewards, terminated, truncated)
        if self._has_meter:
            own = [(x or {}).get(OWN_REWARD, paid) for x, paid in zip(infos, rewards, strict=True)]
            buffer.write_own_rewards(lanes, own)
        if self.env_info.info:
            for lane, info in zip(numbers, infos, strict=True):
                buffer.write_info(lane, info or {})
        (ended,) = (buffer.last | buffer.faulty).nonzero()
        if len(ended):
            for lane in ended.tolist():
                info = infos[numbers.index(lane)] or {}
                buffer.success[lane], buffer.ended_by[lane] = success_of(info), ending_of(info)
                buffer.write_final_info(lane, floats_in(info))
                buffer.episode[lane] += self._all_lanes
            self._restart(ended)

    def take_final_infos(self) -> dict[int, Numbers]:
        return self.buffer.take_final_infos()

    def refresh_masks(self) -> None:
        """Call each lane's `action_masks` again, in case another instance has changed the mask."""
        for lane, reader in enumerate(self._mask_readers):
            if (mask := reader.from_method()) is not None:
                self.buffer.write_masks(np.array([lane]), [mask])

    def close(self) -> None:
        close_all(self._envs[self._borrowed :])

    @functools.cached_property
    def goal_reward_fn(self) -> HostGoalRewardFn:
        return HostGoalRewardFn(self._envs[0], self.env_info)

    def _attach_own(self) -> None:
        self.attach(np.zeros(self.lanes, step_buffer_dtype(self.env_info)), 0, self.lanes)

    def _sample_info(self) -> Info:
        """Reset, take one step with a default action, and return the first lane's `info`.

        All lanes are stepped, so that no result depends on how lanes are split over workers.
        """
        self._attach_own()
        self.reset(0)
        self.buffer.choose()
        with blamed_on(self.env_info.label):
            results = [env.step(a) for env, a in zip(self._envs, self._actions(), strict=True)]
            return dict(results[0][-1] or {})

    def _restart(self, lanes: np.ndarray) -> None:
        """Reset the lanes whose episodes have just ended."""
        self._start(lanes)

    def _actions(self) -> Sequence[SpaceValue]:
        return native_actions(self.env_info.behaviour.action, self.buffer.actions())

    def _start(self, lanes: np.ndarray) -> None:
        buffer = self.buffer
        for _ in range(MAX_RESET_ATTEMPTS):
            numbers = lanes.tolist()
            results = [self._reset_one(lane) for lane in numbers]
            self._check_arity(numbers, results, "reset")
            lanes = buffer.write_starts(lanes, self._columns(numbers, *zip(*results, strict=True)))
            if not len(lanes):
                return
            buffer.episode[lanes] += self._all_lanes
        raise buffer.failure(lanes[0], f"NaN or infinity from {MAX_RESET_ATTEMPTS} resets in a row")

    def _reset_one(self, lane: int) -> EnvResult:
        self.buffer.age[lane] = 0
        seed = (self._seed + int(self.buffer.episode[lane])) % SEED_RANGE
        try:
            if self._episode_starts:
                options = self._episode_starts.options(self.buffer.episode_start[lane])
                return self._envs[lane].reset(seed=seed, options=options)
            return self._envs[lane].reset(seed=seed)
        except (Exception, SystemExit) as error:
            raise self.buffer.failure(lane, f"reset() raised\n{user_traceback(error)}") from error

    def _check_arity(self, lanes: Sequence[int], results: list[EnvResult], call: str) -> None:
        names = _RETURNED[call]
        for lane, result in zip(lanes, results, strict=True):
            if not isinstance(result, (tuple, list)) or len(result) != len(names):
                raise self.buffer.failure(lane, f"{call}() should return ({', '.join(names)})")

    def _columns(
        self, lanes: Sequence[int], observations: Sequence[SpaceValue], infos: Sequence[Info]
    ) -> Columns:
        """Regroup the observations and masks of `lanes` by leaf, as `Columns`.

        If the behaviour has no masks, a mask that appears anyway is recorded in the step buffer.
        """
        space = self.env_info.behaviour.observation
        masked = self.env_info.behaviour.masked
        is_watching = self._mask_readers and not masked
        if is_watching and (self.has_seen_mask or self._mask_watch.may_find(infos)):
            for lane, observation, info in zip(lanes, observations, infos, strict=True):
                self.buffer.note_late_mask(lane, self._mask(lane, observation, info))
        if space.name in space.leaves and not masked:
            return {space.name: observations}
        rows = []
        for lane, observation, info in zip(lanes, observations, infos, strict=True):
            try:
                rows.append(space.split(observation))
            except ValueError as error:
                raise self.buffer.failure(lane, error) from None
            if masked:
                rows[-1][MASK_KEY] = self._mask(lane, observation, info)
        return {name: [row[name] for row in rows] for name in rows[0]}

    def _mask(self, lane: int, observation: SpaceValue, info: Info) -> SpaceValue:
        try:
            mask = self._mask_readers[lane](observation, info)
        except Exception as error:
            problem = f"reading the action mask raised\n{user_traceback(error)}"
            raise self.buffer.failure(lane, problem) from error
        self.has_seen_mask |= mask is not None
        return mask


def native_actions(space: Space, batches: Mapping[str, np.ndarray]) -> Sequence[SpaceValue]:
    """Turn one batch for each leaf of `space` into a list of actions in the environment's form."""
    parts = {}
    for name, leaf in space.leaves.items():
        batch = batches[name]
        # Iterating gives NumPy scalars, which suit Discrete; a Box wants arrays even then.
        is_scalar_box = leaf.kind == "box" and not leaf.shape
        parts[name] = [np.array(value) for value in batch] if is_scalar_box else list(batch)
    if space.name in parts:
        return parts[space.name]
    return [
        space.join(dict(zip(parts, own, strict=True))) for own in zip(*parts.values(), strict=True)
    ]


def _shows_masks(envs: Sequence[gymnasium.Env], read_mask: MaskReader) -> bool:
    """Whether the environment declares action masks, or returns one from its first reset.

    Unless masks are declared, this resets all of `envs`.
    """
    if read_mask.is_declared:
        return True
    # All are reset, not just one, so that no result depends on how lanes are split over workers.
    result = [env.reset(seed=0) for env in envs][0]  # noqa: RUF015
    if not (isinstance(result, tuple) and isinstance(result[-1], dict)):
        return False
    return MASK_KEY in result[-1] or read_mask(result[0], result[-1]) is not None
