"""Looking an id up in Gymnasium's or PettingZoo's registry, and making what it names."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from canter.core.errors import SettingError, UsageError, import_extra, install_hint, nearest
from canter.envs.building import references

_EXTRA_BY_PACKAGE = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}


def unknown_id(name: str, known: list[str], registry: str) -> SettingError:
    match = nearest(name, known)
    hint = f"Did you mean '{match}'?" if match else "Your own is named as in `file.py:make`."
    return SettingError("env.id", f"{registry} has no environment '{name}'. {hint}")


def look_up(name: str) -> EnvSpec | None:
    """The registry's entry for `name`, or None if it names a factory."""
    if name.endswith(".py"):
        raise SettingError("env.id", f"say what to call in that file, as in `{name}:make`.")
    if references.split_file_reference(name):
        references.resolve(name, "env.id")
        return None
    home, _, name = name.rpartition(":")
    module = references.import_named(home, "env.id") if home else None
    if name not in gymnasium.registry and callable(getattr(module, name, None)):
        return None
    if name not in gymnasium.registry:
        try:
            namespace, base, version = parse_env_id(name)
        except gymnasium.error.Error:
            raise unknown_id(name, list(gymnasium.registry), "Gymnasium") from None
        latest = get_env_id(namespace, base, find_highest_version(namespace, base))
        if version is not None or latest not in gymnasium.registry:
            known = [latest] if latest in gymnasium.registry else list(gymnasium.registry)
            raise unknown_id(name, known, "Gymnasium")
        name = latest
    return gymnasium.registry[name]


def registered_game(name: str) -> Callable[..., Any]:
    """Its parallel form where it has one, in which all agents are asked at once."""
    zoo = import_extra("pettingzoo", "multiagent")
    if name not in zoo.aec_registry and name not in zoo.parallel_registry:
        raise unknown_id(name, [*zoo.aec_registry, *zoo.parallel_registry], "PettingZoo")
    return functools.partial(zoo.make, "parallel" if name in zoo.parallel_registry else "aec", name)


def make_registered(spec: EnvSpec, **kwargs: Any) -> gymnasium.Env:
    try:
        return gymnasium.make(spec, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        package = ".".join(str(spec.entry_point).partition(":")[0].split(".")[:3])
        extra = _EXTRA_BY_PACKAGE.get(package)
        problem = f"{extra} is not installed. {install_hint(extra)}" if extra else error
        raise UsageError(f"{spec.id} cannot be built: {problem}") from None
