"""Nested dicts for trainer files, whose keys record their source line for error messages.

A key keeps its source when dicts are merged, or when the key is renamed.
"""

from collections.abc import Iterable

from canter.core.errors import UsageError
from canter.core.settings import Values

Tree = Values
"""The content of a trainer file, in which a key that the user wrote is a `Key`."""


class Key(str):
    """A string key that also records where the user wrote it.

    `place` is that location, such as `ppo.yaml, line 3` or `--run-id`.
    """

    place: str

    def __new__(cls, name: object, place: str = "") -> "Key":
        key = super().__new__(cls, name)
        key.place = place
        return key


def renamed(key: str, name: str) -> Key:
    """Return a new `Key` with the text `name` and the source location of `key`."""
    return Key(name, place_of(key))


def place_of(key: str) -> str:
    """Return the file and line, or the flag, that `key` came from. A plain string has ""."""
    return getattr(key, "place", "")


def located(key: str, problem: str) -> str:
    """Format a message as `FILE, line N: key: problem`, without the location if it is unknown."""
    return f"{place_of(key)}: {key}: {problem}".removeprefix(": ")


def key_at(tree: object, path: Iterable[str | int]) -> str:
    """Follow `path` into `tree`, and return the last key on the way that has a source location.

    `path` holds dict keys and list indices. Names that `tree` lacks are skipped. Returns "" if no
    key has a location.
    """
    found = ""
    for name in path:
        if isinstance(tree, list) and isinstance(name, int):
            tree = tree[name]
        elif isinstance(tree, dict) and name in tree:
            key, tree = next(key for key in tree if key == name), tree[name]
            found = key if place_of(key) else found
    return found


def overlaid(below: Tree, above: Tree, *, deep: bool = True) -> Tree:
    """Return the two trees merged. If both have a key, `above` supplies its value and location.

    With `deep`, dicts under the same key are merged too, instead of replaced.
    """
    merged = {key: value for key, value in below.items() if key not in above}
    for key, value in above.items():
        are_sections = deep and isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = overlaid(below[key], value) if are_sections else value
    return merged


def section(tree: Tree, name: str) -> Tree:
    """Return a shallow copy of the dict `tree[name]`, or {} if that is absent or null.

    Raises a `UsageError` if the value is anything else.
    """
    if not isinstance(value := tree.get(name), dict | None):
        problem = "should be a section of `key: value` lines."
        raise UsageError(located(key_at(tree, [name]) or name, problem))
    return dict(value or {})
