"""Names for the values that pass between Canter and a user's environment."""

from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

from canter.core.spaces import SpaceValue as SpaceValue

# The `info` of a reset or a step, or the `options` of a reset.
Info: TypeAlias = dict[str, Any]
# What `reset` or `step` returns: the observation comes first, and `info` last.
EnvResult: TypeAlias = tuple[Any, ...]

GymEnv: TypeAlias = gymnasium.Env | VectorEnv
GymWrapper: TypeAlias = gymnasium.Wrapper | VectorWrapper
