"""An observation's `action_mask` entry that a wrapper such as `FlattenObservation` hides."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from canter.core.masks import MASK_KEY
from canter.envs.describe import has_choices, has_mask_entry
from canter.envs.wrappers.layers import Overrides


class ObservationTap:
    """Keeps a part of the latest observation that one layer gave, from `reset` or `step`."""

    def __init__(self, layer: Any, overrides: Overrides, pick: Callable[[Any], Any]) -> None:
        self.latest: Any = None
        self._pick = pick
        for name in ("reset", "step"):
            overrides.set(layer, name, functools.partial(self._call, overrides.get(layer, name)))

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self.latest = copy.deepcopy(self._pick(result[0]))  # A wrapper may change it in place.
        return result


class HiddenMask(ObservationTap):
    """Passes the mask of a single or a vector environment on in `info`."""

    @classmethod
    def find(cls, layers: Sequence[Any], overrides: Overrides) -> Self | None:
        """None unless an inner layer observes a mask, for the actions of the outermost layer."""
        seen, actions = _spaces(layers[0])
        if has_mask_entry(seen) or not has_choices(actions):
            return None
        for layer in layers[1:]:
            seen, own_actions = _spaces(layer)
            if has_mask_entry(seen) and own_actions == actions:
                return cls(layer, overrides, lambda observation: observation[MASK_KEY])
        return None

    def added_to(self, result: Any) -> tuple[Any, ...]:
        """The result of a reset or a step, with the mask in its `info` unless one is there."""
        return *result[:-1], {MASK_KEY: self.latest, **(result[-1] or {})}


def _spaces(layer: Any) -> list[Any]:
    prefix = "single_" if hasattr(layer, "single_action_space") else ""
    return [getattr(layer, f"{prefix}{kind}_space", None) for kind in ("observation", "action")]
