"""Finds which nodes of a glTF or FBX file are the joints of each skeleton."""

from collections.abc import Collection

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from canter.motion.reading.nodes import NodeTree

_HUMAN_JOINTS = 13
"""The fewest joints that a human can have: the hips, and three in each limb."""
_LIMB_JOINTS = 3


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
