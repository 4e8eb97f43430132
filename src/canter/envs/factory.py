"""Building one instance of an environment from an id, a function or a ready object."""

import functools
import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from canter.core.errors import SettingError, UsageError
from canter.core.settings import Values
from canter.envs.aliases import GymEnv
from canter.envs.building import references
from canter.envs.building.calls import call_with
from canter.envs.building.configuration import Configuration
from canter.envs.building.copies import copy_of, with_own_arguments
from canter.envs.building.registries import look_up, make_registered, registered_game
from canter.envs.building.suites import backend_named_by
from canter.envs.errors import blamed_on, refuse_old_gym
from canter.envs.kinds import attribute_of, is_brax, is_env_object, is_envpool, is_game, is_single
from canter.envs.multiagent.pettingzoo.layers import GameEnv
from canter.envs.multiagent.pettingzoo.wrappers import check_wrapper_fits, pettingzoo_wrapper
from canter.envs.settings import EnvSettings, Placement
from canter.envs.starts.episode_starts import EpisodeStarts, StateStarts, resettable
from canter.envs.wrappers.action_repeat import ActionRepeat
from canter.envs.wrappers.adjusted import adjusted, adjusted_vector
from canter.envs.wrappers.limits import StepLimit
from canter.tasks import is_built_in
from canter.unity.settings import PREFIX

if TYPE_CHECKING:
    from canter.envs.checks.trials import Findings

_PETTINGZOO = "pettingzoo:"


@dataclass(frozen=True)
class EnvFactory:
    """Builds instances of one environment, with their wrappers. It can be pickled for a worker."""

    settings: EnvSettings
    given: Any = None
    """A function or an environment object from Python, which takes the place of `settings.id`."""
    spec: EnvSpec | None = None
    """The environment's entry in Gymnasium's registry, kept since a worker's registry may lack
    it."""
    info: tuple[str, ...] | None = None
    """If None, no `info` is stored. Otherwise the numeric values in each step's `info` are stored
    for hindsight, and the tuple names further keys to store, which the first step may lack."""
    episode_starts: EpisodeStarts | None = None
    """How a curriculum's start vector is passed to the environment's `reset`."""
    spare: list[Any] = field(default_factory=list)
    """Holds the instance that `peek` has built, until `build` hands it out."""
    built: MutableMapping[int, object] = field(default_factory=weakref.WeakValueDictionary)
    """The live instances by `id`, to catch a function that returns the same instance twice."""
    configuration: Configuration = field(default_factory=Configuration)
    """Undoes the changes that building an instance makes to the user's own data."""
    placement: Placement = "unchecked"
    worker_findings: "dict[bool, Findings]" = field(default_factory=dict)
    """The cached results of `findings_in_worker`, keyed by its `compares` argument."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.settings, self.given, self.spec, self.info, self.episode_starts)

    @classmethod
    def find(cls, settings: EnvSettings, given: object = None) -> "EnvFactory":
        """Create a factory. A mistyped id or wrapper name fails here, before any work starts."""
        factory = cls(settings, given)
        with blamed_on(factory.label):
            factory._wrappers()
            is_foreign = given is not None or factory.backend != "gymnasium"
            if is_foreign or factory.id.startswith((PREFIX, _PETTINGZOO)):
                return factory
            return cls(settings, None, look_up(factory.id))

    @property
    def id(self) -> str:
        """`env.id`. Raises a `SettingError` if it is not set."""
        if self.settings.id is None:
            raise SettingError("env.id", "no environment is named. Give an id or `file.py:make`.")
        return self.settings.id

    @property
    def label(self) -> str:
        """The environment's name in messages."""
        if (given := self.given) is not None:
            env = given[0] if isinstance(given, tuple) else getattr(given, "unwrapped", given)
            return getattr(given, "__name__", None) or type(env).__name__
        parts = references.split_file_reference(self.id)
        return f"{parts[0].name}:{parts[1]}" if parts else self.id

    @property
    def backend(self) -> str:
        """`env.backend`, or if that is "gymnasium", the backend that the id implies.

        It is always "gymnasium" for a function or an object passed from Python.
        """
        if self.given is not None:
            return "gymnasium"
        is_settled = self.spec or self.settings.backend != "gymnasium"
        return self.settings.backend if is_settled else backend_named_by(self.id)

    @property
    def is_unity(self) -> bool:
        return self.given is None and self.id.startswith(PREFIX)

    @property
    def is_pettingzoo_id(self) -> bool:
        return self.given is None and self.id.startswith(_PETTINGZOO)

    @property
    def is_object(self) -> bool:
        """Whether the user gave a ready environment, which stays theirs to close.

        One of Brax's does not count. It holds no state, so it serves as any number of instances.
        """
        return is_env_object(self.given) and not is_brax(self.given)

    @property
    def builds_in_workers(self) -> bool:
        """Whether `env.workers` asks that instances be built in workers, not in this process."""
        return self.settings.asked_workers > 0 and not is_env_object(self.given)

    @property
    def has_own_wrapper(self) -> bool:
        """Whether `env.wrappers` names a wrapper that is not one of Gymnasium's."""
        return any(":" in wrapper.id for wrapper in self.settings.wrappers)

    def peek(self) -> Any:
        """Build an instance to inspect, which the next call of `build` then returns.

        Returns None for the other backends, whose adapters build their own.
        """
        if not self.spare and self.backend == "gymnasium":
            self.spare.append(self.build(fresh=False))
        return self.spare[0] if self.spare else None

    @property
    def max_instances(self) -> int | None:
        """How many instances can run at a time, or None if no limit is known.

        It is 1 if the placement is "alone", and otherwise the `max_instances` attribute of the
        instance that `peek` has built.
        """
        if self.placement == "alone":
            return 1
        most = attribute_of(self.spare[0], "max_instances") if self.spare else None
        return most if isinstance(most, int) else None

    def with_settings(self, **changes: object) -> "EnvFactory":
        """A factory with some `env` settings changed. It shares this one's `spare` instance."""
        return replace(self, settings=self.settings.model_copy(update=changes))

    def build(self, *, fresh: bool = True) -> Any:
        """Return an instance, of whichever kind the user's code builds, with its wrappers.

        For a ready object, that is a copy if `fresh` is true, and otherwise the object itself.
        """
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
                elif is_game(env):
                    env = self._with_wrappers(env)
                elif isinstance(env, gymnasium.vector.VectorEnv) and not is_envpool(env):
                    env = adjusted_vector(env, self.settings)
        needs_states = is_single(env) and isinstance(self.episode_starts, StateStarts)
        return resettable(env) if needs_states else env

    def _check_is_new(self, env: Any) -> None:
        if isinstance(env, GymEnv) or is_game(env):
            if id(env.unwrapped) in self.built:
                raise UsageError(
                    f"{self.label} returned the same environment twice. Build a new one in each "
                    "call, or pass the environment itself in place of a function."
                )
            self.built[id(env.unwrapped)] = env.unwrapped

    def _construct(self) -> object:
        settings = self.settings
        if is_env_object(self.given):
            if settings.kwargs:
                problem = "the environment is already built. Pass a factory."
                raise SettingError("env.kwargs", problem)
            return self.given
        function: Callable[..., object]
        if self.spec:
            # Canter checks every step itself, and `max_steps` replaces the registered limit.
            limit = {"max_episode_steps": -1} if settings.max_steps else {}
            function = functools.partial(
                make_registered, self.spec, disable_env_checker=True, **limit
            )
        elif self.is_pettingzoo_id:
            function = registered_game(self.id.removeprefix(_PETTINGZOO))
        else:
            function = self.given or references.resolve(self.id, "env.id")
        if not callable(function):
            raise SettingError("env.id", f"{self.label} is not a function or a class.")

        def build() -> object:
            # Hardware may be handed its connection, which must not be copied.
            own = with_own_arguments(function, copies_objects=settings.restore)
            return call_with(own, settings.kwargs, "env.kwargs", copies_objects=settings.restore)

        if not settings.check_instances:
            return build()
        return self.configuration.call(build, [self.spec or function, settings.kwargs], self.label)

    def _copy(self) -> object:
        try:
            return copy_of(self.given)
        except Exception as error:  # An attribute that cannot be copied may raise any error.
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
        env = adjusted(self._with_wrappers(env), env, settings)
        if settings.action_repeat == 1:
            return env
        return ActionRepeat(env, settings.action_repeat, heeds_masks=settings.masks != "reset")

    def _with_wrappers(self, env: "gymnasium.Env | GameEnv") -> "gymnasium.Env | GameEnv":
        """A Gymnasium environment or a PettingZoo game, inside the wrappers of `env.wrappers`."""
        for index, (wrapper, kwargs) in enumerate(self._wrappers()):
            check_wrapper_fits(wrapper, env, key := f"env.wrappers.{index}")
            env = call_with(functools.partial(wrapper, env), kwargs, key)
            if env is None:
                raise SettingError(key, "it returned None. Return the wrapped environment.")
        return env

    def _wrappers(self) -> list[tuple[Callable[..., gymnasium.Env], Values]]:
        """The class and the arguments of each of `env.wrappers`, innermost first."""
        found = []
        for index, wrapper in enumerate(self.settings.wrappers):
            key, name = f"env.wrappers.{index}", wrapper.id.removeprefix("gymnasium.wrappers.")
            if ":" not in name and name not in gymnasium.wrappers.__all__:
                name = pettingzoo_wrapper(name, key)
            reference = name if ":" in name else f"gymnasium.wrappers:{name}"
            found.append((references.resolve(reference, key), wrapper.kwargs))
        return found
