"""Reading a skeleton's animation from FBX files."""

import json
import sys

import numpy as np
import pytest
from scene_files import TIMES, Fbx, human_positions, walk_in_world
from scipy.spatial.transform import Rotation

from canter import UsageError
from canter.motion import load_clip
from canter.motion.clips.settings import ClipSettings
from canter.motion.reading import fbx

pytest.importorskip("ufbx")
pytestmark = [pytest.mark.slow, pytest.mark.system]

POSITIONS = walk_in_world()[0]


def read(file, **settings):
    return fbx.read_fbx(file, ClipSettings(path=file, **settings))


def assert_walks(animation, positions=POSITIONS):
    np.testing.assert_allclose(human_positions(animation), positions, atol=1e-4)


def test_an_empty_or_motionless_take_is_no_rival(tmp_path, cli):
    scene = Fbx()
    nodes = scene.human()
    scene.take("Take 001", (0, 3))
    scene.take("Pose")
    scene.channel(nodes[1], "Rotation", [0, 1], [[10, 0, 0]] * 2)
    with pytest.raises(UsageError, match="no joint moves in 'Take 001', 'Pose'"):
        read(scene.save(tmp_path / "a.FBX"))
    scene.walk(nodes, "mixamo.com").save(tmp_path / "a.FBX")
    facts = json.loads(cli("inspect", "a.FBX", "--json").out)
    assert [facts[x] for x in ("format", "animation", "frames")] == [
        "fbx",
        "mixamo.com",
        len(TIMES),
    ]


def test_takes_may_be_spans_of_the_same_keys(tmp_path):
    scene = Fbx()
    nodes = scene.human()
    scene.walk(nodes, "Part", span=(0.1, 0.5)).walk(nodes, "All", span=(-1, 8))
    with pytest.raises(UsageError, match="2 animations: 'Part', 'All'"):
        read(scene.save(tmp_path / "a.fbx"))
    assert_walks(read(tmp_path / "a.fbx", animation="Part"), POSITIONS[3:16])
    assert_walks(read(tmp_path / "a.fbx", animation="All"))


def test_pre_rotations_and_orders_of_rotation_are_applied(tmp_path):
    scene, angles = Fbx(), [20, -30, 40]
    nodes = scene.human(PreRotation=angles, RotationOrder=5)
    scene.walk(nodes, before=Rotation.from_euler("xyz", angles, degrees=True), order="zyx")
    assert_walks(read(scene.save(tmp_path / "a.fbx")))


@pytest.mark.parametrize(
    ("settings", "holder", "unit"),
    [
        ({"UpAxis": 2, "FrontAxis": 1, "FrontAxisSign": -1}, {"Lcl_Rotation": [90, 0, 0]}, 1),
        ({"UnitScaleFactor": 2.54}, {"Lcl_Scaling": [1 / 0.0254] * 3}, 0.0254),
    ],
)
def test_the_files_axes_and_units_are_understood(tmp_path, settings, holder, unit):
    scene = Fbx(**settings)
    scene.walk(scene.human(scene.node("Armature", kind="Null", **holder)))
    animation = read(scene.save(tmp_path / "a.fbx"))
    assert (animation.up, animation.unit, animation.mirrored) == ("y", pytest.approx(unit), False)
    np.testing.assert_allclose(unit * human_positions(animation), POSITIONS, atol=1e-4)


def test_left_handed_axes_are_mirrored_without_mirroring_the_joints(tmp_path):
    scene = Fbx(CoordAxisSign=-1)
    animation = read(scene.walk(scene.human()).save(tmp_path / "a.fbx"))
    assert_walks(animation, POSITIONS * [-1, 1, 1])
    assert not animation.mirrored


def test_keys_need_not_be_at_the_rate_that_the_file_states_nor_on_bones(tmp_path):
    scene = Fbx()
    scene.walk(scene.human(kind="Null"), times=2 + TIMES * 0.3)
    animation = read(scene.save(tmp_path / "a.fbx"))
    assert_walks(animation)
    assert (animation.frame_seconds, animation.start_seconds) == pytest.approx((0.01, 2))


def test_a_file_without_a_clip_is_refused_with_the_cause(tmp_path):
    still, cube, endless = Fbx(), Fbx(), Fbx()
    still.human()
    cube.take("Spin")
    cube.channel(cube.node("Cube", kind="Null"), "Rotation", [0, 1], np.eye(3)[:2])
    endless.walk(endless.human(), times=TIMES * 1e6)
    causes = {still: r"has no animation\.", cube: r"no skeleton\.", endless: "limit of 600"}
    for scene, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            read(scene.save(tmp_path / "a.fbx"))


@pytest.mark.parametrize("data", [b"", b"v 0 0 0\nf 1 1 1\n", b"Kaydara FBX Binary  \0\x1a\0\xe8"])
def test_another_format_is_refused(tmp_path, data):
    (tmp_path / "a.fbx").write_bytes(data)
    with pytest.raises(UsageError, match="cut short or damaged, or is not an FBX file"):
        read(tmp_path / "a.fbx")


@pytest.mark.parametrize("share", [0.3, 0.97])
def test_a_text_file_that_is_cut_short_is_refused(tmp_path, share):
    scene = Fbx()
    data = scene.walk(scene.human()).save(file := tmp_path / "a.fbx").read_bytes()
    file.write_bytes(data[: data.index(b"\n", int(share * len(data))) + 1])
    with pytest.raises(UsageError, match="cut short"):
        read(file)


@pytest.mark.parametrize(
    ("script", "seconds", "cause"),
    [("import os; os._exit(139)", 60, "it crashed"), ("import time; time.sleep(60)", 0.1, "limit")],
)
def test_a_reader_that_dies_or_hangs_gives_a_message(tmp_path, monkeypatch, script, seconds, cause):
    (tmp_path / "worker.py").write_text(script)
    monkeypatch.setattr(fbx, "_WORKER", tmp_path / "worker.py")
    monkeypatch.setattr(fbx, "MAX_WORK_SECONDS", seconds)
    with pytest.raises(UsageError, match=cause):
        read(Fbx().save(tmp_path / "a.fbx"))


def test_a_missing_extra_gives_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ufbx", None)
    with pytest.raises(UsageError, match=r'pip install "canter\[fbx\]"'):
        load_clip(Fbx().save(tmp_path / "a.fbx"))
