"""Chooses one of the animations in a glTF or FBX file, and the character that performs it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from canter.core.errors import UsageError, canonical
from canter.motion.clips.settings import ClipSettings
from canter.motion.reading.armatures import find_skeletons
from canter.motion.reading.nodes import NodeTree

_MOST_LISTED = 200


class Take(NamedTuple):
    """What one of a file's animations does, which is known before it is sampled."""

    name: str
    """Empty if it has none."""
    keyed: set[int]
    """The nodes whose translation, rotation or scale has keys."""
    moving: set[int]
    """Those of `keyed` whose keys differ."""


class Choice(NamedTuple):
    take: int
    """An index into the file's animations."""
    name: str
    """The value of the setting `animation` that selects it."""
    nodes: list[int]
    """The skeleton's nodes, with parents first."""


def choose(tree: NodeTree, takes: Sequence[Take], settings: ClipSettings) -> Choice:
    """The take and the skeleton that `settings` name, or else the only ones that move."""
    file = tree.file
    tree.check()
    found = find_skeletons(tree, {node for take in takes for node in take.keyed})
    if not found:
        lacking = "no skeleton" if takes else "no skeleton and no animation"
        raise UsageError(f"{file} has {lacking}. Export a rigged character with its armature.")
    if not takes:
        raise UsageError(f"{file} has no animation. Export it with its animation included.")
    skeletons = dict(zip(_distinct(_character_names(tree, found)), found, strict=True))
    if settings.character is not None:
        name = _named(file, "character", settings.character, list(skeletons))
        skeletons = {name: skeletons[name]}
    names = _distinct(take.name for take in takes)
    if settings.animation is not None:
        name = _named(file, "animation", settings.animation, names)
    else:
        name = _only_moving(file, dict(zip(names, takes, strict=True)), skeletons.values())
    take = takes[index := names.index(name)]
    for nodes in (take.moving, take.keyed):
        if performers := [x for x, joints in skeletons.items() if not nodes.isdisjoint(joints)]:
            return Choice(index, name, skeletons[_only(file, "character", performers)])
    raise UsageError(
        f"{file}: the animation '{name}' has no keys for the skeleton of {_listed(skeletons)}. "
        f"The file's animations are {_listed(names)}."
    )


def _only_moving(file: Path, takes: dict[str, Take], skeletons: Iterable[list[int]]) -> str:
    joints = {node for nodes in skeletons for node in nodes}
    if moving := [name for name, take in takes.items() if not take.moving.isdisjoint(joints)]:
        return _only(file, "animation", moving)
    raise UsageError(
        f"{file} has no animation of its skeleton: no joint moves in {_listed(takes)}. Export it "
        "with its animation baked onto the bones."
    )


def _only(file: Path, setting: str, names: list[str]) -> str:
    if len(names) > 1:
        raise UsageError(
            f"{file} has {len(names):,} {setting}s: {_listed(names)}. Name one in the clip's "
            f"settings, as in `{{path: {file.name}, {setting}: NAME}}`, or try it out with "
            f"`canter inspect --set {setting}=NAME`."
        )
    return names[0]


def _named(file: Path, setting: str, wanted: str, names: list[str]) -> str:
    if (name := canonical(wanted, names)) not in names:
        raise UsageError(f"{file} has no {setting} '{wanted}'. Choose from: {_listed(names)}.")
    return name


def _character_names(tree: NodeTree, skeletons: list[list[int]]) -> list[str]:
    """For each skeleton, the name of the highest node that holds it and no other."""
    paths = [[*tree.above(nodes[0]), nodes[0]] for nodes in skeletons]
    held = Counter(node for path in paths for node in path)
    return [tree.names[next((x for x in path if held[x] == 1), path[-1])] for path in paths]


def _distinct(names: Iterable[str]) -> list[str]:
    """Names that tell items apart. An item with none gets its index, and a repeat adds it."""
    distinct: dict[str, None] = {}
    for index, given in enumerate(names):
        name = given or str(index)
        while name in distinct:
            name += f".{index}"
        distinct[name] = None
    return list(distinct)


def _listed(names: Iterable[str]) -> str:
    quoted = [f"{name!r:.200}" for name in names]
    more = len(quoted) - _MOST_LISTED
    return ", ".join(quoted[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
