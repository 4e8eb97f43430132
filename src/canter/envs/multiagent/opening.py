"""Telling a scene from other environments, and opening it."""

import functools
import inspect

import gymnasium

from canter.core.errors import SettingError, import_extra
from canter.envs.building import references
from canter.envs.checks.instances import findings_in_worker, needs_comparison
from canter.envs.factory import EnvFactory
from canter.envs.kinds import is_game
from canter.envs.multiagent.base import MultiAgentEnv
from canter.envs.multiagent.pettingzoo.env import PettingZooEnv
from canter.envs.settings import EnvSettings

_NOT_FOR_UNITY = {
    "wrappers": "a Unity game runs in a process of its own, and is no Python object that a wrapper "
    "could go around. Change the agent's sensors or rewards in Unity, or use env.drop and "
    "env.frame_stack.",
    "action_repeat": "in Unity the game says when each agent decides, and an exported model is "
    "asked at that pace. Raise the Decision Period of the agent's Decision Requester.",
    "max_steps": "Unity's protocol can reset only a whole player, and cannot end one agent's "
    "episode. Set the Max Step of the Agent in Unity.",
}
"""Why Unity takes none of these settings of `env`, and what to do instead."""


def is_scene(factory: EnvFactory) -> bool:
    """Whether `factory` builds a multi-agent environment: Unity, or a PettingZoo game.

    Raises a `SettingError` if `env.agents` is set for anything but a PettingZoo game.
    """
    has_game = not factory.is_unity and _builds_game(factory)
    if factory.settings.agents and not has_game:
        raise SettingError("env.agents", "it is for PettingZoo's environments. Remove it.")
    return has_game or factory.is_unity


def open_scene(
    factory: EnvFactory, seed: int, beside: MultiAgentEnv | None = None, *, is_contest: bool = False
) -> MultiAgentEnv:
    """Open a scene with `env.count` copies of the game or the Unity player.

    To open a scene for evaluation, pass the training scene as `beside`. If `is_contest` is true, as
    for self-play and matches, the scene reports who wins each game.
    """
    if not factory.is_unity:
        assert beside is None or isinstance(beside, PettingZooEnv)
        return PettingZooEnv(factory, seed, is_contest=is_contest, beside=beside)
    if factory.settings.asked_workers:
        problem = "each Unity player is already a process. Remove this, and set env.count."
        raise SettingError("env.workers", problem)
    for name, reason in _NOT_FOR_UNITY.items():
        if getattr(factory.settings, name) != EnvSettings.model_fields[name].default:
            raise SettingError(f"env.{name}", reason)
    unity = import_extra("canter.envs.multiagent.unity", "unity")
    ports_taken = beside.player_count if isinstance(beside, unity.UnityEnv) else 0
    return unity.UnityEnv(factory.settings, seed, ports_taken, is_contest=is_contest)


def _builds_game(factory: EnvFactory) -> bool:
    if factory.spec is not None or factory.backend != "gymnasium":
        return False
    if factory.is_pettingzoo_id or not factory.builds_in_workers:
        return is_game(factory.peek())
    # With a number of workers, a Gymnasium environment is never built in this process. A class
    # shows its kind, and a function is called in a worker.
    target = factory.given or references.resolve(factory.id, "env.id")
    target = target.func if isinstance(target, functools.partial) else target
    if inspect.isclass(target):
        return not issubclass(target, gymnasium.Env) and is_game(factory.peek())
    # That worker also runs the trial that `check_instances` is going to ask for in a new run.
    settings = factory.settings
    compares = settings.placement is None and needs_comparison(factory, settings.count)
    return findings_in_worker(factory, compares=compares).is_game and is_game(factory.peek())
