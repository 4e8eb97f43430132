"""An environment with its normalisers switched off, and the task's own reward in its `info`."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from canter.envs.chains import Overrides, layers_of
from canter.envs.normalizers import Signal, switch_off_normalizers
from canter.envs.own_reward import (
    OWN_REWARD,
    VECTOR_REWARD,
    RewardMeter,
    may_change_reward,
    task_depth,
)
from canter.envs.settings import EnvSettings

log = logging.getLogger(__name__)


@dataclass
class Adjustments:
    """What Canter changes in one chain of wrappers."""

    overrides: Overrides = field(default_factory=Overrides)
    meter: RewardMeter | None = None
    normalized: frozenset[Signal] = frozenset()
    """The signals whose normalising wrappers are switched off."""
    has_other_units: bool = False
    """Whether the scored reward may differ from the one that a threshold was registered for."""

    @property
    def are_needed(self) -> bool:
        return bool(self.overrides) or self.has_other_units

    def plan(self, env: Any, built: Any, settings: EnvSettings) -> None:
        """`built` is the layer of `env` that `env.wrappers` are put around."""
        layers = layers_of(env)
        idle: list[Any] = []
        if not settings.keep_normalizers:
            self.normalized, idle = switch_off_normalizers(layers, self.overrides, self.normalized)
        if settings.scored_reward == "task":
            depth = task_depth(layers, built)
            changes = [x not in idle and may_change_reward(x) for x in layers[:-1]]
            self.has_other_units |= any(changes[depth:])
            if any(changes[:depth]):
                self.meter = RewardMeter(layers[depth], self.overrides)

    def reset(self, env: Any, **arguments: Any) -> Any:
        result = self.overrides.call(env, "reset", **arguments)
        if self.meter:
            self.meter.take()  # Steps that a wrapper takes in its reset belong to no episode.
        return result

    def step(self, env: Any, action: Any, key: str) -> Any:
        result = self.overrides.call(env, "step", action)
        if not self.meter:
            return result
        return *result[:-1], {**(result[-1] or {}), key: self.meter.take()}

    def observation_space(self, space: gymnasium.Space) -> gymnasium.Space:
        """Bounds that were declared for normalised values do not hold for raw ones."""
        if "observation" in self.normalized and isinstance(space, gymnasium.spaces.Box):
            return gymnasium.spaces.Box(-np.inf, np.inf, space.shape)
        return space


class Adjusted(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, adjustments: Adjustments) -> None:
        super().__init__(env)
        self.adjustments = adjustments
        self.observation_space = adjustments.observation_space(env.observation_space)

    def reset(self, **arguments: Any) -> Any:
        return self.adjustments.reset(self.env, **arguments)

    def step(self, action: Any) -> Any:
        return self.adjustments.step(self.env, action, OWN_REWARD)


class AdjustedVector(VectorWrapper):
    """`base` is the vector that holds the environments, which may stand in for `env`'s own."""

    def __init__(self, env: VectorEnv, adjustments: Adjustments, base: VectorEnv) -> None:
        super().__init__(env)
        self.adjustments, self._base = adjustments, base
        self.single_observation_space = adjustments.observation_space(env.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)

    @property
    def unwrapped(self) -> VectorEnv:
        return self._base

    def reset(self, **arguments: Any) -> Any:
        return self.adjustments.reset(self.env, **arguments)

    def step(self, actions: Any) -> Any:
        return self.adjustments.step(self.env, actions, VECTOR_REWARD)

    def render(self) -> Any:
        return self.adjustments.overrides.call(self.env, "render")

    def close(self, **arguments: Any) -> None:
        self.env.close(**arguments)
        self._base.close(**arguments)


def adjusted(env: gymnasium.Env, built: gymnasium.Env, settings: EnvSettings) -> gymnasium.Env:
    """`env` itself if its wrappers need no change. `env.wrappers` were put around `built`."""
    adjustments = Adjustments()
    adjustments.plan(env, built, settings)
    return Adjusted(env, adjustments) if adjustments.are_needed else env


def adjusted_vector(env: VectorEnv, settings: EnvSettings, *, owned: bool) -> VectorEnv:
    """The same for a vector's wrappers, and for those of the environments in it."""
    adjustments, base = Adjustments(), env.unwrapped
    lanes: Sequence[gymnasium.Env] = ()
    if isinstance(base, SyncVectorEnv):
        lanes = [adjusted(each, each, settings) for each in base.envs]
    elif isinstance(base, AsyncVectorEnv) and settings.restore:
        # Its environments are in other processes, so a spare one shows how they are wrapped.
        spares = []
        with contextlib.suppress(Exception):  # It may need a port that the first lane holds.
            spares.append(base.env_fns[0]())
            spares[0].close()
        lanes = [adjusted(spare, spare, settings) for spare in spares]
    inner = [adjustments_of(lane) for lane in lanes]
    adjustments.normalized = frozenset(signal for each in inner for signal in each.normalized)
    adjustments.has_other_units = any(each.has_other_units for each in inner)
    if any(each.overrides for each in inner):
        if isinstance(base, AsyncVectorEnv):
            original, base = base, _rebuilt(base, settings, owned=owned)
            for method in ("reset", "step", "render"):
                adjustments.overrides.set(original, method, getattr(base, method))
        else:
            adjustments.overrides.set(base, "envs", lanes)
    adjustments.plan(env, env, settings)
    return AdjustedVector(env, adjustments, base) if adjustments.are_needed else env


def adjustments_of(env: Any) -> Adjustments:
    found = (x.adjustments for x in layers_of(env) if isinstance(x, Adjusted | AdjustedVector))
    return next(found, Adjustments())


def _rebuilt(vector: AsyncVectorEnv, settings: EnvSettings, *, owned: bool) -> AsyncVectorEnv:
    log.info(
        "The AsyncVectorEnv is started again from its functions, to reach the reward or "
        "normalising wrappers in its processes. Changes made with set_attr are not carried over."
    )
    if owned:
        vector.close()
    options = ("shared_memory", "copy", "context", "daemon", "worker", "autoreset_mode")
    return AsyncVectorEnv(
        [functools.partial(_build_adjusted, build, settings) for build in vector.env_fns],
        observation_mode=vector.observation_mode,
        **{name: getattr(vector, name) for name in options},
    )


def _build_adjusted(build: Callable[[], gymnasium.Env], settings: EnvSettings) -> gymnasium.Env:
    env = build()
    return adjusted(env, env, settings)
