"""A glTF character for a skeleton that brings no mesh: a skin of one rigid shape for each bone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.clips.animation import Animation
from canter.motion.clips.posing import Rig
from canter.motion.writing.gltf_builder import VERTICES, GltfBuilder, Tracks
from canter.motion.writing.humanoid_skeleton import Y_UP

_ORANGE = {"baseColorFactor": [0.69, 0.17, 0.03, 1], "metallicFactor": 0, "roughnessFactor": 0.6}
_SPHERE_POINTS = 120
_SHORTEST, _LONGEST = 0.003, 0.8
"""The bones that are drawn, as shares of a leg's length. A longer one leads to a helper joint."""
_CORNERS = np.array(list(itertools.product([-1, 1], repeat=3)))


class Shape(NamedTuple):
    """Triangles that move with one joint. Each array is `[triangle, corner, 3]`, at rest."""

    joint: int
    positions: np.ndarray
    normals: np.ndarray


def humanoid_shapes(motion: Animation) -> Iterator[Shape]:
    """The links' spheres, capsules and boxes, for a `motion` from `humanoid_animation`."""
    # A Fibonacci lattice, which spreads points evenly over a sphere.
    heights = np.linspace(-1, 1, _SPHERE_POINTS)
    turns, radii = np.pi * (3 - 5**0.5) * np.arange(_SPHERE_POINTS), np.sqrt(1 - heights**2)
    sphere = np.column_stack([radii * np.cos(turns), radii * np.sin(turns), heights])
    joints = [index for index, joint in enumerate(motion.joints) if not joint.is_site]
    for joint, link in zip(joints, body.LINKS, strict=True):
        half = np.abs(Y_UP.apply(link.half))
        points = (_CORNERS[:, None] * half + link.radius * sphere).reshape(-1, 3)
        corners, normals = _hull(points)
        if link.radius:
            normals = (corners - corners.clip(-half, half)) / link.radius
            normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
        centre = motion.rest_positions[joint] + Y_UP.apply(link.centre)
        yield Shape(joint, centre + corners, normals)


def bone_shapes(motion: Animation, trunk: int, leg: float) -> Iterator[Shape]:
    """An octahedron for each bone below the joint `trunk`, as animation editors draw them."""
    moving, resting = Rig.of(motion), Rig.of(motion, at_rest=True)
    for index, (_, parent, *_) in enumerate(motion.joints):
        # A file may give a bone its length only in the animation, and not at rest.
        bone = np.median(moving.seen_from(parent, index)[0], axis=0)
        length = np.linalg.norm(bone)
        if trunk in motion.chain(index)[:-1] and _SHORTEST < length / leg < _LONGEST:
            ring = _CORNERS[:4, 1:] * min(0.14 * length, 0.04 * leg)
            points = [[0, 0, 0], [0, 0, length], *([x, y, 0.2 * length] for x, y in ring)]
            turn = resting.rotations[parent] * Rotation.align_vectors([bone], [[0, 0, 1]])[0]
            yield Shape(parent, *_hull(resting.positions[parent] + turn.apply(points)))


def _hull(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The triangles around `points`, anticlockwise from outside, and their corners' normals."""
    hull = ConvexHull(points)
    corners, normals = points[hull.simplices], hull.equations[:, :3]
    sides = corners[:, 1:] - corners[:, :1]
    is_inside_out = np.vecdot(np.cross(sides[:, 0], sides[:, 1]), normals) < 0
    corners[is_inside_out] = corners[is_inside_out, ::-1]
    return corners, np.repeat(normals[:, None], 3, axis=1)


def figure(motion: Animation, shapes: Sequence[Shape]) -> tuple[GltfBuilder, Tracks]:
    """A new document with the skeleton of `motion` and a skin of `shapes`, and the motion's tracks.

    `motion` is in metres with Y up, and its first joint is its only root.
    """
    builder = GltfBuilder({"asset": {"version": "2.0", "generator": "Canter"}, "scene": 0})
    moving, resting = Rig.of(motion), Rig.of(motion, at_rest=True)
    tracks = {}
    for index, joint in enumerate(motion.joints):
        offset, turn = resting.seen_from(joint.parent, index)
        name = f"{motion.joints[joint.parent].name}_end" if joint.is_site else joint.name
        node = {"name": name, "translation": offset.tolist(), "rotation": turn.as_quat().tolist()}
        builder.add("nodes", node | ({"children": x} if (x := motion.children(index)) else {}))
        offsets, turns = moving.seen_from(joint.parent, index)
        if not joint.is_site:
            tracks[index, "rotation"] = turns.as_quat()
        if not np.allclose(offsets, offset, atol=1e-5):
            tracks[index, "translation"] = offsets
    skinned = {"name": "Body", "mesh": _mesh(builder, shapes), "skin": _skin(builder, motion)}
    builder.add("scenes", {"nodes": [0, builder.add("nodes", skinned)]})
    return builder, tracks


def _skin(builder: GltfBuilder, motion: Animation) -> int:
    back = Rotation.from_quat(motion.rest_quaternions).inv()
    matrices = np.tile(np.eye(4), (len(motion.joints), 1, 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = back.as_matrix(), -back.apply(motion.rest_positions)
    by_columns = builder.accessor(matrices.swapaxes(1, 2))
    skin = {"name": "Armature", "joints": list(range(len(matrices)))}
    return builder.add("skins", skin | {"inverseBindMatrices": by_columns})


def _mesh(builder: GltfBuilder, shapes: Sequence[Shape]) -> int:
    joints = np.concatenate([np.full(shape.positions.size // 3, shape.joint) for shape in shapes])
    arrays = {
        "POSITION": np.concatenate([shape.positions for shape in shapes]).reshape(-1, 3),
        "NORMAL": np.concatenate([shape.normals for shape in shapes]).reshape(-1, 3),
        "JOINTS_0": np.outer(joints, [1, 0, 0, 0]),
        "WEIGHTS_0": np.tile([1.0, 0, 0, 0], (len(joints), 1)),
    }
    primitive = {
        "attributes": {name: builder.accessor(array, VERTICES) for name, array in arrays.items()},
        "material": builder.add("materials", {"name": "Body", "pbrMetallicRoughness": _ORANGE}),
    }
    return builder.add("meshes", {"name": "Body", "primitives": [primitive]})
