"""Recovering an observation's `action_mask` that a wrapper such as `FlattenObservation` hides."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Self

from canter.core.masks import MASK_KEY
from canter.envs.aliases import EnvResult, GymEnv, SpaceValue
from canter.envs.describe import has_choices, has_mask_entry
from canter.envs.kinds import lane_spaces
from canter.envs.wrappers.layers import Overrides


class ObservationTap:
    """Intercepts `reset` and `step` of one wrapper or environment, `layer`, to read observations.

    `latest` holds a copy of `pick(observation)` from the most recent call, or None before the
    first.
    """

    def __init__(
        self, layer: object, overrides: Overrides, pick: Callable[[SpaceValue], object]
    ) -> None:
        self.latest: SpaceValue = None
        self._pick = pick
        for name in ("reset", "step"):
            overrides.set(layer, name, functools.partial(self._call, overrides.get(layer, name)))

    def _call(self, method: Callable[..., EnvResult], *args: object, **kwargs: object) -> EnvResult:
        result = method(*args, **kwargs)
        self.latest = copy.deepcopy(self._pick(result[0]))  # A wrapper may change it in place.
        return result


class HiddenMask(ObservationTap):
    """Reads the mask from an inner environment's observation, to add it to the outermost `info`."""

    @classmethod
    def find(cls, layers: Sequence[GymEnv], overrides: Overrides) -> Self | None:
        """Return a `HiddenMask` on the first inner wrapper or environment that observes a mask.

        `layers` is the result of `layers_of`. The inner action space must equal the outermost one.
        Returns None if no such mask exists, if the outermost observation already has a mask, or if
        no action is discrete.
        """
        seen, actions = lane_spaces(layers[0])
        if has_mask_entry(seen) or not has_choices(actions):
            return None
        for layer in layers[1:]:
            seen, own_actions = lane_spaces(layer)
            if has_mask_entry(seen) and own_actions == actions:
                return cls(layer, overrides, lambda observation: observation[MASK_KEY])
        return None

    def added_to(self, result: EnvResult) -> EnvResult:
        """The result of a reset or a step, with the mask in its `info` unless one is there."""
        return *result[:-1], {MASK_KEY: self.latest, **(result[-1] or {})}
