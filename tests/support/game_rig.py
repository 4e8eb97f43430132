"""A character whose skeleton is unlike the humanoid's, as a BVH file and as a glTF file."""

import base64
import json
import struct

import numpy as np
from clip_files import Y_UP, turns
from scipy.spatial.transform import Rotation

from canter.motion import body, generated_walk, load_clip, write_gltf

WALK = generated_walk()
FLOOR, PLACE, HEADING = 20.0, (300.0, -100.0), 2.0
"""Where it walks: the floor's height and the start in centimetres, and radians to the left."""
ANKLE_HEIGHT = 9.0
# The one pixel of a white picture.
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)


def _joints():
    """Each joint's parent, offset in centimetres, and the link and the share of its turn."""
    joints = {
        "Root": (None, (0, 0, 0), None, 0),
        "Hips": ("Root", (0, 0, 100), "pelvis", 1),
        "Spine": ("Hips", (0, 0, 10), "chest", 1 / 3),
        "Spine1": ("Spine", (0, 0, 14), "chest", 1 / 3),
        "Spine2": ("Spine1", (0, 0, 14), "chest", 1 / 3),
        "Neck": ("Spine2", (0, 0, 16), "head", 0.5),
        "Head": ("Neck", (1, 0, 10), "head", 0.5),
    }
    for side, out in (("Left", 1), ("Right", -1)):
        arm = [("Shoulder", (0, out * 4, 10), None), ("Arm", (0, out * 16, 0), "arm")]
        arm += [("ForeArm", (0, 0, -32), "forearm"), ("Hand", (0, 0, -24), None)]
        arm += [("HandIndex1", (0, 0, -9), None)]
        leg = [("UpLeg", (0, out * 13, -6), "thigh"), ("Leg", (0, 0, -52), "shin")]
        leg += [("Foot", (0, 0, -42), "foot"), ("ToeBase", (17, 0, -ANKLE_HEIGHT), None)]
        for parent, limb in (("Spine2", arm), ("Hips", leg)):
            for name, offset, link in limb:
                joints[side + name] = parent, offset, link and f"{side.lower()}_{link}", 1
                parent = side + name
    return joints


JOINTS = _joints()


def _motion(poses):
    """Each joint's rotations in its parent's frame, and the hips' path, with Z up."""
    links, count = turns(poses), len(poses)
    wave = np.sin(np.linspace(0, 2 * np.pi, count))[:, None]
    local = {
        name: Rotation.from_rotvec(share * links[body.NAMES.index(link)].as_rotvec())
        if link
        else Rotation.from_rotvec(0.5 * wave * [1, 0, 0] * ("Hand" in name))
        for name, (_, _, link, share) in JOINTS.items()
    }
    heading = Rotation.from_rotvec([0, 0, HEADING])
    local["Hips"] = heading * local["Hips"]
    legs = 94 / (body.THIGH + body.SHIN)
    hips = heading.apply(legs * (poses[:, :3] - [0, 0, 0.05]))
    return local, np.add(hips, [*PLACE, FLOOR + ANKLE_HEIGHT + 6])


def rig_bvh(clip=WALK, loose_feet=False):
    """It has Y up. Its root moves along the ground, and a target for IK keeps to each foot.

    With `loose_feet`, those targets are its only feet, and its shins end in sites.
    """
    local, hips = _motion(clip.poses)
    places, joints = {"Root": hips * [1, 1, 0], "Hips": hips * [0, 0, 1]}, dict(JOINTS)
    for side in ("Left", "Right"):
        foot, turn = places["Hips"], local["Hips"]
        for name in (f"{side}UpLeg", f"{side}Leg", f"{side}Foot"):
            foot, turn = foot + turn.apply(JOINTS[name][1]), turn * local[name]
        joints[target := f"{side}Target"] = "Root", (0, 0, ANKLE_HEIGHT), None, 0
        places[target], local[target] = foot, turn
        if loose_feet:
            del joints[f"{side}Foot"]
    lines, columns = ["HIERARCHY"], []

    def add(name):
        parent, offset, *_ = joints[name]
        order = ("ZXY", "XYZ", "YZX")[len(columns) % 3]
        channels = [f"{axis}rotation" for axis in order]
        columns.append((Y_UP * local[name] * Y_UP.inv()).as_euler(order, degrees=True))
        if name in places:
            channels += [f"{axis}position" for axis in "XYZ"]
            columns.append(Y_UP.apply(places[name]))
        lines.append(f"{'JOINT' if parent else 'ROOT'} {name}\n{{")
        lines.append("OFFSET {:.4f} {:.4f} {:.4f}".format(*Y_UP.apply(offset)))
        lines.append(f"CHANNELS {len(channels)} {' '.join(channels)}")
        for child in (children := [x for x, joint in joints.items() if joint[0] == name]):
            add(child)
        tips = {"ToeBase": "0 0 6", "Index1": "0 -4 0", "Leg": "0 -42 0", "": "0 10 0"}
        tip = next(offset for end, offset in tips.items() if name.endswith(end))
        lines.append("}" if children else f"End Site\n{{\nOFFSET {tip}\n}}\n}}")

    add("Root")
    lines += ["MOTION", f"Frames: {len(hips)}", "Frame Time: 0.0333333"]
    return "\n".join([*lines, *(" ".join(f"{x:.5f}" for x in row) for row in np.hstack(columns))])


def rig_gltf(folder, scale=(0.5, 0.5, 0.5)):
    """Write the rig as hero.gltf, with a buffer and a texture beside it, and return its path.

    It is under a turned node with this `scale`. Its animation `walk` also moves four morph targets,
    and there is another, `idle`. The joint `Neck` has a matrix and no keys.
    """
    (folder / "plain.bvh").write_text(rig_bvh())
    write_gltf(load_clip(folder / "plain.bvh", loop=False), folder / "walk.gltf")
    content = json.loads((folder / "walk.gltf").read_text())
    data = bytearray(base64.b64decode(content["buffers"][0]["uri"].partition(",")[2]))

    def stored(values, kind, **view):
        view |= {"buffer": 0, "byteOffset": len(data), "byteLength": 4 * np.size(values)}
        data.extend(struct.pack(f"<{np.size(values)}f", *np.ravel(values)))
        content["bufferViews"].append(view)
        accessor = {"bufferView": len(content["bufferViews"]) - 1, "componentType": 5126}
        content["accessors"].append(accessor | {"count": len(values), "type": kind})
        return len(content["accessors"]) - 1

    nodes, (walk,) = content["nodes"], content["animations"]
    (primitive,), skinned = content["meshes"][0]["primitives"], len(nodes) - 1
    count = content["accessors"][primitive["attributes"]["POSITION"]]["count"]
    primitive["attributes"]["TEXCOORD_0"] = stored(np.zeros((count, 2)), "VEC2", target=34962)
    primitive["targets"] = [{"POSITION": primitive["attributes"]["POSITION"]}] * 4
    weights = np.outer(np.linspace(0, 0.01, len(WALK.poses)), [1, 2, 3, 4]).ravel()
    walk["samplers"].append(walk["samplers"][0] | {"output": stored(weights, "SCALAR")})
    target = {"node": skinned, "path": "weights"}
    walk["channels"].append({"sampler": len(walk["samplers"]) - 1, "target": target})
    neck = next(index for index, node in enumerate(nodes) if node["name"] == "Neck")
    walk["channels"] = [x for x in walk["channels"] if x["target"]["node"] != neck]
    nodes[neck]["matrix"] = [*np.eye(4)[:3].ravel(), *nodes[neck].pop("translation"), 1]
    del nodes[neck]["rotation"]
    turn = Rotation.from_rotvec([0, 1, 0]).as_quat().tolist()
    nodes.append({"name": "Armature", "children": [0], "rotation": turn, "scale": scale})
    content["scenes"][0]["nodes"] = [len(nodes) - 1, skinned]
    content["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"] = {"index": 0}
    content["materials"][0] |= {"extensions": {"KHR_materials_unlit": {}}, "extras": {"a": None}}
    content |= {"textures": [{"source": 0}], "images": [{"uri": "white%20skin.png"}]}
    content |= {
        "extensionsUsed": ["KHR_materials_unlit"],
        "animations": [walk | {"name": "idle"}, walk],
    }
    content["buffers"] = [{"uri": "hero.bin", "byteLength": len(data)}]
    (folder / "white skin.png").write_bytes(PNG)
    (folder / "hero.bin").write_bytes(data)
    (folder / "hero.gltf").write_text(json.dumps(content))
    return folder / "hero.gltf"
