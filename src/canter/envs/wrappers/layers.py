"""Listing the wrappers around a Gymnasium environment, and overriding their methods."""

from typing import Any

from canter.envs.aliases import GymEnv, GymWrapper

_ABSENT = object()


def wrappers_of(env: GymEnv) -> list[GymWrapper]:
    """The wrappers of a single or a vector environment, outermost first."""
    wrappers = []
    while isinstance(env, GymWrapper):
        wrappers.append(env)
        env = env.env
    return wrappers


def layers_of(env: GymEnv) -> list[GymEnv]:
    """Return `env` and each wrapper inside it, outermost first, ending with the unwrapped one."""
    return [env, *(wrapper.env for wrapper in wrappers_of(env))]


def is_users(code: object) -> bool:
    """Whether this class or function is neither Gymnasium's nor Canter's."""
    return not str(getattr(code, "__module__", "")).startswith(("gymnasium.", "canter."))


class Overrides:
    """Attributes, usually methods, that are replaced only for the duration of each `call`.

    So a user's own environment object is the same after a run as before, however the run ends.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], tuple[dict[str, object], str, object, object]] = {}
        """By owner and name: the owner's `vars`, the name, the override and the original."""

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, owner: object, name: str) -> Any:
        """The override of `owner`'s attribute if there is one, and otherwise the attribute."""
        entry = self._entries.get((id(owner), name))
        return entry[2] if entry else getattr(owner, name)

    def set(self, owner: object, name: str, value: object) -> None:
        """Override an attribute of `owner` in every later `call`."""
        self._entries[id(owner), name] = vars(owner), name, value, vars(owner).get(name, _ABSENT)

    def call(self, owner: object, method: str, *args: object, **kwargs: object) -> Any:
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
