"""Adjusting a user's wrapped environment for training, without changing the user's objects.

Normalising wrappers are switched off. The task's own reward, a mask that a wrapper hides, and the
cause of an episode's end are added to `info`. The changes hold only during Canter's own calls.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from canter.envs.aliases import EnvResult, GymEnv, GymWrapper, SpaceValue
from canter.envs.masks.hidden import HiddenMask
from canter.envs.settings import EnvSettings
from canter.envs.wrappers.async_vector import Diversion, in_each_process, marked_reset
from canter.envs.wrappers.endings import ENDED_BY, EndedBy
from canter.envs.wrappers.layers import Overrides, is_users, layers_of
from canter.envs.wrappers.limits import StepLimit, reached_limits
from canter.envs.wrappers.normalizers import Normalized, switch_off_normalizers
from canter.envs.wrappers.own_reward import (
    OWN_REWARD,
    VECTOR_REWARD,
    RewardMeter,
    may_change_reward,
    registered_depth,
    task_depth,
)
from canter.envs.wrappers.probes import Signal

_FRAME_SKIPS = (wrappers.MaxAndSkipObservation, wrappers.AtariPreprocessing)
_WIDE_OBSERVATION = "canter.observation"
"""The `info` key that carries a float64 observation, which a vector's buffer would round."""


@dataclass
class Adjustments:
    """What Canter changes in the wrappers of one environment, and the calls that apply it."""

    overrides: Overrides = field(default_factory=Overrides)
    meter: RewardMeter | None = None
    hidden_mask: HiddenMask | None = None
    switched_off: Normalized = field(default_factory=Normalized)
    has_other_units: bool = False
    """Whether the scored reward may be on another scale than the registered reward threshold."""
    may_skip_frames: bool = False
    """Whether a wrapper may take several inner steps for each of its own. An episode's length then
    does not tell whether `env.max_steps` ended it."""

    @property
    def normalized(self) -> frozenset[Signal]:
        """The signals whose normalising wrappers are switched off."""
        return self.switched_off.signals

    @property
    def are_needed(self) -> bool:
        return bool(self.overrides) or self.has_other_units or self.may_skip_frames

    def plan(
        self, env: GymEnv, built: GymEnv, settings: EnvSettings, *, holds_registered: bool = False
    ) -> None:
        """Inspect the wrappers of `env`, and fill in this object with the adjustments they need.

        `built` is the environment inside `env` as it was before the `env.wrappers` setting was
        applied. `holds_registered` is true if `env` is a vector of registered environments.
        """
        layers = layers_of(env)
        idle: list[GymWrapper] = []
        if not settings.keep_normalizers:
            self.switched_off, idle = switch_off_normalizers(
                env, self.overrides, self.switched_off, may_copy=settings.restore
            )
        if settings.scored_reward == "task":
            registered = len(layers) - 1 if holds_registered else registered_depth(layers)
            depth = task_depth(layers, built, registered)
            changes = [x not in idle and may_change_reward(x) for x in layers[:-1]]
            start, stop = sorted([depth, len(changes) if registered is None else registered])
            self.has_other_units |= any(changes[start:stop])
            if any(changes[:depth]):
                self.meter = RewardMeter(layers[depth], self.overrides)
        if settings.masks != "reset":
            self.hidden_mask = HiddenMask.find(layers, self.overrides)
        self.may_skip_frames = isinstance(built, StepLimit) and any(
            isinstance(x, _FRAME_SKIPS) or is_users(type(x).step) for x in layers[:-1]
        )

    def reset(self, env: GymEnv, **arguments: object) -> EnvResult:
        """Reset `env` with the adjustments in place."""
        result = self.overrides.call(env, "reset", **arguments)
        if self.hidden_mask:
            result = self.hidden_mask.added_to(result)
        if self.meter:
            self.meter.take()  # Steps that a wrapper takes in its reset belong to no episode.
        return result

    def step(self, env: GymEnv, action: SpaceValue, key: str) -> EnvResult:
        """Step `env` with the adjustments in place. `info[key]` gets the task's own reward."""
        result = self.overrides.call(env, "step", action)
        if self.hidden_mask:
            result = self.hidden_mask.added_to(result)
        if not self.meter:
            return result
        return *result[:-1], {**(result[-1] or {}), key: self.meter.take()}

    def observation_space(self, space: gymnasium.Space) -> gymnasium.Space:
        """`space`, but unbounded if its bounds were declared for normalised observations."""
        if "observation" in self.normalized and isinstance(space, gymnasium.spaces.Box):
            dtype: type[np.floating] = np.float64 if self.switched_off.is_wide else np.float32
            return gymnasium.spaces.Box(-np.inf, np.inf, space.shape, dtype)
        return space


class Adjusted(gymnasium.Wrapper):
    """Applies `Adjustments` to one environment, and adds `ENDED_BY` to an episode's last `info`."""

    def __init__(self, env: gymnasium.Env, adjustments: Adjustments) -> None:
        super().__init__(env)
        self.adjustments = adjustments
        self.observation_space = adjustments.observation_space(env.observation_space)

    def reset(self, **arguments: object) -> EnvResult:
        return self.adjustments.reset(self.env, **arguments)

    def step(self, action: SpaceValue) -> EnvResult:
        result = self.adjustments.step(self.env, action, OWN_REWARD)
        if len(result) == 5 and (np.count_nonzero(result[2]) or np.count_nonzero(result[3])):
            return *result[:-1], {**(result[-1] or {}), ENDED_BY: self._ended_by(result[2])}
        return result

    def _ended_by(self, terminated: bool) -> EndedBy:
        meter, limits = self.adjustments.meter, reached_limits(self.env)
        if meter.terminated if meter else terminated:
            return EndedBy.TASK
        if limits:
            is_own = any(not isinstance(limit, StepLimit) for limit in limits)
            return EndedBy.TASK if is_own else EndedBy.MAX_STEPS
        return EndedBy.WRAPPER if meter and not meter.truncated else EndedBy.TASK


class _WideLane(gymnasium.Wrapper):
    """Repeats each observation in `info` as float64, which a vector's buffer would round."""

    def reset(self, **arguments: Any) -> EnvResult:
        return self._repeated(self.env.reset(**arguments))

    def step(self, action: SpaceValue) -> EnvResult:
        return self._repeated(self.env.step(action))

    def _repeated(self, result: EnvResult) -> EnvResult:
        return *result[:-1], {**result[-1], _WIDE_OBSERVATION: np.array(result[0], np.float64)}


def _with_wide_observations(
    method: Callable[..., EnvResult], *args: object, **kwargs: object
) -> EnvResult:
    """Call `reset` or `step` of a vector of `_WideLane`s, and return float64 observations."""
    observations, *rest = method(*args, **kwargs)
    observations, info = np.array(observations, np.float64), rest[-1]
    if _WIDE_OBSERVATION in info:
        lanes = info[f"_{_WIDE_OBSERVATION}"]
        observations[lanes] = info[_WIDE_OBSERVATION][lanes]
    for each in (info, info.get("final_info", {})):
        each.pop(_WIDE_OBSERVATION, None)
        each.pop(f"_{_WIDE_OBSERVATION}", None)
    return observations, *rest


class AdjustedVector(VectorWrapper):
    """Applies `Adjustments` to a vector, and sets `ENDED_BY` where a wrapper ended an episode."""

    def __init__(self, env: VectorEnv, adjustments: Adjustments) -> None:
        super().__init__(env)
        self.adjustments = adjustments
        self.single_observation_space = adjustments.observation_space(env.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    def reset(self, **arguments: object) -> EnvResult:
        return self.adjustments.reset(self.env, **arguments)

    def step(self, actions: SpaceValue) -> EnvResult:
        result = self.adjustments.step(self.env, actions, VECTOR_REWARD)
        meter, ended = self.adjustments.meter, np.logical_or(result[2], result[3])
        if meter and (early := ended & ~np.logical_or(meter.terminated, meter.truncated)).any():
            for info in (result[-1], result[-1].setdefault("final_info", {})):
                info[ENDED_BY] = np.where(early, np.array(EndedBy.WRAPPER), info.get(ENDED_BY))
                info[f"_{ENDED_BY}"] = early | info.get(f"_{ENDED_BY}", False)
        return result


def adjusted(env: gymnasium.Env, built: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    """Return `env` in an `Adjusted` wrapper, or unchanged if it needs no adjustment.

    `built` is the environment inside `env` as it was before the `env.wrappers` setting was applied.
    """
    adjustments = Adjustments()
    adjustments.plan(env, built, settings)
    return Adjusted(env, adjustments) if adjustments.are_needed else env


def adjusted_vector(env: VectorEnv, settings: EnvSettings) -> VectorEnv:
    """`env` in an `AdjustedVector` if its own wrappers or those of its lanes need adjusting."""
    adjustments, base = Adjustments(), env.unwrapped
    overrides = adjustments.overrides
    reports: list[_LaneReport] = []
    if isinstance(base, SyncVectorEnv):
        lanes = [_adjusted_lane(each, settings) for each in base.envs]
        reports = [_LaneReport.of(lane) for lane in lanes]
        if any(report.has_overrides for report in reports):
            overrides.set(base, "envs", lanes)
    elif isinstance(base, AsyncVectorEnv):
        # The other settings may hold objects that cannot be pickled.
        needed = settings.model_dump(
            include={"keep_normalizers", "scored_reward", "restore", "masks"}
        )
        reports = in_each_process(base, functools.partial(_divert, settings=EnvSettings(**needed)))
        if any(report.has_overrides for report in reports):
            overrides.set(base, "reset", functools.partial(marked_reset, base.reset))
    for report in reports:
        adjustments.switched_off |= report.switched_off
        adjustments.has_other_units |= report.has_other_units
    if _is_wide_box(adjustments, base.single_observation_space):
        for name in ("reset", "step"):
            method = functools.partial(_with_wide_observations, overrides.get(base, name))
            overrides.set(base, name, method)
    adjustments.plan(env, env, settings, holds_registered=any(x.is_registered for x in reports))
    return AdjustedVector(env, adjustments) if adjustments.are_needed else env


def adjustments_of(env: GymEnv) -> Adjustments:
    """The adjustments that `env` was wrapped with, or empty ones."""
    found = (x.adjustments for x in layers_of(env) if isinstance(x, Adjusted | AdjustedVector))
    return next(found, Adjustments())


class _LaneReport(NamedTuple):
    """A picklable summary of the `Adjustments` of one environment inside a vector."""

    switched_off: Normalized
    has_other_units: bool
    has_overrides: bool
    is_registered: bool

    @classmethod
    def of(cls, lane: gymnasium.Env) -> "_LaneReport":
        own, is_registered = adjustments_of(lane), registered_depth(layers_of(lane)) is not None
        return cls(own.switched_off, own.has_other_units, bool(own.overrides), is_registered)


def _is_wide_box(adjustments: Adjustments, space: gymnasium.Space) -> bool:
    return adjustments.switched_off.is_wide and isinstance(space, gymnasium.spaces.Box)


def _adjusted_lane(env: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    lane = adjusted(env, env, settings)
    return _WideLane(lane) if _is_wide_box(adjustments_of(lane), env.observation_space) else lane


def _divert(env: gymnasium.Env, settings: EnvSettings) -> _LaneReport:
    """Adjust an environment of an `AsyncVectorEnv`, in the environment's own process."""
    Diversion.remove_from(env)
    lane = _adjusted_lane(env, settings)
    report = _LaneReport.of(lane)
    if report.has_overrides:
        Diversion(env, lane)
    return report
