"""Measuring `env.offsets`: what to subtract from observations too far from zero for float32."""

import copy
from itertools import islice
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from canter.core.offsets import is_wide, offsets_for
from canter.core.spaces import Offsets, Space
from canter.envs.aliases import SpaceValue
from canter.envs.checks.independence import global_generators_kept
from canter.envs.checks.trials import on_trial, random_play
from canter.envs.describe import describe_observation
from canter.envs.errors import attempt
from canter.envs.factory import EnvFactory
from canter.envs.kinds import attribute_of, is_game, is_single, lane_spaces
from canter.envs.multiagent.pettingzoo.games import game_of
from canter.envs.multiagent.pettingzoo.trials import RandomPlayer

Samples = dict[str, np.ndarray]
"""Observed values at full precision, by the name of the observation's leaf."""

_RESETS, _STEPS = 3, 8
_SUSPECT = 1e3
"""A user's own object is stepped for measuring only if an observed element exceeds this size."""


def find_offsets(env: Any, factory: EnvFactory) -> Offsets:
    """Reset and step `env` a few times, and return the offsets that it needs, by leaf name.

    The result is empty if measuring fails. It is also empty unless `env` is a Gymnasium or a
    PettingZoo environment, since only those can return float64.
    """
    if not (is_single(env) or is_game(env) or isinstance(env, VectorEnv)):
        return {}
    with attempt("Measuring offsets"), global_generators_kept():
        space = describe_observation(_observation_space(env), factory.settings, masked=False)
        space = space.with_image_size(None)
        is_declared = any(x.is_real and is_wide(np.dtype(x.dtype)) for x in space.leaves.values())
        # Values are often float64 where the space says float32. Hardware is not reset to check.
        may_be_hardware = factory.is_object or attribute_of(env, "max_instances")
        if not is_declared and (may_be_hardware or not factory.settings.restore):
            return {}
        seen = [space.split(_first_observation(env, seed)) for seed in range(_RESETS)]
        samples = _stacked(space, seen)
        may_step = factory.settings.restore and not attribute_of(env, "max_instances")
        if may_step and _has_fixed_start(samples, _SUSPECT if factory.is_object else 0):
            samples = _stacked(space, seen + _later_observations(env, factory, space, samples))
        return offsets_for(space, samples)
    return {}


def _observation_space(env: Any) -> gymnasium.Space:
    if not is_game(env):
        return lane_spaces(env)[0]
    first, *others = map(env.observation_space, env.possible_agents)
    if any(other != first for other in others):
        raise ValueError("one set of offsets cannot serve agents with different spaces")
    return first


def _first_observation(env: Any, seed: int) -> SpaceValue:
    if is_game(env):
        return game_of(env, late_rewards=False).start(seed, None)[0].observation
    return copy.deepcopy(env.reset(seed=seed)[0])


def _stacked(space: Space, seen: list[Samples]) -> Samples:
    """Stack the observations `seen` as `[sample, *leaf.shape]`, for each fixed-size real leaf."""
    return {
        name: np.concatenate([np.array(each[name]).reshape(-1, *leaf.shape) for each in seen])
        for name, leaf in space.leaves.items()
        if leaf.is_real and not leaf.ragged
    }


def _has_fixed_start(samples: Samples, least: float) -> bool:
    """Whether some float64 element has the same value, larger than `least`, at every reset.

    Only steps can show how far such an element moves.
    """
    wide = (values for values in samples.values() if is_wide(values.dtype))
    return any(((x == x[0]).all(0) & (np.abs(x[0]) > least)).any() for x in wide)


def _later_observations(
    env: Any, factory: EnvFactory, space: Space, firsts: Samples
) -> list[Samples]:
    """The observations after each of a few steps with random allowed actions."""
    if is_game(env):
        steps = RandomPlayer(game_of(env, late_rewards=False), factory.settings).play(0)
        return [copy.deepcopy(space.split(x[0].observation)) for x in islice(steps, _STEPS)]
    # The step buffer holds float32, so it is given only the distance from the first observation.
    starts = {name: x[0].astype(np.float64) for name, x in firsts.items() if is_wide(x.dtype)}
    offsets = {name: tuple(start.ravel().tolist()) for name, start in starts.items()}
    lanes = on_trial(env, factory.with_settings(offsets=offsets))
    current = lanes.records["current"]
    return [
        {name: current[name] + starts.get(name, 0) for name in firsts}
        for _ in islice(random_play(lanes)(0), _STEPS)
    ]
