"""The commands that write a character's motion: `canter eval` and `canter inspect --preview`."""

import numpy as np
import pytest
from clip_files import bvh_text, distance
from game_rig import WALK, rig_bvh, rig_gltf
from helpers import tiny

import canter
from canter.motion import Clip, generated_walk, load_clip, write_bvh
from canter.motion.reading.bvh import read_bvh
from canter.motion.reading.gltf_document import open_gltf

MIMIC, FRAMES = "canter/Mimic-v0", 10


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with a run of two clips that do not loop, and are longer than the horizon."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "other.bvh").write_text(bvh_text(WALK, naming="biped"))
    part = {"frames": [0, FRAMES - 1], "loop": False}
    clips = [{"path": rig_gltf(folder), "animation": "walk"}, {"path": folder / "other.bvh"}]
    kwargs = {"clips": [clip | part for clip in clips], "horizon": 0.1}
    kwargs |= {"action_scale": 1e-3, "tolerance": 2}  # So that an untrained agent does not fail.
    canter.train(MIMIC, steps=128, out=folder / "run", settings=tiny(env={"kwargs": kwargs}))
    return folder


def names(file):
    return [node["name"] for node in open_gltf(file).content["nodes"]]


@pytest.mark.slow
def test_eval_writes_the_whole_clip_as_performed_in_both_formats(project, cli, tmp_path):
    result = cli("eval", project / "run", "--episodes=1", "--gltf=a.glb", "--bvh=a.bvh")
    assert (result.code, "fell" in result.err) == (0, False), result.err
    assert names(tmp_path / "a.glb") == names(project / "hero.gltf")
    on_hero, on_humanoid = (load_clip(x, loop=False, t_pose=False) for x in ("a.glb", "a.bvh"))
    assert len(on_hero.poses) == FRAMES
    assert np.abs(on_hero.poses - on_humanoid.poses)[:, 7:].mean() < 0.04
    source = load_clip(project / "hero.gltf", animation="walk").source.retargeting.source
    assert on_hero.source.retargeting.source.positions[0] == pytest.approx(
        source.positions[0], abs=0.05
    )


@pytest.mark.slow
def test_the_skeleton_is_that_of_the_clip_that_was_played(project, tmp_path):
    agent, files = (
        canter.load(project / "run"),
        {"bvh": tmp_path / "a.bvh", "gltf": tmp_path / "a.gltf"},
    )
    canter.evaluate(agent, project / "run/config.yaml", 1, seed=1, skeleton="source", **files)
    assert read_bvh(files["bvh"]).joints == read_bvh(project / "other.bvh").joints
    assert "Bip01 L Calf" in names(files["gltf"])


@pytest.mark.slow
def test_straying_is_reported_and_only_a_fall_ends_the_motion(project, cli, tmp_path):
    def written(*flags):
        result = cli("eval", project / "run", "--episodes=1", "--bvh=a.bvh", *flags)
        return " ".join(result.err.split()), len(read_bvh(tmp_path / "a.bvh").values)

    said, whole = written()
    assert "strayed" not in said
    said, frames = written("--set=env.kwargs.tolerance=1e-4")
    assert f"strayed beyond the tolerance in {whole - 1} frames, first after 0.0 s" in said
    assert frames == whole
    walk = "--set=env.kwargs.clips=walk.bvh", "--set=env.kwargs.tolerance=1e-4"
    write_bvh(generated_walk(), tmp_path / "walk.bvh")
    assert written(*walk, "--set=env.kwargs.horizon=0.2")[1] == 7
    said, frames = written(*walk, "--set=env.kwargs.horizon=10")
    assert f"fell after {(frames - 1) / 30:.1f} s, so the motion in a.bvh ends there" in said
    assert frames < 150


@pytest.mark.slow
def test_eval_refuses_wrong_names_and_overwrites_no_clip_of_the_list(project, cli, tmp_path):
    before = (project / "other.bvh").read_bytes()
    for flags, said in (
        (["--gltf=a.bvh"], "not the name of a .glb or a .gltf file"),
        (["--gltf=a.glb", "--skeleton=mine"], "no skeleton 'mine'"),
        (["--skeleton=source"], "no BVH or glTF file"),
        (["--gltf=a.glb", "--bvh", project / "other.bvh"], "would overwrite the clip"),
    ):
        result = cli("eval", project / "run", *flags)
        assert (result.code, said in " ".join(result.err.split())) == (2, True), result.err
    assert ((project / "other.bvh").read_bytes(), list(tmp_path.iterdir())) == (before, [])


def test_inspect_previews_a_clip_on_either_skeleton(cli, tmp_path):
    (source := tmp_path / "hero.bvh").write_text(rig_bvh(Clip(WALK.poses[:FRAMES])))
    assert cli("inspect", source, "--preview=new/a.glb").code == 0
    assert "LeftHandIndex1" in names(tmp_path / "new/a.glb")
    cli("inspect", source, "--preview=a.gltf", "--skeleton=Humanoid")
    assert "LeftHandIndex1" not in names(tmp_path / "a.gltf")
    assert distance(load_clip("a.gltf", loop=False), load_clip(source, loop=False)) < 0.04
    cli("inspect", source, "--preview=a.bvh", "--skeleton=source")
    assert read_bvh(tmp_path / "a.bvh").joints == read_bvh(source).joints
    assert "or a .gltf file" in cli("inspect", source, "--preview=a.fbx").err
    assert "no BVH or glTF" in cli("inspect", source, "--preview=a.gif", "--skeleton=source").err
