"""Nested dicts whose keys remember where they were written, even after a merge or a rename."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.runs.yaml_files import KeyPath, read_yaml

Tree = Values
"""The content of a trainer file, in which a key that the user wrote is a `Key`."""


class Key(str):
    """A dict key that also holds its `place`: a file and line, or a flag."""

    place: str

    def __new__(cls, name: object, place: str = "") -> "Key":
        key = super().__new__(cls, name)
        key.place = place
        return key


def renamed(key: str, name: str) -> Key:
    """A key called `name`, with the place of `key`."""
    return Key(name, place_of(key))


def place_of(key: str) -> str:
    """Where `key` was written, or "" for a plain string."""
    return getattr(key, "place", "")


def located(key: str, problem: str) -> str:
    """An error message of the form `place: key: problem`."""
    return f"{place_of(key)}: {key}: {problem}".removeprefix(": ")


def read_tree(path: Path) -> Tree:
    """Read a YAML file, making each key a `Key` with its line."""
    content, lines = read_yaml(path)
    if not isinstance(content, dict):
        found = "is empty" if content is None else f"holds a {type(content).__name__}"
        raise UsageError(f"{path} {found}. A trainer file begins with `behaviors:`.")

    def keyed(value: object, above: KeyPath, line: int) -> Any:
        if isinstance(value, list):
            return [keyed(item, (*above, str(n)), line) for n, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        tree = {}
        for name, item in value.items():
            own = lines.get((*above, str(name)), line)  # A merged key has no line of its own.
            tree[Key(name, f"{path}, line {own}")] = keyed(item, (*above, str(name)), own)
        return tree

    return keyed(content, (), 1)


def key_at(tree: object, path: Iterable[str | int]) -> str:
    """The deepest key along `path` that has a place, or "" if none has."""
    found = ""
    for name in path:
        if isinstance(tree, list) and isinstance(name, int):
            tree = tree[name]
        elif isinstance(tree, dict) and name in tree:
            key, tree = next(key for key in tree if key == name), tree[name]
            found = key if place_of(key) else found
    return found


def overlaid(below: Tree, above: Tree, *, deep: bool = True) -> Tree:
    """Merge `above` over `below`, keeping the places of the keys that win."""
    merged = {key: value for key, value in below.items() if key not in above}
    for key, value in above.items():
        are_sections = deep and isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = overlaid(below[key], value) if are_sections else value
    return merged


def section(tree: Tree, name: str) -> Tree:
    """A shallow copy of the section `name`, or {} if it is absent or null."""
    if not isinstance(value := tree.get(name), dict | None):
        problem = "should be a section of `key: value` lines."
        raise UsageError(located(key_at(tree, [name]) or name, problem))
    return dict(value or {})
