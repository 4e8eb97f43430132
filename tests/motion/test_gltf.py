"""Reading a skeleton's animation from glTF and GLB files."""

import json

import numpy as np
import pytest
from clip_files import bvh_text, distance
from scene_files import (
    NAMES,
    TIMES,
    TRAVEL,
    WALK,
    Gltf,
    human_positions,
    walk_in_world,
    walking_gltf,
)
from scipy.spatial.transform import Rotation

from canter import UsageError
from canter.motion import body, load_clip
from canter.motion.clips.settings import ClipSettings
from canter.motion.kinematics import place
from canter.motion.reading.gltf import read_gltf
from canter.motion.reading.gltf_document import open_gltf
from canter.motion.reading.keyframes import timeline

POSITIONS, ROTATIONS = walk_in_world()


def read(file, **settings):
    return read_gltf(file, ClipSettings(path=file, **settings))


def assert_walks(animation, positions=POSITIONS):
    np.testing.assert_allclose(human_positions(animation), positions, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "uri", "data"),
    [
        ("a.glb", None, None),
        ("a.GLB", None, None),
        ("a.gltf", None, None),
        ("a.gltf", "a.bin", "a.bin"),
        ("a.gltf", "./my%20w%C3%A4lk.bin", "my wälk.bin"),
        ("a.gltf", "data/a b.bin", "data/a b.bin"),
        ("a.gltf", "data\\a.bin", "data/a.bin"),
        ("a.glb", "a.bin", "a.bin"),
    ],
)
def test_the_data_may_be_anywhere_that_the_format_allows(tmp_path, name, uri, data):
    document = walking_gltf()
    if data:
        (tmp_path / "data").mkdir()
        (tmp_path / data).write_bytes(document.data)
    animation = read(document.save(tmp_path / name, uri))
    assert_walks(animation)
    assert (animation.name, animation.up, animation.file_frames) == ("Walk", "y", len(TIMES))
    for index, joint in enumerate(animation.joints):
        assert (animation.rotations(index).inv() * ROTATIONS[joint.node]).magnitude().max() < 1e-5


def test_a_glb_gives_the_clip_that_a_bvh_of_the_same_motion_gives(tmp_path):
    (tmp_path / "a.bvh").write_text(bvh_text(WALK))
    clip = load_clip(walking_gltf().save(tmp_path / "a.glb"))
    assert distance(clip, load_clip(tmp_path / "a.bvh")) < 0.01


def test_a_mirrored_armature_gives_the_mirror_image_of_the_clip(tmp_path):
    document = Gltf()
    document.walk(document.human(document.node(scale=[-1, 1, 1])))
    files = document.save(tmp_path / "a.glb"), walking_gltf().save(tmp_path / "b.glb")
    mirrored, plain = (place(load_clip(file).poses).centres for file in files)
    sides = {"left": "right", "right": "left"}
    names = ("_".join(sides.get(word, word) for word in name.split("_")) for name in body.NAMES)
    swapped = [body.NAMES.index(name) for name in names]
    np.testing.assert_allclose(mirrored[:, swapped] * [1, -1, 1], plain, atol=0.005)


def test_inspect_takes_the_name_of_an_animation(tmp_path, cli):
    document = Gltf()
    nodes = document.human()
    document.walk(nodes, "Half", TIMES[:16], slice(16)).walk(nodes, None).save(tmp_path / "a.glb")
    refused = cli("inspect", "a.glb")
    assert refused.code == 2 and "has 2 animations: 'Half', '1'." in refused.err
    for name, frames in ("half", 16), (1, len(TIMES)):
        facts = json.loads(cli("inspect", "a.glb", "--set", f"animation={name}", "--json").out)
        assert (facts["format"], facts["frames"]) == ("gltf", frames)
    assert "no animation 'Run'. Choose from: 'Half', '1'" in (
        cli("inspect", "a.glb", "--set", "animation=Run").err
    )


def test_accessors_may_be_interleaved_normalised_or_sparse(tmp_path):
    document, rows = Gltf(), np.arange(12, dtype="float32").reshape(3, 4)
    view = document.view(rows, byteStride=16)
    document.accessor(rows[:, :2], bufferView=view, byteOffset=8)
    document.accessor([-128, -127, 0, 127], "int8", normalized=True)
    document.accessor([0, 13107, 65535], "uint16", normalized=True)
    indices = {"bufferView": document.view(np.uint8([0, 2])), "componentType": 5121}
    values = {"bufferView": document.view(np.float32([7, 9]))}
    sparse = {"count": 2, "indices": indices, "values": values}
    document.accessor([1, 2, 3], sparse=sparse)
    document.add("accessors", count=4, type="SCALAR", componentType=5126, sparse=sparse)
    opened = open_gltf(document.save(tmp_path / "a.glb"))
    expected = [2, 3, 6, 7, 10, 11], [-1, -1, 0, 1], [0, 0.2, 1], [7, 2, 9], [7, 0, 9, 0]
    for index, numbers in enumerate(expected):
        assert opened.accessor(index).ravel().tolist() == pytest.approx(numbers)


@pytest.mark.parametrize(
    ("interpolation", "keys", "heights"),
    [
        ("LINEAR", [1, 3], lambda t: 1 + t),
        ("STEP", [1, 3], lambda t: np.where(t < 1.999, 1, 3)),
        ("CUBICSPLINE", [99, 0, 1, 13, 10, 99], lambda t: t + t**3),
    ],
)
def test_frames_between_keys_follow_the_curve(tmp_path, interpolation, keys, heights):
    document = Gltf()
    hips = document.human()[0]
    document.animation()
    document.channel(hips, "translation", [5, 7], np.outer(keys, [0, 1, 0]), interpolation)
    animation = read(document.save(tmp_path / "a.glb"))
    assert (animation.file_frames, animation.start_seconds) == (61, 5)
    np.testing.assert_allclose(animation.positions[:, 0, 1], heights(animation.times), atol=1e-6)


def test_rotations_turn_evenly_the_short_way_and_hold_outside_their_keys(tmp_path):
    document = Gltf()
    hips = document.human()[0]
    document.animation()
    turned = -Rotation.from_rotvec([0, 3, 0]).as_quat()
    document.channel(hips, "rotation", [0.5, 1.5], [[0, 0, 0, 1], turned])
    document.channel(hips, "translation", [0, 0.1, 2], np.eye(3))
    animation = read(document.save(tmp_path / "a.glb"))
    expected = np.outer(3 * np.clip(animation.times - 0.5, 0, 1), [0, 1, 0])
    np.testing.assert_allclose(animation.rotations(0).as_rotvec(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "frames", "rate"),
    [
        ((1 + np.arange(70_000)) / 120, 70_000, 120),
        (np.arange(100) * 1.001 / 30, 100, 29.97),
        (np.arange(13) / 12, 13, 12),
        (np.round(np.arange(121) / 120, 3), 121, 120),
        (np.array([0, 1, 2, 9, 100]) / 100, 101, 100),
        (np.array([0, 5, 12, 31]) / 24, 32, 24),
        (np.array([0, 0.5, 1]), 31, 30),
        (np.array([0, 0.2171, 0.7313, 1]), 31, 30),
        (np.array([0, 0.499, 0.5, 1]), 31, 30),
    ],
)
def test_the_frames_are_those_on_which_the_keys_were_set(keys, frames, rate):
    line = timeline(keys.astype("float32").astype(float))
    assert line.length == frames
    assert 1 / line.frame_seconds == pytest.approx(rate, rel=1e-4)


def test_stepped_keys_on_every_frame_are_each_read_once(tmp_path):
    document = Gltf()
    document.walk(document.human(), times=TIMES + 1 / 30, interpolation="STEP")
    animation = read(file := document.save(tmp_path / "a.glb"), frames=(3, 20))
    assert_walks(animation, POSITIONS[3:21])
    assert (animation.file_frames, animation.start_seconds) == (len(TIMES), pytest.approx(4 / 30))
    assert_walks(read(file))


@pytest.mark.parametrize("as_matrix", [False, True])
@pytest.mark.parametrize("scale", [(0.01, 0.01, 0.01), (1, 1.2, 0.9), (-1, 1, 1), (-2, -2, -2)])
def test_the_nodes_above_a_skeleton_place_it(tmp_path, scale, as_matrix):
    document, turn, matrix = Gltf(), Rotation.from_rotvec([1.5, 0.2, 0]), np.eye(4)
    matrix[:3] = np.column_stack([turn.as_matrix() * scale, [1, 2, 3]])
    parts = {"translation": [1, 2, 3], "rotation": turn.as_quat().tolist(), "scale": scale}
    top = document.node(**{"matrix": matrix.T.ravel().tolist()} if as_matrix else parts)
    document.walk(document.human(document.node(top, name="Armature")))
    animation = read(document.save(tmp_path / "a.glb"))
    assert_walks(animation, POSITIONS @ matrix[:3, :3].T + [1, 2, 3])
    assert animation.mirrored == (np.prod(scale) < 0)
    if np.ptp(np.abs(scale)) == 0:
        for index, joint in list(enumerate(animation.joints))[1:]:
            bones = animation.positions[:, index] - animation.positions[:, joint.parent]
            in_parent = animation.rotations(joint.parent).apply(bones, inverse=True)
            assert np.ptp(in_parent, axis=0).max() < 1e-5


def test_travel_may_be_on_the_armature_and_a_joint_may_be_scaled_away(tmp_path):
    document = Gltf()
    nodes = document.human(armature := document.node(name="Armature"))
    document.node(document.node(nodes[1], name="Hidden", scale=[0, 0, 0]), name="Tip")
    document.walk(nodes).channel(armature, "translation", TIMES, TRAVEL)
    assert_walks(read(document.save(tmp_path / "a.glb")), POSITIONS + TRAVEL[:, None])


@pytest.mark.parametrize("moving", [slice(None), slice(-1, None)])
def test_a_skeleton_needs_no_skin(tmp_path, moving):
    document = Gltf()
    document.node(top := document.node(name="Scene"), name="Camera", camera=0)
    document.walk(document.human(top, has_skin=False))
    channels = document.content["animations"][0]["channels"]
    channels[:] = channels[1:][moving] + channels[-3:]
    animation = read(document.save(tmp_path / "a.glb"))
    assert sorted(joint.name for joint in animation.joints) == sorted(NAMES)


@pytest.mark.parametrize(("offset", "tips"), [([0, 2, 0], [[0, 6, 2]]), ([2, 0, 0], [])])
def test_a_last_bone_gets_a_tip_where_bones_point_along_y(tmp_path, offset, tips):
    document, node = Gltf(), None
    for _ in range(3):
        document.add("skins", joints=[node := document.node(node, translation=offset)])
    document.animation()
    document.channel(node, "rotation", [0, 1], [[0, 0, 0, 1], [0.5**0.5, 0, 0, 0.5**0.5]])
    animation = read(document.save(tmp_path / "a.glb"))
    sites = [index for index, joint in enumerate(animation.joints) if joint.is_site]
    assert animation.positions[-1, sites].round(4).tolist() == tips


def test_skins_on_one_skeleton_are_one_character(tmp_path):
    document = Gltf()
    nodes = document.human(has_skin=False)
    hair = [document.node(nodes[2], name="Hair")]
    for _ in range(20):
        hair.append(document.node(hair[-1]))
    document.node(nodes[2], name="Hat", mesh=0)
    for joints in (nodes[:9], nodes[:1] + nodes[9:], hair, [document.node(name="Door")]):
        document.add("skins", joints=joints)
    animation = read(document.walk(nodes).save(tmp_path / "a.glb"))
    assert_walks(animation)
    assert sorted(joint.node for joint in animation.joints) == nodes + hair


@pytest.mark.parametrize("has_skin", [True, False])
def test_of_several_characters_the_one_that_moves_or_is_named_is_read(tmp_path, has_skin):
    document = Gltf()
    top = document.node(name="Scene")
    ann, bob = (
        document.human(document.node(top, name=name, translation=[x, 0, 0]), has_skin)
        for x, name in enumerate(["Ann", "Bob"])
    )
    shifted = POSITIONS + np.array([1, 0, 0])
    assert_walks(read(document.walk(bob).save(tmp_path / "a.glb")), shifted)
    document.channel(ann[0], "translation", TIMES, TRAVEL)
    with pytest.raises(UsageError, match=r"2 characters: 'Ann', 'Bob'\. .*character: NAME"):
        read(document.save(tmp_path / "a.glb"))
    assert_walks(read(tmp_path / "a.glb", character="Bob"), shifted)


def test_an_animation_in_which_no_joint_moves_is_no_rival(tmp_path):
    document = Gltf()
    nodes, camera = document.human(), document.node(camera=0)
    document.animation("Empty")
    document.animation("Pose")
    document.channel(nodes[1], "rotation", [0, 1], [[0, 0, 0, 1], [0, 0, 0, -1]])
    document.animation("Others")
    document.channel(camera, "translation", [0, 9], np.eye(3)[:2])
    document.channel(nodes[2], "weights", [0, 9], [0, 1])
    with pytest.raises(UsageError, match=r"no animation of its .* 'Empty', 'Pose', 'Others'"):
        read(document.save(tmp_path / "a.glb"))
    with pytest.raises(UsageError, match="'Others' has no keys for the skeleton"):
        read(tmp_path / "a.glb", animation="Others")
    assert read(tmp_path / "a.glb", animation="Pose").file_frames == 31
    document.walk(nodes).channel(camera, "translation", [0, 9.01], np.eye(3)[:2])
    assert_walks(read(document.save(tmp_path / "a.glb")))


def test_animations_of_one_name_can_be_told_apart(tmp_path):
    document = Gltf()
    document.walk(nodes := document.human()).walk(nodes, times=TIMES[:9], frames=slice(9))
    with pytest.raises(UsageError, match=r"'Walk', 'Walk\.1'"):
        read(document.save(tmp_path / "a.glb"))
    assert read(tmp_path / "a.glb", animation="Walk.1").file_frames == 9


def test_only_compression_of_the_animation_is_refused(tmp_path):
    document = walking_gltf()
    draco = {"KHR_draco_mesh_compression": {"bufferView": document.view(np.ones(9))}}
    points = document.add("accessors", count=10**9, type="VEC3", componentType=5126)
    document.add("meshes", primitives=[{"attributes": {"POSITION": points}, "extensions": draco}])
    document.content["extensionsRequired"] = list(draco)
    assert_walks(read(document.save(tmp_path / "a.glb")))
    document.content["bufferViews"][0]["extensions"] = {"EXT_meshopt_compression": {}}
    with pytest.raises(UsageError, match=r"compressed with meshopt.* without compression"):
        read(document.save(tmp_path / "a.glb"))
