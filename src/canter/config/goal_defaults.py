"""Recognising a goal environment, which by default gets a replay learner and hindsight."""

from typing import Any

import gymnasium

from canter.config.layers import GOAL_LEARNER, SettingLayers, Values
from canter.core.behaviour import Behaviour
from canter.core.errors import CanterError, SettingError
from canter.core.goals import ACHIEVED, DESIRED, Goals, check_has_goals
from canter.envs.describe import describe, has_mask_entry
from canter.envs.errors import blamed_on
from canter.envs.factory import EnvFactory
from canter.envs.host.vector import with_goal_rules
from canter.envs.kinds import attribute_of
from canter.learners.kinds import keeps_replay


def goal_defaults(layers: SettingLayers, defaults: Values, factory: EnvFactory) -> Values:
    """Nothing for any other environment, or a `SettingError` if hindsight was asked of it."""
    kind = layers.get("learner.kind") or defaults.get("learner", {}).get("kind")
    if kind and (layers.get("hindsight.strategy") == "none" or not keeps_replay(kind)):
        return {}
    try:
        behaviour = _goal_behaviour(factory)
    except CanterError:
        raise
    except ValueError as error:
        if layers.asks_for_hindsight:
            raise SettingError(
                "hindsight",
                f"{factory.label} has no goals: {error}. Hindsight needs a Dict observation with "
                f"{ACHIEVED} and {DESIRED}, and a compute_reward method. Remove this setting.",
            ) from None
        return {}
    if not kind and behaviour.codec.unbounded and not layers.asks_for_hindsight:
        return {}  # No replay learner can take such actions.
    learner = kind or (GOAL_LEARNER if behaviour.codec.continuous else "dqn")
    return {"learner": {"kind": learner}, "hindsight": {}}


def _goal_behaviour(factory: EnvFactory) -> Behaviour:
    """Raises a `ValueError` that says why the environment has no goals."""
    env: Any = factory.peek()
    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    with blamed_on(factory.label):
        prefix = "single_" * is_vector
        observation: Any = getattr(env, f"{prefix}observation_space", None)
    entries = observation.spaces if isinstance(observation, gymnasium.spaces.Dict) else {}
    check_has_goals(entries)
    if attribute_of(with_goal_rules(env) if is_vector else env, "compute_reward") is None:
        raise ValueError("it has no compute_reward method")
    action = getattr(env, f"{prefix}action_space")
    behaviour = describe(observation, action, factory.settings, masked=has_mask_entry(observation))
    Goals.of(behaviour.observation)
    return behaviour
