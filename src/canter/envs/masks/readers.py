"""Finding and reading the action mask of one Gymnasium environment."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType

import numpy as np

from canter.core.masks import MASK_KEY
from canter.envs.aliases import GymEnv, Info, SpaceValue
from canter.envs.checks.variables import names_in
from canter.envs.describe import has_mask_entry
from canter.envs.kinds import lane_spaces
from canter.envs.wrappers.layers import is_users, layers_of

METHOD = "action_masks"
"""The name of the mask method in sb3-contrib. An attribute called `MASK_KEY` is also read."""


def info_keys(*, looks_everywhere: bool) -> tuple[str, ...]:
    """Return the keys of `info` that may hold a mask.

    `looks_everywhere` is false for `env.masks: reset`, which reads only `action_mask`.
    """
    return (MASK_KEY, METHOD) if looks_everywhere else (MASK_KEY,)


def mask_in(info: Mapping[str, SpaceValue], keys: Sequence[str]) -> SpaceValue:
    """The first mask that `info` holds under one of `keys`, or None."""
    for key in keys:
        mask = info.get(key)
        if mask is not None and (key == MASK_KEY or as_given_mask(mask) is not None):
            return mask
    return None


class MaskReader:
    """Reads the action mask of one environment, single or vector, after its reset or step.

    It tries these in order: the observation's `action_mask` key, the attribute `action_masks`,
    `info`, and the attribute `action_mask`. Each attribute may be an array or a method without
    arguments.
    """

    def __init__(self, env: GymEnv, *, reads_attribute: bool = True) -> None:
        layers = layers_of(env)
        self._info_keys = info_keys(looks_everywhere=reads_attribute)
        self._method = _MaskAttribute(layers, METHOD)
        self._attribute = _MaskAttribute(layers if reads_attribute else [], MASK_KEY)
        self._is_observed = has_mask_entry(lane_spaces(env)[0])

    @property
    def is_declared(self) -> bool:
        """Whether the observation space has a mask key, or the environment has `action_masks`."""
        return self._is_observed or self._method.exists

    def from_method(self) -> SpaceValue:
        """Return the mask from `action_masks`. None if there is none, or the observation has it."""
        return None if self._is_observed else self._method.read()

    def __call__(self, observation: SpaceValue, info: Info | None) -> SpaceValue:
        """The mask in the environment's own form, or None if it gives none now."""
        if self._is_observed:
            return observation[MASK_KEY]
        return self.beside_observation(info)

    def beside_observation(self, info: Info | None) -> SpaceValue:
        """The mask from an attribute or from `info`, or None. The observation is not consulted."""
        if (mask := self._method.read()) is None and info:
            mask = mask_in(info, self._info_keys)
        return self._attribute.read() if mask is None else mask


class MaskWatch:
    """A cheap test for whether a mask may have appeared, for each step of an unmasked task."""

    def __init__(self, readers: Sequence[MaskReader]) -> None:
        attributes = [x for reader in readers for x in (reader._method, reader._attribute)]
        self._is_certain = any(attribute.exists for attribute in attributes)
        places = (own for attribute in attributes for _, own, _ in attribute.layers)
        self._places = list({id(own): own for own in places}.values())

    def may_find(self, infos: Sequence[Info | None]) -> bool:
        """False if there is surely no mask, in these `infos` or in any reader's attributes."""
        for place in (*infos, *self._places):
            if place and (MASK_KEY in place or METHOD in place):
                return True
        return self._is_certain


class _MaskAttribute:
    """Reads the attribute or method `name` from the outermost wrapper or environment with it.

    An environment may create the attribute at any step, so every `read` looks for it again.
    """

    def __init__(self, layers: list[GymEnv], name: str) -> None:
        self._name = name
        self.layers: list[tuple[GymEnv, dict[str, object], bool]] = []
        """Each wrapper or environment that may have the attribute, with its `vars` and whether its
        class defines the attribute."""
        for layer in layers:
            own = getattr(layer, "__dict__", {})
            in_class = hasattr(type(layer), name) or (name not in own and hasattr(layer, name))
            if in_class or name in own or is_users(type(layer)):
                self.layers.append((layer, own, in_class))
        self._takes_no_arguments = True if name == METHOD else None

    @property
    def exists(self) -> bool:
        return any(in_class or self._name in own for _, own, in_class in self.layers)

    def read(self) -> SpaceValue:
        for layer, own, in_class in self.layers:
            if in_class or self._name in own:
                value = getattr(layer, self._name, None)
                if not callable(value):
                    return as_given_mask(value)
                if self._takes_no_arguments is None:
                    self._takes_no_arguments = can_call(value, 0)  # Taxi's takes a state.
                return value() if self._takes_no_arguments else None
        return None


def as_given_mask(value: object) -> SpaceValue:
    """`value`, or None if it is a scalar: a flag with a mask's name is an option, not a mask."""
    return None if np.isscalar(value) else value


def can_call(function: Callable[..., object], arguments: int) -> bool:
    """Whether the function takes this many positional arguments."""
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # Compiled code may have no signature.
        pass
    return True


def mentions_masks(env: GymEnv) -> bool:
    """Whether the code of the user's classes names a mask, which may then appear at any step."""
    layers = layers_of(env)
    for lane in getattr(layers[-1], "envs", ())[:1] if hasattr(layers[-1], "env_fns") else ():
        layers += layers_of(lane)
    codes = (code for layer in layers for code in _users_code(type(layer)))
    return any({MASK_KEY, METHOD} & set(names_in(code)) for code in codes)


@functools.cache
def attribute_names(kind: type) -> frozenset[str]:
    """Every attribute name and global name that the user's methods of a class mention."""
    return frozenset(name for code in _users_code(kind) for name in code.co_names)


def _users_code(kind: type) -> Iterator[CodeType]:
    members = (x for base in kind.__mro__ if is_users(base) for x in vars(base).values())
    return (member.__code__ for member in members if inspect.isfunction(member))
