"""Small clips, written as different programs would write the same motion."""

import json

import numpy as np
from scipy.spatial.transform import Rotation

from canter.motion import body
from canter.motion.kinematics import place

PARTS = ("arm", "forearm", "hand", "thigh", "shin", "foot")
NAMINGS = {
    "mixamo": ("mixamorig:{Side}{}", "Arm ForeArm Hand UpLeg Leg Foot"),
    "biped": ("Bip01 {S} {}", "UpperArm Forearm Hand Thigh Calf Foot"),
    "daz": ("{s}{}", "Shldr ForeArm Hand Thigh Shin Foot"),
    "joints": ("{Side}{}", "Shoulder Elbow Wrist Hip Knee Ankle"),
    "unknown": ("{s}{}", "1 2 3 4 5 6"),
}
TIPS = {"head": (0, 0, 0.25), "hand": (0, 0, -0.05), "foot": (0.13, 0, -0.05)}
Y_UP = Rotation.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]])


def joint_name(link, naming):
    side, _, part = link.rpartition("_")
    if not side:
        return {"pelvis": "Hips", "chest": "Spine", "head": "Head"}[part]
    form, names = NAMINGS[naming]
    name = names.split()[PARTS.index(part)]
    return form.format(name, Side=side.title(), S=side[0].upper(), s=side[0])


def turns(poses):
    """Each link's rotation in its parent's frame, found without Canter's kinematics."""
    local = [Rotation.from_quat(poses[:, 3:7], scalar_first=True)]
    local += [Rotation.identity(len(poses))] * (len(body.LINKS) - 1)
    for angles, link, axis in zip(poses[:, 7:].T, body.HINGE_LINKS, body.HINGE_AXES, strict=True):
        local[link] = local[link] * Rotation.from_rotvec(np.outer(angles, body.AXES[axis]))
    return local


def bvh_text(
    clip, orders=("ZXY",), unit=0.01, world=Y_UP, naming="mixamo", odd_rest=False,
    opens_at_rest=False, root_offset=0, all_move=False, stride=1,
):  # fmt: skip
    poses = clip.poses[::stride]
    if opens_at_rest:
        rest = np.concatenate([[0, 0, 0.88, 1], np.zeros(31)])
        rest[[14, 18]] = -1.5, 1.5
        poses = np.vstack([rest, poses])
    local, count = turns(poses), len(body.LINKS)
    rests = list(Rotation.random(count, rng=0)) if odd_rest else [world] * count
    lines, columns = ["HIERARCHY"], []

    def numbers(vector):
        return " ".join(f"{x:.6g}" for x in np.divide(vector, unit))

    def add(index):
        link, order, parent = body.LINKS[index], orders[index % len(orders)], body.PARENTS[index]
        above = rests[parent] if index else world
        offset = above.apply(link.joint if index else (0, 0, root_offset))
        channels = [f"{axis}rotation" for axis in order]
        columns.append((above * local[index] * rests[index].inv()).as_euler(order, degrees=True))
        if all_move or not index:
            channels += [f"{axis}position" for axis in "XYZ"]
            moves = np.tile(offset, (len(poses), 1)) if index else world.apply(poses[:, :3].copy())
            columns.append(moves / unit)
        lines.append(f"{'JOINT' if index else 'ROOT'} {joint_name(link.name, naming)}\n{{")
        lines.append(f"\tOFFSET {numbers(offset)}\n\tCHANNELS {len(channels)} {' '.join(channels)}")
        for child in (child for child, up in enumerate(body.PARENTS) if up == index):
            add(child)
        if tip := TIPS.get(link.name.rpartition("_")[2]):
            lines.append(f"End Site\n{{\nOFFSET {numbers(rests[index].apply(tip))}\n}}")
        lines.append("}")

    add(0)
    lines += ["MOTION", f"Frames: {len(poses)}", f"Frame Time: {stride / 30:.7f}"]
    rows = (" ".join(f"{x:.6g}" for x in row) for row in np.hstack(columns))
    return "\n".join([*lines, *rows]) + "\n"


def deepmimic_text(clip, loop="wrap"):
    def y_up(vectors):
        return vectors[:, [0, 2, 1]] * [1, 1, -1]

    limbs = ("thigh", "shin", "foot", "arm", "forearm")
    names = ["pelvis", "chest", "head", *(f"{side}_{x}" for side in body.SIDES for x in limbs)]
    local, columns = turns(clip.poses), [np.full(len(clip.poses), 1 / 30), y_up(clip.poses)]
    for index in map(body.NAMES.index, names):
        quaternions = 1.1 * local[index].as_quat()  # Real files are off unit length too.
        if len(body.LINKS[index].limits) == 1:
            columns.append(clip.poses[:, 7:][:, index == body.HINGE_LINKS])
        else:
            columns += [quaternions[:, 3], y_up(quaternions)]
    rows = ",\n".join(map(json.dumps, np.column_stack(columns).round(6).tolist()))
    return f'{{\n"Loop": "{loop}",\n"Frames":\n[\n{rows}\n]\n}}\n'


def distance(clip, other):
    """The furthest that any link is from its place in the other clip, in metres."""
    assert clip.poses.shape == other.poses.shape
    return np.linalg.norm(place(clip.poses).centres - place(other.poses).centres, axis=-1).max()
