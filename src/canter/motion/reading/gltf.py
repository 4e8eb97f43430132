"""Reads a skeleton's animation from a glTF or GLB file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from canter.core.errors import UsageError
from canter.motion.clips.animation import Animation
from canter.motion.clips.settings import ClipSettings
from canter.motion.reading.files import chosen_frames
from canter.motion.reading.gltf_document import GltfDocument, damaged, open_gltf
from canter.motion.reading.keyframes import Curve, timeline
from canter.motion.reading.nodes import NodeTree, Transform, check_node_count, posed
from canter.motion.reading.takes import Take, choose

MAX_CHANNELS, MAX_KEYS = 100_000, 20_000_000

_IDENTITY = {"translation": (0, 0, 0), "rotation": (0, 0, 0, 1), "scale": (1, 1, 1)}

Curves = dict[tuple[int, str], Curve]
"""An animation's curves, by their node and their part of its `Transform`."""


def read_gltf(file: Path, settings: ClipSettings) -> Animation:
    """The frames, the animation and the character that `settings` choose."""
    document = open_gltf(file)
    tree, animations = node_tree(document), document.content.get("animations", [])
    _check_key_count(document)
    takes = [_take(each.get("name") or "", animation_curves(document, each)) for each in animations]
    index, name, nodes = choose(tree, takes, settings)
    curves, used = animation_curves(document, animations[index]), {*tree.above(nodes[0]), *nodes}
    # A lone key holds for all time, so it does not say when the animation starts.
    keys = [x.times for (node, _), x in curves.items() if node in used and len(x.times) > 1]
    line = timeline(np.concatenate(keys or [np.zeros(1)]))
    times = line.times(chosen_frames(file, line.length, line.frame_seconds, len(nodes), settings))

    def local(node: int) -> Transform:
        parts = (
            curves.get((node, part)) or Curve(np.zeros(1), rest[[node]], is_stepped=True)
            for part, rest in tree.rest._asdict().items()
        )
        return Transform(*(curve.at(times) for curve in parts))

    animation = posed(tree, nodes, line.frame_seconds, local)
    facts = {"name": name, "index": index, "start_seconds": times[0], "file_frames": line.length}
    return replace(animation, up="y", unit=1.0, **facts)


def node_tree(document: GltfDocument) -> NodeTree:
    """The document's nodes, under their own indices."""
    nodes = document.content.get("nodes", [])
    check_node_count(document.file, len(nodes))
    parents = [-1] * len(nodes)
    for parent, node in enumerate(nodes):
        for child in node.get("children", []):
            if parents[child] not in (-1, parent):
                raise damaged(document.file, f"node {child} has two parents")
            parents[child] = parent
    parts = (
        np.array([node.get(part, default) for node in nodes], float).reshape(-1, len(default))
        for part, default in _IDENTITY.items()
    )
    rest = Transform(*parts)
    if fixed := [index for index, node in enumerate(nodes) if "matrix" in node]:
        columns = np.array([nodes[index]["matrix"] for index in fixed], float).reshape(-1, 4, 4)
        for part, values in zip(rest, _decomposed(columns), strict=True):
            part[fixed] = values
    return NodeTree(
        document.file,
        [node.get("name") or f"node{index}" for index, node in enumerate(nodes)],
        parents,
        rest,
        [skin["joints"] for skin in document.content.get("skins", []) if skin["joints"]],
        {index for index, node in enumerate(nodes) if "mesh" in node or "camera" in node},
    )


def _decomposed(columns: np.ndarray) -> Transform:
    """The transforms that these `[node, column, row]` matrices stand for."""
    axes = columns[:, :3, :3]
    left, _, right = np.linalg.svd(axes.swapaxes(1, 2))
    sign = np.sign(np.linalg.det(left @ right))[:, None]
    rotation = Rotation.from_matrix(sign[..., None] * left @ right)
    return Transform(columns[:, 3, :3], rotation.as_quat(), sign * np.linalg.norm(axes, axis=-1))


def _check_key_count(document: GltfDocument) -> None:
    """Channels may share data or leave it out, so a small file can declare any number of keys."""
    counts = [
        max(document.content["accessors"][sampler[side]]["count"] for side in ("input", "output"))
        for animation in document.content.get("animations", [])
        for sampler in _samplers(document, animation).values()
    ]
    if len(counts) > MAX_CHANNELS or sum(counts) > MAX_KEYS:
        raise UsageError(
            f"{document.file} has {sum(counts):,} keys in {len(counts):,} channels, over the limit "
            f"of {MAX_KEYS:,} keys or {MAX_CHANNELS:,} channels. Export one animation, or a "
            "shorter one."
        )


def _samplers(document: GltfDocument, animation: dict[str, Any]) -> dict[tuple[int, str], Any]:
    """The sampler of each node and part of its transform. Morph weights and the like are left."""
    found, samplers = {}, animation.get("samplers", [])
    for channel in animation.get("channels", []):
        if "node" in (target := channel["target"]) and target["path"] in _IDENTITY:
            if channel["sampler"] >= len(samplers):
                raise damaged(document.file, f"an animation has no sampler {channel['sampler']}")
            found[target["node"], target["path"]] = samplers[channel["sampler"]]
    return found


def animation_curves(document: GltfDocument, animation: dict[str, Any]) -> Curves:
    """Decode one item of the document's `animations`."""
    samplers = _samplers(document, animation).items()
    return {(node, part): sampler_curve(document, each, part) for (node, part), each in samplers}


def sampler_curve(document: GltfDocument, sampler: dict[str, Any], path: str) -> Curve:
    """Decode an animation's sampler. `path` is what it animates, such as `scale` or `weights`."""
    times, values = document.accessor(sampler["input"]), document.accessor(sampler["output"])
    kind = sampler.get("interpolation")
    rows = len(times) * (3 if kind == "CUBICSPLINE" else 1)
    if times.shape[1] != 1 or (times[1:] < times[:-1]).any():
        raise damaged(document.file, f"the key times of a node's {path} are not in order")
    if path == "weights" and values.size % rows == 0:
        values = values.reshape(rows, -1)
    if values.shape != (rows, len(_IDENTITY.get(path, values[0]))):
        raise damaged(document.file, f"the keys of a node's {path} do not fit their times")
    if kind == "CUBICSPLINE":
        return Curve(times[:, 0], values[1::3], tangents=(values[::3], values[2::3]))
    return Curve(times[:, 0], values, is_stepped=kind == "STEP", may_slerp=path == "rotation")


def _take(name: str, curves: Curves) -> Take:
    moving = {node for (node, _), curve in curves.items() if curve.changes()}
    return Take(name, {node for node, _ in curves}, moving)
