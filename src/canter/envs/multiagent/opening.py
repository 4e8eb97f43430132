"""Telling a scene from other environments, and opening it."""

from typing import Any

from canter.core.errors import SettingError, import_extra
from canter.envs.factory import EnvFactory
from canter.envs.kinds import is_game
from canter.envs.multiagent.base import MultiAgentEnv
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.envs.opening import refuse_settings


def is_scene(factory: EnvFactory) -> bool:
    """A factory has to be called to tell, unless that is for workers alone to do."""
    workers = factory.settings.workers
    is_for_workers = isinstance(workers, int) and workers > 0
    is_known_not = factory.spec is not None or (is_for_workers and not factory.is_object)
    is_own = factory.is_unity or (not is_known_not and is_game(factory.peek()))
    if factory.settings.agents and (factory.is_unity or not is_own):
        raise SettingError("env.agents", "it is for PettingZoo's environments. Remove it.")
    return is_own


def scene_defaults(factory: EnvFactory) -> dict[str, Any]:
    """A player is dear and an object is not copied unasked: there is one, and no evaluation."""
    is_single = factory.is_unity or factory.is_object
    return {"env": {"count": 1}, "evaluation": {"every": 0}} if is_single else {}


def open_scene(
    factory: EnvFactory, seed: int, beside: MultiAgentEnv | None = None, *, is_contest: bool = False
) -> MultiAgentEnv:
    """With `factory.settings.count` copies. One for evaluation is `beside` that for training."""
    kind = "Unity" if factory.is_unity else "a PettingZoo environment"
    refuse_settings(factory.settings, kind, "wrappers", "action_repeat", "max_steps")
    if not factory.is_unity:
        assert beside is None or isinstance(beside, PettingZooEnv)
        return PettingZooEnv(factory, seed, is_contest=is_contest, beside=beside)
    unity = import_extra("canter.envs.multiagent.unity", "unity")
    ports_taken = beside.player_count if isinstance(beside, unity.UnityScene) else 0
    return unity.UnityScene(factory.settings, seed, ports_taken, is_contest=is_contest)
