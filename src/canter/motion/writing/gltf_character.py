"""A copy of the user's own glTF file, with new keys for its skeleton."""

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion.clips.animation import Animation
from canter.motion.clips.clip_source import check_unchanged
from canter.motion.reading.gltf import node_tree, sampler_curve
from canter.motion.reading.gltf_document import GltfDocument, damaged, open_gltf
from canter.motion.reading.nodes import NodeTree
from canter.motion.writing.gltf_builder import GltfBuilder, Json, Tracks
from canter.motion.writing.gltf_copying import self_contained

_POSE = ("translation", "rotation")


def character(motion: Animation, times: np.ndarray) -> tuple[GltfBuilder, Tracks]:
    """The whole glTF file that the skeleton of `motion` is from, and the tracks that play `motion`.

    Whatever else the file's animation does to its nodes, such as to a face, is taken at `times`.
    """
    document = open_gltf(motion.file)
    tree = node_tree(document)
    joints = {x.node: index for index, x in enumerate(motion.joints) if x.node is not None}
    names = dict(enumerate(tree.names))
    check_unchanged(
        motion, [x.name if x.node is None else names.get(x.node) for x in motion.joints]
    )
    # The skeleton's own top joint takes over any motion of the nodes that hold it.
    posed = dict.fromkeys(x for node in joints for x in (*tree.above(node), node))
    tracks, keyed = {}, set()
    for (node, path), sampler in _samplers(document, motion.index).items():
        if node in posed and path in _POSE:
            keyed.add((node, path))
        else:
            tracks[node, path] = sampler_curve(document, sampler, path).at(times)
    for (node, path), values in _local_poses(motion, tree, joints, list(posed), tracks).items():
        rest = getattr(tree.rest, path)[node]
        if (node, path) in keyed or np.abs(values - rest).max() > 1e-5 * (1 + np.abs(rest).max()):
            tracks[node, path] = values
    builder = self_contained(document)
    for node, _ in tracks:
        # glTF allows keys only for a node that has no matrix.
        if (described := builder.content["nodes"][node]).pop("matrix", None):
            described |= {path: x[node].tolist() for path, x in tree.rest._asdict().items()}
    return builder, tracks


def _samplers(document: GltfDocument, index: int) -> dict[tuple[int, str], Json]:
    """The samplers of one of the document's animations, by the node and the path that they set."""
    try:
        animation = document.content["animations"][index]
        targets = (
            (x["target"], animation["samplers"][x["sampler"]]) for x in animation["channels"]
        )
        return {(x["node"], x["path"]): sampler for x, sampler in targets if "node" in x}
    except LookupError:
        raise damaged(document.file, f"animation {index} or one of its samplers is gone") from None


def _local_poses(
    motion: Animation, tree: NodeTree, joints: dict[int, int], nodes: list[int], others: Tracks
) -> Tracks:
    """The translation and the rotation of each joint of `motion`, in its parent's frame.

    `joints` maps nodes to joints. `nodes` has those and their ancestors, with parents first.
    `others` holds any scales that are animated.
    """
    tracks = {}
    # Each node's origin and axes in the world, and its axes at unit length, which may be mirrored.
    world = {-1: (np.zeros(3), np.eye(3), np.eye(3))}
    for node in nodes:
        origin, axes, unit_axes = world[tree.parents[node]]
        translation, quaternion, scale = (part[node] for part in tree.rest)
        scale = others.get((node, "scale"), scale)[..., None, :]
        signs, rotation = np.where(scale < 0, -1, 1), Rotation.from_quat(quaternion).as_matrix()
        if node in joints:
            translation = np.vecdot(
                np.linalg.pinv(axes), (motion.positions[:, joints[node]] - origin)[:, None]
            )
            rotation = unit_axes.mT @ motion.rotations(joints[node]).as_matrix() * signs
            rotation *= np.sign(np.linalg.det(rotation))[:, None, None]
            keys = Rotation.from_matrix(rotation).as_quat()
            tracks[node, "translation"] = translation
            tracks[node, "rotation"] = keys * np.where(keys @ quaternion < 0, -1, 1)[:, None]
        origin = origin + np.vecdot(axes, translation[..., None, :])
        world[node] = origin, axes @ rotation * scale, unit_axes @ rotation * signs
    return tracks
