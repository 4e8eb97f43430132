"""Small glTF and FBX files of the humanoid's walk, and the poses that they should be read as."""

import base64
import json
import struct

import numpy as np
from clip_files import Y_UP, joint_name, turns

from canter.motion import body, generated_walk

WALK = generated_walk()
NAMES = [joint_name(name, "mixamo") for name in body.NAMES]
TIMES = np.arange(len(WALK.poses)) / 30
OFFSETS = Y_UP.apply(np.array([link.joint for link in body.LINKS], float))
TRAVEL = Y_UP.apply(WALK.poses[:, :3].copy())
TURNS = [Y_UP * turn * Y_UP.inv() for turn in turns(WALK.poses)]

_COMPONENTS = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "float32": 5126}


def walk_in_world():
    """The walk's `[frame, joint, 3]` positions, and each joint's rotations, with Y up."""
    positions, rotations = [TRAVEL], [TURNS[0]]
    for joint, parent in list(enumerate(body.PARENTS))[1:]:
        positions.append(positions[parent] + rotations[parent].apply(OFFSETS[joint]))
        rotations.append(rotations[parent] * TURNS[joint])
    return np.stack(positions, axis=1), rotations


def human_positions(animation):
    """The positions of the joints in `NAMES`, in that order."""
    names = [joint.name for joint in animation.joints]
    return animation.positions[:, [names.index(name) for name in NAMES]]


class Gltf:
    """A glTF document that is built piece by piece."""

    def __init__(self):
        self.content, self.data = {"asset": {"version": "2.0"}}, b""

    def add(self, collection, **item):
        self.content.setdefault(collection, []).append(item)
        return len(self.content[collection]) - 1

    def view(self, array, **keys):
        start, self.data = len(self.data), self.data + array.tobytes() + bytes(-array.nbytes % 4)
        return self.add("bufferViews", buffer=0, byteOffset=start, byteLength=array.nbytes, **keys)

    def accessor(self, values, dtype="float32", **keys):
        rows = np.reshape(values, (len(values), -1)).astype(dtype)
        kind = "SCALAR" if rows.shape[1] == 1 else f"VEC{rows.shape[1]}"
        given = {"count": len(rows), "type": kind, "componentType": _COMPONENTS[dtype]}
        return self.add("accessors", **{"bufferView": self.view(rows)} | given | keys)

    def node(self, parent=None, **keys):
        index = self.add("nodes", **keys)
        if parent is not None:
            self.content["nodes"][parent].setdefault("children", []).append(index)
        return index

    def human(self, parent=None, has_skin=True):
        nodes = []
        for name, above, offset in zip(NAMES, body.PARENTS, OFFSETS.tolist(), strict=True):
            nodes.append(
                self.node(nodes[above] if nodes else parent, name=name, translation=offset)
            )
        if has_skin:
            self.add("skins", joints=list(nodes))
        return nodes

    def animation(self, name=None):
        return self.add("animations", channels=[], samplers=[], **{"name": name} if name else {})

    def channel(self, node, path, times, values, interpolation="LINEAR"):
        """Add a channel to the last animation. `values` may be an accessor's index."""
        animation = self.content["animations"][-1]
        output = values if isinstance(values, int) else self.accessor(values)
        sampler = {"input": self.accessor(times), "output": output, "interpolation": interpolation}
        target = {"node": node, "path": path}
        animation["channels"].append({"sampler": len(animation["samplers"]), "target": target})
        animation["samplers"].append(sampler)

    def walk(self, nodes, name="Walk", times=TIMES, frames=slice(None), interpolation="LINEAR"):
        self.animation(name)
        self.channel(nodes[0], "translation", times, TRAVEL[frames], interpolation)
        for node, turn in zip(nodes, TURNS, strict=True):
            self.channel(node, "rotation", times, turn.as_quat()[frames], interpolation)
        return self

    def save(self, file, uri=None):
        """Write a .glb or a .gltf. With a `uri`, the caller puts `data` there."""
        buffer = {"byteLength": len(self.data)}
        if uri is not None or file.suffix == ".gltf":
            embedded = "data:application/gltf-buffer;base64," + base64.b64encode(self.data).decode()
            buffer["uri"] = embedded if uri is None else uri
        text = json.dumps({"buffers": [buffer]} | self.content).encode()
        if file.suffix != ".gltf":
            chunks = {b"JSON": text + b" " * (-len(text) % 4), b"BIN\0": self.data}
            text = b"".join(struct.pack("<I", len(x)) + kind + x for kind, x in chunks.items())
            text = struct.pack("<4sII", b"glTF", 2, 12 + len(text)) + text
        file.write_bytes(text)
        return file


def walking_gltf():
    document = Gltf()
    return document.walk(document.human())


class Fbx:
    """An ASCII FBX 7.4 file that is built piece by piece. `settings` are its global ones."""

    TICKS = 46_186_158_000
    """In a second."""

    def __init__(self, **settings):
        axes = {"UpAxis": 1, "FrontAxis": 2, "CoordAxis": 0}
        signs = {f"{name}Sign": 1 for name in axes}
        self.settings = axes | signs | {"UnitScaleFactor": 100, "TimeMode": 6} | settings
        self.objects, self.connections = [], []

    def add(self, kind, name, subtype="", properties=None, text=""):
        number, prefix = 1000 + len(self.objects), kind.replace("Animation", "Anim")
        head = f'{kind}: {number}, "{prefix}::{name}", "{subtype}"'
        self.objects.append(f"{head} {{\n{_properties(properties or {})}\n{text}\n}}")
        return number

    def connect(self, child, parent, name=None):
        self.connections.append(f'C: "O{"P" if name else "O"}",{child},{parent}')
        self.connections[-1] += f', "{name}"' if name else ""

    def node(self, name, parent=0, kind="LimbNode", **properties):
        given = {key.replace("_", " "): value for key, value in properties.items()}
        node = self.add("Model", name, kind, {"RotationActive": 1, "InheritType": 1} | given)
        self.connect(node, parent)
        self.connect(self.add("NodeAttribute", name, kind), node)
        return node

    def human(self, parent=0, kind="LimbNode", **properties):
        nodes = []
        for name, above, offset in zip(NAMES, body.PARENTS, OFFSETS, strict=True):
            holder = nodes[above] if nodes else parent
            nodes.append(self.node(name, holder, kind, Lcl_Translation=offset, **properties))
        return nodes

    def take(self, name, span=None):
        ticks = [round(time * self.TICKS) for time in span or ()]
        times = dict(zip(("LocalStart", "LocalStop"), ticks, strict=False))
        stack = self.add("AnimationStack", name, properties=times)
        self.layer = self.add("AnimationLayer", "Base")
        self.connect(self.layer, stack)

    def channel(self, node, name, times, values):
        """Add linear keys to the last take."""
        holder = self.add("AnimationCurveNode", name, "", {f"d|{axis}": 0 for axis in "XYZ"})
        self.connect(holder, self.layer)
        self.connect(holder, node, f"Lcl {name}")
        for axis, column in zip("XYZ", np.transpose(values).tolist(), strict=True):
            arrays = {
                "KeyTime": [round(time * self.TICKS) for time in times],
                "KeyValueFloat": column,
                "KeyAttrFlags": [4],
                "KeyAttrDataFloat": [0, 0, 0, 0],
                "KeyAttrRefCount": [len(column)],
            }
            text = "\n".join(f"{k}: *{len(x)} {{\na: {_listed(x)}\n}}" for k, x in arrays.items())
            self.connect(self.add("AnimationCurve", "", text=text), holder, f"d|{axis}")

    def walk(self, nodes, name="Walk", times=TIMES, span=None, before=None, order="xyz"):
        """`before` is the nodes' pre-rotation, and `order` their order of Euler angles."""
        self.take(name, span)
        self.channel(nodes[0], "Translation", times, TRAVEL)
        for node, turn in zip(nodes, TURNS, strict=True):
            angles = (before.inv() * turn if before else turn).as_euler(order, degrees=True)
            self.channel(node, "Rotation", times, angles[:, [order.index(x) for x in "xyz"]])
        return self

    def save(self, file):
        sections = {
            "FBXHeaderExtension": ["FBXVersion: 7400"],
            "GlobalSettings": [_properties(self.settings)],
            "Objects": self.objects,
            "Connections": self.connections,
        }
        parts = ("\n".join([f"{name}: {{", *lines, "}"]) for name, lines in sections.items())
        file.write_text("\n".join(["; FBX 7.4.0 project file", *parts, ""]), encoding="utf-8")
        return file


def _properties(values):
    lines = (f'P: "{name}", "", "", "A",{_listed(value)}' for name, value in values.items())
    return "\n".join(["Properties70: {", *lines, "}"])


def _listed(value):
    return ",".join(map(str, np.ravel(value).tolist()))
