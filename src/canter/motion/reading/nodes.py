"""The tree of nodes in a glTF or FBX file, and where a skeleton's nodes are in the world."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.motion.clips.animation import Animation, Joint
from canter.motion.reading.files import MAX_DEPTH, MAX_JOINTS, MAX_NUMBER

MAX_NODES = 100_000

_MOST_BONES = 2 / 3
"""Bones point along their own Y by design if more than this share of them does."""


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


def posed(
    tree: NodeTree, nodes: list[int], frame_seconds: float, local: Callable[[int], Transform]
) -> Animation:
    """Forward kinematics of the skeleton `nodes`. `local` gives a node's `[frame, ...]` values."""
    if len(nodes) > MAX_JOINTS:
        raise UsageError(
            f"{tree.file}: its skeleton has {len(nodes):,} joints, over the limit of "
            f"{MAX_JOINTS:,}. Export it without the bones of its face, hair and clothes."
        )
    count = len(tree.names)
    tree, nodes = _with_tips(tree, nodes)
    index = {node: place for place, node in enumerate(nodes)}

    def at_rest(node: int) -> Transform:
        return Transform(*(part[[node]] for part in tree.rest))

    def in_motion(node: int) -> Transform:
        return local(node) if node < count else at_rest(node)

    def joint(node: int) -> Joint:
        parent, in_file = index.get(tree.parents[node], -1), node if node < count else None
        return Joint(tree.names[node], parent, _is_tip(tree, node), in_file)

    positions, quaternions, _ = _in_world(tree, nodes, in_motion)
    rest_positions, rest_quaternions, mirrored = _in_world(tree, nodes, at_rest)
    tracks = positions, quaternions, rest_positions[0], rest_quaternions[0]
    return Animation(tree.file, list(map(joint, nodes)), frame_seconds, *tracks, mirrored=mirrored)


def _is_tip(tree: NodeTree, node: int) -> bool:
    """Whether `node` only marks the end of its parent's bone, by the name that Blender gives it."""
    name, parent = tree.names[node], tree.parents[node]
    return parent >= 0 and not tree.children[node] and name == f"{tree.names[parent]}_end"


def _with_tips(tree: NodeTree, nodes: list[int]) -> tuple[NodeTree, list[int]]:
    """Add a node at the tip of each last bone, if the skeleton's bones point along their own Y.

    A file holds only where a bone starts, and a rig with no toes or hands needs the direction of
    its feet or forearms. The length is unknown, so it is taken from the bone above.
    """
    members, offsets = set(nodes), tree.rest.translation
    below = {node: [x for x in tree.children[node] if x in members] for node in nodes}
    lengths = np.linalg.norm(offsets, axis=1)
    bones = [x[0] for x in below.values() if len(x) == 1 and lengths[x[0]]]
    if (offsets[bones, 1] > 0.999 * lengths[bones]).sum() <= _MOST_BONES * len(bones):
        return tree, nodes
    last = [x for x in nodes if not (below[x] or _is_tip(tree, x) or x in tree.props)]
    added = (
        np.outer(lengths[last], [0, 1, 0]),
        np.tile([0, 0, 0, 1], (len(last), 1)),
        np.ones((len(last), 3)),
    )
    tips = {node: [len(tree.names) + index] for index, node in enumerate(last)}
    grown = replace(
        tree,
        names=tree.names + [f"{tree.names[node]}_end" for node in last],
        parents=tree.parents + last,
        rest=Transform(*map(np.vstack, zip(tree.rest, added, strict=True))),
    )
    return grown, [x for node in nodes for x in (node, *tips.get(node, ()))]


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
