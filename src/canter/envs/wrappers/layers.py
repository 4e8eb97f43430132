"""Looking through the wrappers around a Gymnasium environment, and overriding their methods."""

from typing import Any

import gymnasium

_ABSENT = object()


def layers_of(env: Any) -> list[Any]:
    """The wrappers of a single or a vector environment, outermost first, then the environment."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def is_users(code: Any) -> bool:
    """Whether this class or function is neither Gymnasium's nor Canter's."""
    return not str(getattr(code, "__module__", "")).startswith(("gymnasium.", "canter."))


class Overrides:
    """Attributes that some objects have only while Canter calls them.

    So a user's own environment object is the same after a run as before, however the run ends.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], tuple[dict[str, Any], str, Any, Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, owner: object, name: str) -> Any:
        """The attribute as a `call` would find it."""
        entry = self._entries.get((id(owner), name))
        return entry[2] if entry else getattr(owner, name)

    def set(self, owner: object, name: str, value: Any) -> None:
        self._entries[id(owner), name] = vars(owner), name, value, vars(owner).get(name, _ABSENT)

    def call(self, owner: object, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method with all overrides in place."""
        entries = self._entries.values()
        for attributes, name, value, _ in entries:
            attributes[name] = value
        try:
            return getattr(owner, method)(*args, **kwargs)
        finally:
            for attributes, name, _, original in entries:
                if original is _ABSENT:
                    del attributes[name]
                else:
                    attributes[name] = original
