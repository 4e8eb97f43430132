"""Keys that remember where they were written, however they are then moved, merged or renamed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from canter.core.errors import UsageError
from canter.runs.yaml_files import KeyPath, read_yaml

Tree = dict[str, Any]


class Key(str):
    place: str

    def __new__(cls, name: object, place: str = "") -> "Key":
        key = super().__new__(cls, name)
        key.place = place
        return key


def renamed(key: str, name: str) -> Key:
    return Key(name, place_of(key))


def place_of(key: str) -> str:
    return getattr(key, "place", "")


def located(key: str, problem: str) -> str:
    return f"{place_of(key)}: {key}: {problem}".removeprefix(": ")


def read_tree(path: Path) -> Tree:
    content, lines = read_yaml(path)
    if not isinstance(content, dict):
        found = "is empty" if content is None else f"holds a {type(content).__name__}"
        raise UsageError(f"{path} {found}. A trainer file begins with `behaviors:`.")

    def keyed(value: Any, above: KeyPath, line: int) -> Any:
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


def key_at(tree: Any, path: Iterable[str | int]) -> str:
    """The last key on this path that was written, or else nothing."""
    found = ""
    for name in path:
        if isinstance(tree, list) and isinstance(name, int):
            tree = tree[name]
        elif isinstance(tree, dict) and name in tree:
            key, tree = next(key for key in tree if key == name), tree[name]
            found = key if place_of(key) else found
    return found


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any], *, deep: bool = True) -> Tree:
    merged = {key: value for key, value in below.items() if key not in above}
    for key, value in above.items():
        are_sections = deep and isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = overlaid(below[key], value) if are_sections else value
    return merged


def section(tree: Mapping[str, Any], name: str) -> Tree:
    """A copy of one, which is empty if it is absent."""
    if not isinstance(value := tree.get(name), dict | None):
        problem = "should be a section of `key: value` lines."
        raise UsageError(located(key_at(tree, [name]) or name, problem))
    return dict(value or {})
