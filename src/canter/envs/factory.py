"""Building one environment from an id, a factory or an object."""

import functools
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import gymnasium
from gymnasium.envs.registration import EnvSpec

from canter.core.errors import (
    SettingError,
    UsageError,
    suggest,
)
from canter.envs.building import references
from canter.envs.building.configuration import Configuration
from canter.envs.building.registries import look_up, make_registered, registered_game
from canter.envs.copies import copy_of, own_copy, with_own_arguments
from canter.envs.errors import blamed_on, refuse_old_gym
from canter.envs.kinds import attribute_of, is_env_object, is_envpool, is_game, is_single
from canter.envs.settings import EnvSettings
from canter.envs.starts.episode_starts import EpisodeStarts, StateStarts, resettable
from canter.envs.wrappers.action_repeat import ActionRepeat
from canter.envs.wrappers.adjusted import adjusted, adjusted_vector
from canter.envs.wrappers.limits import StepLimit
from canter.tasks import is_built_in
from canter.unity.settings import PREFIX

_PETTINGZOO = "pettingzoo:"


@dataclass(frozen=True)
class EnvFactory:
    """A recipe for environments. It can be pickled, for a worker to follow."""

    settings: EnvSettings
    given: Any = None
    """A factory or an environment from Python, which takes the place of `settings.id`."""
    spec: EnvSpec | None = None
    """The registry's entry, carried along because a worker's registry may lack it."""
    info: tuple[str, ...] | None = None
    """To keep the numeric entries of `info`: those that a first step may not have."""
    episode_starts: EpisodeStarts | None = None
    spare: list[Any] = field(default_factory=list)
    """What `peek` has built, until `build` hands it out."""
    built: MutableMapping[int, Any] = field(default_factory=weakref.WeakValueDictionary)
    """By `id`, to catch a factory that hands out one instance again and again."""
    configuration: Configuration = field(default_factory=Configuration)
    """The data that the factory refers to, which each call must find unchanged."""
    placement: Literal["unchecked", "any", "unproven", "own process", "alone"] = "unchecked"
    """Where instances may run, as `check_instances` has found.

    - "unchecked": no two instances have been compared. They run where `env.workers` says.
    - "any": they need no trial, or a factory varies them. They run where `env.workers` says.
    - "unproven": they are alike and independent in this process. `env.workers: auto` uses workers
      only after `workers_agree` has shown that a worker builds the same environment.
    - "own process": they disturb each other, so each runs in a worker of its own.
    - "alone": only one instance may be used.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self.given, self.spec, self.info, self.episode_starts)

    @classmethod
    def find(cls, settings: EnvSettings, given: Any = None) -> "EnvFactory":
        """Check every name in `settings`, so that a mistyped one fails before any work starts."""
        source = cls(settings, given)
        with blamed_on(source.label):
            source._wrappers()
            if given is not None or settings.backend != "gymnasium" or source.is_unity:
                return source
            if source.id.startswith(_PETTINGZOO):
                return source
            spec = look_up(source.id)
        return cls(settings, None, spec)

    @property
    def id(self) -> str:
        if self.settings.id is None:
            raise SettingError("env.id", "no environment is named. Give an id or `file.py:make`.")
        return self.settings.id

    @property
    def label(self) -> str:
        if self.given is not None:
            return getattr(self.given, "__name__", None) or type(_unwrapped(self.given)).__name__
        parts = references.split_file_reference(self.id)
        return f"{parts[0].name}:{parts[1]}" if parts else self.id

    @property
    def is_unity(self) -> bool:
        return self.given is None and self.id.startswith(PREFIX)

    @property
    def is_object(self) -> bool:
        """Whether the user gave a ready environment, which stays theirs to close."""
        return self.given is not None and is_env_object(self.given)

    def peek(self) -> Any:
        """An environment to look at, which is the one that `build` gives next.

        None for a backend that builds its own.
        """
        if not self.spare and (self.given is not None or self.settings.backend == "gymnasium"):
            self.spare.append(self.build(fresh=False))
        return self.spare[0] if self.spare else None

    @property
    def max_instances(self) -> int | None:
        """How many can run at a time, if a check or the environment that `peek` built says so."""
        if self.placement == "alone":
            return 1
        most = attribute_of(self.spare[0], "max_instances") if self.spare else None
        return most if isinstance(most, int) else None

    def with_settings(self, **changes: Any) -> "EnvFactory":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def build(self, *, fresh: bool = True) -> Any:
        """An environment of any kind. A ready object is copied if a `fresh` one is needed."""
        is_copy = self.is_object and fresh
        if self.spare and not is_copy:
            env = self.spare.pop()
        else:
            with blamed_on(self.label):
                env = self._copy() if is_copy else self._construct()
                refuse_old_gym(env, self.label)
                self._check_is_new(env)
                if is_single(env):
                    env = self._wrap(env)
                elif isinstance(env, gymnasium.vector.VectorEnv) and not is_envpool(env):
                    env = adjusted_vector(env, self.settings)
        needs_states = is_single(env) and isinstance(self.episode_starts, StateStarts)
        return resettable(env) if needs_states else env

    def _check_is_new(self, env: Any) -> None:
        if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv) or is_game(env):
            if id(env.unwrapped) in self.built:
                raise UsageError(
                    f"{self.label} returned the same environment twice. Build a new one in each "
                    "call, or pass the environment itself in place of a function."
                )
            self.built[id(env.unwrapped)] = env.unwrapped

    def _construct(self) -> Any:
        settings = self.settings
        if self.is_object:
            if settings.kwargs:
                raise SettingError(
                    "env.kwargs", "the environment is already built. Pass a factory."
                )
            return self.given
        factory: Callable[..., Any]
        if self.spec:
            # Canter checks every step itself, and `max_steps` replaces the registered limit.
            limit = {"max_episode_steps": -1} if settings.max_steps else {}
            factory = functools.partial(
                make_registered, self.spec, disable_env_checker=True, **limit
            )
        elif self.given is None and self.id.startswith(_PETTINGZOO):
            factory = registered_game(self.id.removeprefix(_PETTINGZOO))
        else:
            factory = self.given or references.resolve(self.id, "env.id")
        if not callable(factory):
            raise SettingError("env.id", f"{self.label} is not a function or a class.")

        def build() -> Any:
            # Hardware may be handed its connection, which must not be copied.
            own = with_own_arguments(factory, of_objects=settings.restore)
            return call_with(own, settings.kwargs, "env.kwargs", of_objects=settings.restore)

        if not settings.check_instances:
            return build()
        return self.configuration.call(build, [self.spec or factory, settings.kwargs], self.label)

    def _copy(self) -> Any:
        try:
            return copy_of(self.given)
        except Exception as error:
            raise UsageError(
                f"these settings need several instances of {self.label}, and it cannot be copied "
                f"({error}). Pass a function that builds one."
            ) from None

    def _wrap(self, env: gymnasium.Env) -> gymnasium.Env:
        settings = self.settings
        if settings.max_steps:
            if is_built_in(env.spec):
                env.set_wrapper_attr("max_steps", None)
            # Innermost, where a registered limit is, so that wrappers see the episode end.
            env = StepLimit(env, settings.max_steps * settings.action_repeat)
        built = env
        for index, (wrapper, kwargs) in enumerate(self._wrappers()):
            env = call_with(functools.partial(wrapper, env), kwargs, f"env.wrappers.{index}")
        env = adjusted(env, built, settings)
        if settings.action_repeat == 1:
            return env
        return ActionRepeat(env, settings.action_repeat, heeds_masks=settings.masks != "reset")

    def _wrappers(self) -> list[tuple[Callable[..., gymnasium.Env], dict[str, Any]]]:
        found = []
        for index, wrapper in enumerate(self.settings.wrappers):
            key, name = f"env.wrappers.{index}", wrapper.id.removeprefix("gymnasium.wrappers.")
            if ":" not in name and name not in gymnasium.wrappers.__all__:
                hint = suggest(name, gymnasium.wrappers.__all__)
                raise SettingError(key, f"Gymnasium has no wrapper '{name}'. {hint}")
            reference = name if ":" in name else f"gymnasium.wrappers:{name}"
            found.append((references.resolve(reference, key), wrapper.kwargs))
        return found


def call_with(
    function: Callable[..., Any], kwargs: dict[str, Any], key: str, *, of_objects: bool = True
) -> Any:
    """Call `function` with its own copy of `kwargs`. Tells a mistake in those from its failure."""
    try:
        return function(**own_copy(kwargs, of_objects=of_objects))
    except TypeError as error:
        message = str(error).partition(" was raised from")[0]
        unexpected = [name for name in kwargs if f"keyword argument '{name}'" in message]
        missing = "required" in message and error.__traceback__.tb_next is None  # type: ignore[union-attr]
        if unexpected or missing or (kwargs and "takes no arguments" in message):
            raise SettingError(".".join([key, *unexpected]), message) from None
        raise


def _unwrapped(env: Any) -> Any:
    return env[0] if isinstance(env, tuple) else getattr(env, "unwrapped", env)
