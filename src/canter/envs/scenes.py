"""Telling a scene from other environments, and opening it."""

from typing import Any

from canter.core.errors import SettingError, import_extra
from canter.envs.opening import refuse_settings
from canter.envs.pettingzoo import GameScene
from canter.envs.scene import Scene
from canter.envs.source import Source, is_game


def is_scene(source: Source) -> bool:
    """A factory has to be called to tell, unless that is for workers alone to do."""
    workers = source.settings.workers
    is_for_workers = isinstance(workers, int) and workers > 0
    is_known_not = source.spec is not None or (is_for_workers and not source.is_object)
    is_own = source.is_unity or (not is_known_not and is_game(source.peek()))
    if source.settings.agents and (source.is_unity or not is_own):
        raise SettingError("env.agents", "it is for PettingZoo's environments. Remove it.")
    return is_own


def scene_defaults(source: Source) -> dict[str, Any]:
    """A player is dear and an object is not copied unasked: there is one, and no evaluation."""
    is_single = source.is_unity or source.is_object
    return {"env": {"count": 1}, "evaluation": {"every": 0}} if is_single else {}


def open_scene(
    source: Source, seed: int, beside: Scene | None = None, *, is_contest: bool = False
) -> Scene:
    """With `source.settings.count` copies. One for evaluation is `beside` that for training."""
    kind = "Unity" if source.is_unity else "a PettingZoo environment"
    refuse_settings(source.settings, kind, "wrappers", "action_repeat", "max_steps")
    if not source.is_unity:
        assert beside is None or isinstance(beside, GameScene)
        return GameScene(source, seed, is_contest=is_contest, beside=beside)
    unity = import_extra("canter.envs.unity", "unity")
    ports_taken = beside.player_count if isinstance(beside, unity.UnityScene) else 0
    return unity.UnityScene(source.settings, seed, ports_taken, is_contest=is_contest)
