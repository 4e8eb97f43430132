"""The glTF files that Canter writes, and what other programs make of them and of its BVH files."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from blender import needs_blender
from clip_files import Y_UP, bvh_text, distance
from game_rig import PNG, WALK, rig_bvh, rig_gltf
from scipy.spatial.transform import Rotation
from written_clips import bones_in_blender, needs_validator, validator_issues

from canter import UsageError
from canter.motion import body, generated_walk, load_clip, write_bvh, write_gltf
from canter.motion.kinematics import poses_of, root_rotations
from canter.motion.reading.bvh import read_bvh
from canter.motion.reading.gltf import animation_curves
from canter.motion.reading.gltf_document import open_gltf
from canter.motion.writing.reverse_retargeting import source_animation


@pytest.fixture(scope="module")
def hero(tmp_path_factory):
    return rig_gltf(tmp_path_factory.mktemp("hero"))


@pytest.fixture(scope="module")
def slower(hero):
    """Another motion than the hero's own, with the hero as its source."""
    clip = load_clip(hero, animation="walk", loop=False)
    return replace(clip, poses=generated_walk(speed=0.6).poses)


def motion_in(file, **settings):
    return load_clip(file, loop=False, t_pose=False, **settings).source.retargeting.source


@pytest.mark.parametrize("suffix", [".glb", ".GLTF"])
def test_the_users_character_is_kept_in_one_file_with_only_the_new_animation(
    hero, slower, tmp_path, suffix
):
    write_gltf(slower, file := tmp_path / f"stroll{suffix}")
    source, written = open_gltf(hero), open_gltf(file)
    assert (written.referenced_files(), written.image(0)) == ([], PNG)
    assert [animation["name"] for animation in written.content["animations"]] == ["stroll"]
    for key in ("asset", "scenes", "materials", "textures", "extensionsUsed"):
        assert written.content[key] == source.content[key]
    for old, new in zip(source.content["nodes"], written.content["nodes"], strict=True):
        assert old == new or (old["name"], new["translation"]) == ("Neck", old["matrix"][12:15])
    old, new = (x.content["meshes"][0]["primitives"][0]["attributes"] for x in (source, written))
    for name, accessor in old.items():
        assert np.array_equal(source.accessor(accessor), written.accessor(new[name]))
    samplers = written.content["animations"][0]["samplers"]
    # The mesh's, the skin's and the key times: nothing is left of the old animations.
    assert len(written.content["accessors"]) == len(old) + 2 + len(samplers)


def test_skin_weights_are_made_to_add_up_to_one(tmp_path):
    content = json.loads((file := rig_gltf(tmp_path)).read_text())
    weights = content["accessors"][content["meshes"][0]["primitives"][0]["attributes"]["WEIGHTS_0"]]
    data = bytearray((tmp_path / "hero.bin").read_bytes())
    start = content["bufferViews"][weights["bufferView"]]["byteOffset"]
    data[start : start + 8] = np.float32([0.6, 0.2]).tobytes()
    (tmp_path / "hero.bin").write_bytes(data)
    write_gltf(load_clip(file, animation="walk"), tmp_path / "a.glb")
    written = open_gltf(tmp_path / "a.glb")
    index = written.content["meshes"][0]["primitives"][0]["attributes"]["WEIGHTS_0"]
    assert written.accessor(index)[:2].ravel() == pytest.approx([0.75, 0.25, 0, 0, 1, 0, 0, 0])


def test_no_index_changes_in_a_file_with_an_unknown_extension(tmp_path):
    content = json.loads((file := rig_gltf(tmp_path)).read_text())
    own = {"ACME_cloth": {"pins": len(content["accessors"]) - 1}}
    file.write_text(json.dumps(content | {"extensionsUsed": [*own], "extensions": own}))
    write_gltf(load_clip(file, animation="walk"), tmp_path / "a.glb")
    written, pins = open_gltf(tmp_path / "a.glb"), own["ACME_cloth"]["pins"]
    assert written.content["extensions"] == own
    assert np.array_equal(written.accessor(pins), open_gltf(file).accessor(pins))


@pytest.mark.parametrize("scale", [(0.01, 0.01, 0.01), (-1, 1, 1), (1, 1.02, 1)], ids=str)
def test_joints_are_where_they_should_be_under_a_turned_and_scaled_node(tmp_path, scale):
    clip = load_clip(rig_gltf(tmp_path, scale), animation="walk", loop=False)
    write_gltf(clip := replace(clip, poses=clip.poses[::-1]), tmp_path / "out.glb")
    wanted, read = source_animation(clip, clip.source), motion_in(tmp_path / "out.glb")
    assert read.positions == pytest.approx(wanted.positions, abs=1e-4 * abs(scale[0]))
    assert np.abs(np.vecdot(read.quaternions, wanted.quaternions)) == pytest.approx(1, abs=1e-6)


def test_a_face_keeps_its_animation_at_the_matching_frames(hero, tmp_path):
    write_gltf(load_clip(hero, animation="walk", frames=(17, 34), loop=False), tmp_path / "a.glb")
    written = open_gltf(tmp_path / "a.glb")
    (animation,) = written.content["animations"]
    (channel,) = (x for x in animation["channels"] if x["target"]["path"] == "weights")
    weights = written.accessor(animation["samplers"][channel["sampler"]]["output"]).reshape(-1, 4)
    assert weights == pytest.approx(np.outer(np.linspace(0.005, 0.01, 18), [1, 2, 3, 4]), abs=1e-6)


def test_quaternions_keep_their_sign_through_whole_turns(tmp_path):
    spin = Rotation.from_rotvec(np.outer(np.linspace(0, 14, len(WALK.poses)), [0, 1, 0]))
    poses = poses_of(WALK.poses[:, :3], spin * root_rotations(WALK.poses), WALK.poses[:, 7:])
    write_gltf(replace(WALK, poses=poses), tmp_path / "a.glb")
    written = open_gltf(tmp_path / "a.glb")
    keys = animation_curves(written, written.content["animations"][0])[0, "rotation"].values
    assert np.vecdot(keys[1:], keys[:-1]).min() > 0.9


def test_the_humanoid_has_its_own_shapes_and_reads_back(tmp_path):
    write_gltf(WALK, file := tmp_path / "walk.glb")
    assert distance(load_clip(file), WALK) < 0.03
    written = open_gltf(file)
    attributes = written.content["meshes"][0]["primitives"][0]["attributes"]
    points, joints = (written.accessor(attributes[x]) for x in ("POSITION", "JOINTS_0"))
    assert np.ptp(points[:, 1]) == pytest.approx(1.62, abs=0.005)
    assert len(np.unique(joints[:, 0])) == len(body.LINKS)


@pytest.mark.parametrize("world", [Y_UP, Rotation.identity()], ids=["y up", "z up"])
def test_a_bvh_skeleton_becomes_a_skin_in_metres_with_y_up(tmp_path, world):
    (source := tmp_path / "walk.bvh").write_text(bvh_text(WALK, world=world, naming="biped"))
    write_gltf(load_clip(source), tmp_path / "walk.glb")
    bones, read = read_bvh(source).animation().joints, motion_in(tmp_path / "walk.glb")
    assert [joint.parent for joint in read.joints] == [joint.parent for joint in bones]
    assert all(a.is_site or a.name == b.name for a, b in zip(bones, read.joints, strict=True))
    assert read.positions[:, 0, 1] == pytest.approx(WALK.poses[:, 2], abs=0.02)
    assert open_gltf(tmp_path / "walk.glb").content["skins"][0]["joints"] == [*range(len(bones))]


def test_a_skeleton_that_has_its_lengths_only_in_its_channels_is_written(tmp_path):
    text = re.sub("OFFSET .*\n\tCHANNELS", "OFFSET 0 0 0\nCHANNELS", bvh_text(WALK, all_move=True))
    (source := tmp_path / "walk.bvh").write_text(text)
    write_gltf(clip := load_clip(source), tmp_path / "a.glb")
    write_bvh(clip, tmp_path / "a.bvh", skeleton="source")
    assert max(distance(load_clip(tmp_path / name), WALK) for name in ("a.glb", "a.bvh")) < 0.03
    written = open_gltf(tmp_path / "a.glb")
    joints = written.content["meshes"][0]["primitives"][0]["attributes"]["JOINTS_0"]
    assert len(np.unique(written.accessor(joints)[:, 0])) == len(body.LINKS)


def test_a_gltf_skeleton_is_written_as_bvh_in_its_own_units(slower, tmp_path):
    write_bvh(slower, tmp_path / "a.bvh", skeleton="source")
    read, wanted = read_bvh(tmp_path / "a.bvh").animation(), source_animation(slower, slower.source)
    names = [[x.name for x in each.joints if not x.is_site] for each in (read, wanted)]
    assert names[0] == names[1]
    assert read.positions == pytest.approx(wanted.positions, abs=1e-4)


def test_the_humanoid_can_be_chosen_for_gltf_and_is_the_default_for_bvh(slower, tmp_path):
    write_gltf(slower, tmp_path / "a.glb", skeleton="humanoid")
    write_bvh(slower, tmp_path / "a.bvh")
    glb, bvh = (motion_in(tmp_path / name) for name in ("a.glb", "a.bvh"))
    assert bvh.positions == pytest.approx(100 * glb.positions, abs=1e-3)
    assert sum(not joint.is_site for joint in bvh.joints) == len(body.LINKS)
    assert bvh.positions[:, 0, 1] == pytest.approx(100 * slower.poses[:, 2], abs=1e-3)


def test_mistakes_are_refused_and_the_source_stays_as_it_is(tmp_path):
    content = json.loads((file := rig_gltf(tmp_path)).read_text())
    content["buffers"][0]["uri"] = (tmp_path / "hero.bin").rename(tmp_path / "data.glb").name
    file.write_text(json.dumps(content))
    clip, before = load_clip(file, animation="walk"), sorted(tmp_path.iterdir())
    for name in ("hero.gltf", "data.glb", "sub/../hero.gltf"):
        with pytest.raises(UsageError, match="would overwrite the clip"):
            write_gltf(clip, tmp_path / name, skeleton="humanoid")
    with pytest.raises(UsageError, match=r"not the name of a \.glb or a \.gltf file"):
        write_gltf(clip, tmp_path / "a.fbx")
    with pytest.raises(UsageError, match="Did you mean 'source'"):
        write_gltf(clip, tmp_path / "a.glb", skeleton="sorce")
    for change, said in (
        ({"buffers": [content["buffers"][0] | {"uri": "lost.bin"}]}, "needs the file 'lost.bin'"),
        ({"images": [{"uri": "lost.png"}]}, "needs the file 'lost.png'"),
        ({"images": [{"uri": "../skin.png"}]}, "folder"),
        ({"meshes": [{"primitives": [{"attributes": {"POSITION": 9999}}]}]}, "not valid glTF"),
        ({"nodes": [x | {"name": "other"} for x in content["nodes"]]}, "has changed"),
    ):
        file.write_text(json.dumps(content | change))
        with pytest.raises(UsageError, match=said):
            write_gltf(clip, tmp_path / "a.glb")
    assert sorted(tmp_path.iterdir()) == before


@pytest.fixture(scope="module")
def each_kind(slower, tmp_path_factory):
    """The humanoid, a BVH skeleton with a plain mesh, and the hero as .glb and as .gltf."""
    folder = tmp_path_factory.mktemp("written")
    (folder / "rig.bvh").write_text(rig_bvh())
    clips = {
        "a.glb": WALK,
        "b.glb": load_clip(folder / "rig.bvh"),
        "c.glb": slower,
        "d.gltf": slower,
    }
    for name, clip in clips.items():
        write_gltf(clip, folder / name)
    return [folder / name for name in clips]


@pytest.mark.slow
@needs_validator
def test_the_khronos_validator_finds_no_error_and_no_warning(each_kind):
    assert validator_issues(*each_kind) == [([], [])] * len(each_kind)


@pytest.mark.slow
@needs_blender
def test_blender_puts_each_bone_where_canter_does(each_kind, slower, tmp_path):
    write_bvh(slower, tmp_path / "a.bvh", skeleton="source")
    write_bvh(load_clip(each_kind[0].with_name("rig.bvh")), tmp_path / "b.bvh", skeleton="source")
    files = [*each_kind, tmp_path / "a.bvh", tmp_path / "b.bvh"]
    for file, bones in zip(files, bones_in_blender(*([file, 20] for file in files)), strict=True):
        motion = motion_in(file)
        size = np.ptp(motion.positions[20], axis=0).max()
        for joint, position in zip(motion.joints, motion.positions[20], strict=True):
            assert joint.is_site or bones[joint.name] == pytest.approx(position, abs=1e-3 * size), (
                file
            )
