"""Finding a PettingZoo game's action masks outside the agents' observations and `info`s."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from canter.core.errors import UsageError
from canter.core.masks import MASK_KEY
from canter.envs.aliases import SpaceValue
from canter.envs.describe import action_codec, has_mask_entry
from canter.envs.kinds import is_kind
from canter.envs.masks.hidden import ObservationTap
from canter.envs.masks.readers import METHOD, as_given_mask, attribute_names, can_call
from canter.envs.multiagent.pettingzoo.layers import GameEnv, is_parallel
from canter.envs.wrappers.layers import Overrides

MaskOf = Callable[[Hashable], object]
"""Returns an agent's current mask, in the game's own form, or None if it has no mask."""


def find_masks(layers: Sequence[GameEnv], overrides: Overrides) -> MaskOf | None:
    """Return a function from an agent to its current action mask, or None if none is needed.

    `layers` are the game's wrappers, outermost first, and then the game. The function reads an
    `action_masks` or `action_mask` method or attribute of any of them, or else a mask in an inner
    observation that an outer wrapper removes. Reading such an observation may add to `overrides`.

    Returns None if there is no such source, or if every agent's observation already has a mask.
    """
    agents = list(getattr(layers[0], "possible_agents", ()))
    if agents and all(has_mask_entry(layers[0].observation_space(x)) for x in agents):
        return None
    acts_at_once = any(is_kind(layer, "aec_to_parallel_wrapper") for layer in layers)
    sources: list[MaskOf] = [
        _Attribute(layer, name, acts_at_once)
        for name in (METHOD, MASK_KEY)
        for layer in layers
        if _has_own(layer, name) or name in attribute_names(layer.__class__)
    ]
    hidden = (x for x in layers[1:] if any(_observes_mask(x, layers[0], y) for y in agents))
    if (layer := next(hidden, None)) is not None:
        sources.append(_observed(layer, overrides))
    return functools.partial(_first_mask, sources) if sources else None


class _Attribute:
    """A `MaskOf` that reads the attribute or method `name` of one wrapper or game, `layer`."""

    def __init__(self, layer: GameEnv, name: str, acts_at_once: bool) -> None:
        self._layer, self._name, self._acts_at_once = layer, name, acts_at_once
        self._is_parallel = is_parallel(layer)
        self._arguments: int | None = None
        self._choices = functools.cache(lambda x: sum(action_codec(layer.action_space(x)).branches))

    def __call__(self, agent: Hashable) -> object:
        layer, name = self._layer, self._name
        value = getattr(layer, name, None) if _has_own(layer, name) else None
        if callable(value):
            if self._arguments is None:
                self._arguments = next((n for n in (0, 1) if can_call(value, n)), -1)
            if self._arguments:
                return value(agent) if self._arguments == 1 else None
            value = value()
        return None if as_given_mask(value) is None else self._share_of(agent, value)

    def _share_of(self, agent: Hashable, value: SpaceValue) -> object:
        """Return the agent's mask from `value`, or None if `value` has no mask for the agent.

        `value` is a dict by agent, an array with one mask for each agent, or a single mask. In a
        turn-based game, a single mask belongs to the agent whose turn it is. Asking for another
        agent's then raises a `UsageError` if `aec_to_parallel` makes all agents act at once.
        """
        layer = self._layer
        everyone = list(getattr(layer, "possible_agents", None) or layer.agents)
        if isinstance(value, Mapping):
            if not value or any(key in everyone for key in value):
                return value.get(agent)
        elif len(value) and np.ndim(value[0]) == 1 and len(value[0]) == self._choices(agent):
            for agents in (everyone, list(layer.agents)):
                if len(value) == len(agents) and agent in agents:
                    return value[agents.index(agent)]
        if self._is_parallel or agent == layer.agent_selection:
            return value
        if self._acts_at_once:
            raise UsageError(
                f"{type(layer).__name__}.{self._name} gives only the mask of the agent whose turn "
                "it is, but aec_to_parallel makes all agents act at once. Leave out the "
                "conversion, or let the method take the agent."
            )
        return None


def _has_own(layer: GameEnv, name: str) -> bool:
    """Whether this wrapper or game itself has the attribute. `hasattr` would search inner ones."""
    return name in vars(layer) or hasattr(type(layer), name)


def _observes_mask(layer: GameEnv, outermost: GameEnv, agent: Hashable) -> bool:
    return (
        agent in getattr(layer, "possible_agents", ())
        and has_mask_entry(layer.observation_space(agent))
        and layer.action_space(agent) == outermost.action_space(agent)
    )


def _observed(layer: GameEnv, overrides: Overrides) -> MaskOf:
    """Return a `MaskOf` that reads the mask in the observations of an inner wrapper or game."""
    if not is_parallel(layer):
        return lambda agent: _mask_entry(layer.observe(agent))
    tap = ObservationTap(layer, overrides, lambda x: {k: _mask_entry(x[k]) for k in x})
    return lambda agent: (tap.latest or {}).get(agent)


def _mask_entry(observation: object) -> object:
    return observation.get(MASK_KEY) if isinstance(observation, Mapping) else None


def _first_mask(sources: Sequence[MaskOf], agent: Hashable) -> object:
    return next((mask for source in sources if (mask := source(agent)) is not None), None)
