"""The tree of nodes in a glTF or FBX file: finding its skeletons, and posing one of them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.motion.clips.animation import Animation, Joint
from canter.motion.clips.files import MAX_DEPTH, MAX_JOINTS, MAX_NUMBER

MAX_NODES = 100_000

_HUMAN_JOINTS = 13
"""The fewest joints that a human can have: the hips, and three in each limb."""
_LIMB_JOINTS = 3


class Transform(NamedTuple):
    """A node's place in its parent: it is scaled, then rotated, then translated."""

    translation: np.ndarray
    """`[..., 3]`."""
    rotation: np.ndarray
    """`[..., 4]`: a quaternion with w last."""
    scale: np.ndarray
    """`[..., 3]`."""


@dataclass(frozen=True, eq=False)
class NodeTree:
    """All the nodes of a file: joints, meshes, cameras, and the groups that hold them."""

    file: Path
    names: list[str]
    parents: list[int]
    """-1 for a node with no parent."""
    rest: Transform
    """`[node, ...]`: each node's transform where no animation sets it."""
    skins: list[list[int]]
    """Sets of nodes that the file says are joints of one skeleton."""
    props: Collection[int]
    """The nodes that hold a mesh, a camera or a light."""

    @cached_property
    def children(self) -> dict[int, list[int]]:
        """Each node's children. Those of -1 are the nodes with no parent."""
        children: dict[int, list[int]] = {node: [] for node in range(-1, len(self.parents))}
        for node, parent in enumerate(self.parents):
            children[parent].append(node)
        return children

    def below(self, tops: Iterable[int]) -> list[int]:
        """`tops` and all their descendants, in depth-first order."""
        order, waiting = [], list(tops)[::-1]
        while waiting:
            order.append(waiting.pop())
            waiting += self.children[order[-1]][::-1]
        return order

    def above(self, node: int) -> list[int]:
        """The ancestors of `node`, from the top down."""
        ancestors = []
        while (node := self.parents[node]) >= 0:
            ancestors.append(node)
        return ancestors[::-1]

    def check(self) -> None:
        """Raise a `UsageError` if the nodes are too deeply nested, or form a cycle."""
        level, reached = self.children[-1], 0
        for _ in range(MAX_DEPTH):
            reached += len(level)
            level = [child for node in level for child in self.children[node]]
        if level:
            raise UsageError(
                f"{self.file}: its nodes are over the limit of {MAX_DEPTH} levels. Export only the "
                "character's skeleton."
            )
        if reached < len(self.parents):
            raise UsageError(f"{self.file}: a node is its own ancestor. Export the file again.")


def check_node_count(file: Path, count: int) -> None:
    if count > MAX_NODES:
        raise UsageError(
            f"{file} has {count:,} nodes, over the limit of {MAX_NODES:,}. Export only the "
            "character."
        )


def find_skeletons(tree: NodeTree, animated: Collection[int]) -> list[list[int]]:
    """The nodes of each skeleton that is large enough for a human, in depth-first order.

    If none is, this is the largest skeleton alone, or nothing if there is not even a limb. A file
    need not say which nodes are joints. They are then found from the nodes that are `animated`.
    """
    found = _skeletons(tree, tree.skins, set(animated))
    if all(len(nodes) < _HUMAN_JOINTS for nodes in found):
        found += _skeletons(tree, [[top] for top in _unmarked_tops(tree, animated)], set(animated))
    large = [nodes for nodes in found if len(nodes) >= _HUMAN_JOINTS]
    largest = max(found, key=len, default=[])
    return large or ([largest] if len(largest) >= _LIMB_JOINTS or tree.skins else [])


def _skeletons(tree: NodeTree, skins: list[list[int]], animated: set[int]) -> list[list[int]]:
    """Join the skins that share a joint, or where one hangs from another, into skeletons."""
    joints, size = {joint for skin in skins for joint in skin}, len(tree.parents)
    links, inside = [(skin[0], joint) for skin in skins for joint in skin], set(joints)
    order = tree.below(tree.children[-1])
    for node in order:
        if tree.parents[node] in inside:
            inside.add(node)
            links.append((tree.parents[node], node))
    if not links:
        return []
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), (size, size))
    labels = connected_components(graph, directed=False)[1]
    groups: dict[int, list[int]] = {}
    for node in order:
        is_prop = node in tree.props and not (tree.children[node] or node in joints)
        if node in inside and (node in animated or not is_prop):
            groups.setdefault(labels[node], []).append(node)
    place = {node: index for index, node in enumerate(order)}
    return [sorted(_connected(tree, set(x)), key=place.__getitem__) for x in groups.values()]


def _connected(tree: NodeTree, nodes: set[int]) -> set[int]:
    """Add the nodes that connect the separate branches of a skeleton, if any do."""
    paths = [[*tree.above(node), node] for node in nodes if tree.parents[node] not in nodes]
    shared = sum(len(set(level)) == 1 for level in zip(*paths, strict=False))
    return nodes.union(*(path[max(shared - 1, 0) :] for path in paths))


def _unmarked_tops(tree: NodeTree, animated: Collection[int]) -> list[int]:
    """The highest nodes that are animated, or that have limbs. Those above only group them."""
    sizes = [1] * len(tree.parents)
    for node in reversed(tree.below(tree.children[-1])):
        sizes[node] += sum(sizes[child] for child in tree.children[node])
    tops, waiting = [], list(tree.children[-1])
    while waiting:
        children = tree.children[node := waiting.pop()]
        limbs = sum(_LIMB_JOINTS <= sizes[child] < _HUMAN_JOINTS for child in children)
        if node in animated or limbs >= 2:
            tops.append(node)
        else:
            waiting += children
    return tops


def posed(
    tree: NodeTree, nodes: list[int], frame_seconds: float, local: Callable[[int], Transform]
) -> Animation:
    """Forward kinematics of the skeleton `nodes`. `local` gives a node's `[frame, ...]` values."""
    if len(nodes) > MAX_JOINTS:
        raise UsageError(
            f"{tree.file}: its skeleton has {len(nodes):,} joints, over the limit of "
            f"{MAX_JOINTS:,}. Export it without the bones of its face, hair and clothes."
        )
    positions, quaternions, _ = _in_world(tree, nodes, local)
    rest_positions, rest_quaternions, mirrored = _in_world(
        tree, nodes, lambda node: Transform(*(part[[node]] for part in tree.rest))
    )
    index = {node: joint for joint, node in enumerate(nodes)}
    joints = [Joint(tree.names[x], index.get(tree.parents[x], -1), node=x) for x in nodes]
    tracks = positions, quaternions, rest_positions[0], rest_quaternions[0]
    return Animation(tree.file, joints, frame_seconds, *tracks, mirrored=mirrored)


def _in_world(
    tree: NodeTree, nodes: list[int], local: Callable[[int], Transform]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The `[frame, joint, ...]` positions and quaternions, and whether the body is mirrored."""
    # Each node's origin, its axes, and those axes at unit length: a scale of 0 must lose nothing.
    world = {-1: (np.zeros(3), np.eye(3), np.eye(3))}
    positions, quaternions, handedness = [], [], []
    ancestors = tree.above(nodes[0])
    for node in (*ancestors, *nodes):
        origin, axes, unit_axes = world[tree.parents[node]]
        translation, quaternion, scale = transform = local(node)
        is_finite = all(np.abs(part).max() <= MAX_NUMBER for part in (*transform, origin, axes))
        if not (is_finite and np.linalg.norm(quaternion, axis=-1).min() > 1e-6):
            raise UsageError(
                f"{tree.file}: the transform of '{tree.names[node]}' is huge, or is not valid. "
                "Export the file again."
            )
        rotation = Rotation.from_quat(quaternion).as_matrix()
        origin = origin + (axes @ translation[..., None])[..., 0]
        unit_axes = unit_axes @ rotation * np.where(scale < 0, -1, 1)[:, None]
        if tree.children[node]:
            world[node] = origin, axes @ rotation * scale[:, None], unit_axes
        if node not in ancestors:
            sign = np.sign(np.linalg.det(unit_axes))
            positions.append(origin)
            quaternions.append(Rotation.from_matrix(unit_axes * sign[:, None, None]).as_quat())
            handedness.append(sign[0])
    # Some rigs mirror only the limbs of one side, which leaves the body as it is.
    mirrored = bool(np.mean(handedness) < -0.5)
    return np.stack(positions, axis=1), np.stack(quaternions, axis=1), mirrored
