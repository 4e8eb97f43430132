"""Reading an environment's first observations at full precision, to find their offsets."""

import contextlib
import copy
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from canter.core.offsets import is_wide, offsets_for
from canter.core.spaces import Offsets
from canter.envs.describe import describe_observation
from canter.envs.games import game_of
from canter.envs.independence import global_generators_kept
from canter.envs.source import Source, attribute_of, is_game, is_single

_RESETS = 3


def find_offsets(env: Any, source: Source) -> Offsets:
    """From a few resets of a Gymnasium or PettingZoo environment. Other kinds are float32."""
    if not (is_single(env) or is_game(env) or isinstance(env, VectorEnv)):
        return {}
    # The run itself will say how an environment fails.
    with contextlib.suppress(Exception, SystemExit), global_generators_kept():
        space = describe_observation(_observation_space(env), source.settings, masked=False)
        is_declared = any(x.is_real and is_wide(np.dtype(x.dtype)) for x in space.leaves.values())
        # Many a space says float32 of float64 values. Hardware is not reset just to find that out.
        is_precious = source.is_object or attribute_of(env, "max_instances")
        if not is_declared and (is_precious or not source.settings.restore):
            return {}
        seen = [space.split(_first_observation(env, seed)) for seed in range(_RESETS)]
        samples = {
            name: np.concatenate([np.array(each[name]).reshape(-1, *leaf.shape) for each in seen])
            for name, leaf in space.leaves.items()
            if leaf.is_real and not leaf.ragged
        }
        return offsets_for(space, samples)
    return {}


def _observation_space(env: Any) -> Space:
    if not is_game(env):
        return env.observation_space if is_single(env) else env.single_observation_space
    first, *others = map(env.observation_space, env.possible_agents)
    if any(other != first for other in others):
        raise ValueError("one set of offsets cannot serve agents with different spaces")
    return first


def _first_observation(env: Any, seed: int) -> Any:
    if is_game(env):
        return game_of(env, late_rewards=False).start(seed, None)[0].observation
    return copy.deepcopy(env.reset(seed=seed)[0])
