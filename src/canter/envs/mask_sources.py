"""Where a Gymnasium environment keeps its action mask, and keeping actions within that mask."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import gymnasium
import numpy as np

from canter.core.actions import ActionCodec
from canter.core.masks import MASK_KEY, as_mask, chosen_flags
from canter.envs.chains import is_users, layers_of

METHOD = "action_masks"
"""The name in sb3-contrib. An attribute called `MASK_KEY` is also read."""


class MaskReader:
    """Reads the mask of one environment, single or vector, after its reset or step.

    The first of these counts: the observation's entry, `action_masks`, the entry of `info`, and
    `action_mask`. Each of the two attributes may be an array or a method without arguments.
    """

    def __init__(self, env: Any, *, reads_attribute: bool = True) -> None:
        layers = layers_of(env)
        self._method = _Attribute(layers, METHOD)
        self._attribute = _Attribute(layers if reads_attribute else [], MASK_KEY)
        space = getattr(env, "single_observation_space", None) or env.observation_space
        self._is_observed = isinstance(space, gymnasium.spaces.Dict) and MASK_KEY in space.spaces

    @property
    def is_declared(self) -> bool:
        """Whether the environment shows that it has masks, before any reset."""
        return self._is_observed or self._method.exists

    def from_method(self) -> Any:
        """What `action_masks` gives now, or None."""
        return None if self._is_observed else self._method.read()

    def __call__(self, observation: Any, info: Mapping[str, Any] | None) -> Any:
        """The mask in the environment's own form, or None if it gives none now."""
        if self._is_observed:
            return observation[MASK_KEY]
        return self.beside_observation(info)

    def beside_observation(self, info: Mapping[str, Any] | None) -> Any:
        """The same, from the places other than the observation."""
        if (mask := self._method.read()) is None and info:
            mask = info.get(MASK_KEY)
        return self._attribute.read() if mask is None else mask


class MaskWatch:
    """A test for masks that is quick enough for every step of environments that have none."""

    def __init__(self, readers: Sequence[MaskReader]) -> None:
        attributes = [x for reader in readers for x in (reader._method, reader._attribute)]
        self._is_certain = any(attribute.exists for attribute in attributes)
        places = (own for attribute in attributes for _, own, _ in attribute.layers)
        self._places = list({id(own): own for own in places}.values())

    def may_find(self, infos: Sequence[Mapping[str, Any] | None]) -> bool:
        for place in (*infos, *self._places):
            if place and (MASK_KEY in place or METHOD in place):
                return True
        return self._is_certain


class _Attribute:
    """A mask under one name, in the outermost layer that has it. It may be set at any step."""

    def __init__(self, layers: list[Any], name: str) -> None:
        self._name = name
        self.layers: list[tuple[Any, dict[str, Any], bool]] = []
        """Each layer that may have it, its `vars`, and whether it has the name outside those."""
        for layer in layers:
            own = getattr(layer, "__dict__", {})
            in_class = hasattr(type(layer), name) or (name not in own and hasattr(layer, name))
            if in_class or name in own or is_users(type(layer)):
                self.layers.append((layer, own, in_class))
        self._takes_no_arguments = True if name == METHOD else None

    @property
    def exists(self) -> bool:
        return any(in_class or self._name in own for _, own, in_class in self.layers)

    def read(self) -> Any:
        for layer, own, in_class in self.layers:
            if in_class or self._name in own:
                value = getattr(layer, self._name, None)
                if not callable(value):
                    return as_given_mask(value)
                if self._takes_no_arguments is None:
                    self._takes_no_arguments = _takes_no_arguments(value)
                return value() if self._takes_no_arguments else None
        return None


def as_given_mask(value: Any) -> Any:
    """None for a lone flag under a mask's name, which is one of the environment's options."""
    return None if np.isscalar(value) else value


def _takes_no_arguments(function: Callable[..., Any]) -> bool:
    """Taxi's `action_mask`, for one, takes a state."""
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # Compiled code may have no signature.
        pass
    return True


def allows(mask: Any, action: Any, codec: ActionCodec) -> bool:
    """Whether a mask allows an action. Both are in the environment's own form."""
    _, (choices,) = codec.encode(codec.space.split(action), 1)
    return bool(chosen_flags(as_mask(mask, codec), choices, codec.branches).all())


def mentions_masks(env: Any) -> bool:
    """Whether the code of the user's classes names a mask, which may then appear at any step."""
    layers = layers_of(env)
    for lane in getattr(layers[-1], "envs", ())[:1] if hasattr(layers[-1], "env_fns") else ():
        layers += layers_of(lane)
    classes = {kind for layer in layers for kind in type(layer).__mro__ if is_users(kind)}
    members = (member for kind in classes for member in vars(kind).values())
    functions = (member for member in members if inspect.isfunction(member))
    return any({MASK_KEY, METHOD} & set(_names_in(each.__code__)) for each in functions)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        else:  # The keys of a dict, and the names of keyword arguments, are kept as a tuple.
            parts = constant if isinstance(constant, tuple) else (constant,)
            yield from (part for part in parts if isinstance(part, str))
