"""Looking an id up in Gymnasium's or PettingZoo's registry, and building its environment."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)

from canter.core.errors import SettingError, UsageError, import_extra, install_hint, nearest
from canter.envs.building import references, suites
from canter.envs.building.calls import check_signature

_ARGUMENTS_OF_MAKE = ("max_episode_steps", "disable_env_checker")
_ATARI_CLASS = "ale_py.env:AtariEnv"
_EXTRA_BY_PACKAGE = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}


def unknown_id(name: str, known: list[str], registry: str) -> SettingError:
    """The error for an id that a registry lacks. It suggests the nearest of the `known` ids."""
    match = nearest(name, known)
    hint = f"Did you mean '{match}'?" if match else "Your own is named as in `file.py:make`."
    if registry == "Gymnasium" and re.fullmatch(r"[a-z][a-z\d_]*", name):
        hint += f" A task of Brax's is named as in 'brax:{name}'."
    return SettingError("env.id", f"{registry} has no environment '{name}'. {hint}")


def look_up(name: str, among: tuple[suites.Suite, ...] = suites.SUITES) -> EnvSpec | None:
    """Return the `EnvSpec` that Gymnasium registers as `name`, or None if `name` is a function's.

    An id without a version means the latest version. If the id belongs to one of the suites
    `among`, that suite is imported. Raises a `SettingError` for an unknown id.
    """
    if name.endswith(".py"):
        raise SettingError("env.id", f"say what to call in that file, as in `{name}:make`.")
    if references.split_file_reference(name):
        references.resolve(name, "env.id")
        return None
    home, _, name = name.rpartition(":")
    module = references.import_named(home, "env.id") if home else None
    if name not in gymnasium.registry and callable(getattr(module, name, None)):
        return None
    suites.register(name, among)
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


def atari_spec(name: str) -> EnvSpec | None:
    """Return the `EnvSpec` of the Atari game with the id `name`, or None for any other name.

    It imports no module but ale-py, whatever `name` refers to.
    """
    name = name.removeprefix("ale_py:")
    with contextlib.suppress(SettingError):
        spec = None if ":" in name else look_up(name, (suites.ATARI,))
        if spec and spec.entry_point == _ATARI_CLASS:
            return spec
    return None


def registered_game(name: str) -> Callable[..., object]:
    """A function that builds a registered PettingZoo game, in its parallel form if it has one."""
    zoo = import_extra("pettingzoo", "multiagent")
    if name not in zoo.aec_registry and name not in zoo.parallel_registry:
        raise unknown_id(name, [*zoo.aec_registry, *zoo.parallel_registry], "PettingZoo")
    return functools.partial(zoo.make, "parallel" if name in zoo.parallel_registry else "aec", name)


def creator_of(spec: EnvSpec) -> Callable[..., object]:
    """Return the class or function that is the entry point of `spec`, importing it if needed."""
    entry_point = spec.entry_point
    return entry_point if callable(entry_point) else load_env_creator(str(entry_point))


def make_registered(spec: EnvSpec, **kwargs: Any) -> gymnasium.Env:
    """`gymnasium.make`, with errors that name a wrong argument or the extra to install."""
    try:
        return gymnasium.make(spec, **kwargs)
    except TypeError:
        own = {name: value for name, value in kwargs.items() if name not in _ARGUMENTS_OF_MAKE}
        check_signature(creator_of(spec), spec.kwargs | own, "env.kwargs")
        raise
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        package = ".".join(str(spec.entry_point).partition(":")[0].split(".")[:3])
        extra = _EXTRA_BY_PACKAGE.get(package)
        problem = f"{extra} is not installed. {install_hint(extra)}" if extra else error
        raise UsageError(f"{spec.id} cannot be built: {problem}") from None
