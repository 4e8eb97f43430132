"""Reading, retargeting and writing motion clips."""

import json
import logging
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from clip_files import PARTS, Y_UP, bvh_text, deepmimic_text, distance, joint_name
from helpers import shared
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from canter import UsageError
from canter.motion import Clip, body, generated_walk, load_clip, write_bvh
from canter.motion.kinematics import place

WALK = generated_walk()
BVH, DEEPMIMIC = bvh_text(WALK), deepmimic_text(WALK)
HEADER_LINES = BVH.partition("Frame Time")[0].count("\n") + 1
SHORT = Clip(WALK.poses[:4])


def saved(folder, text, name="clip.bvh"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


VARIATIONS = {
    "plain": BVH,
    "mixed orders": bvh_text(WALK, orders=("ZYX", "XYZ", "YXZ")),
    "any unit": bvh_text(WALK, unit=0.056444, naming="daz"),
    "z up": bvh_text(WALK, world=Rotation.identity(), naming="biped"),
    "facing back": bvh_text(WALK, world=Y_UP * Rotation.from_euler("z", 2.5), naming="joints"),
    "opens at rest": bvh_text(WALK, opens_at_rest=True),
    "inhuman zero pose": bvh_text(WALK, odd_rest=True),
    "root offset and 6 channels": bvh_text(WALK, root_offset=0.9, all_move=True),
    "15 Hz": bvh_text(WALK, stride=2),
    "capitals and CRLF": "\ufeff" + BVH.upper().replace("\n", " \t\r\n", 90).replace(" 0.", " ."),
    "UTF-16": BVH.encode("utf-16"),
    "braces beside names": BVH.replace("\n{", " {"),
    "other names": re.sub(r"mixamorig:(\w+)", r"mixamorig\1_jnt", BVH),
    "helper joint": BVH.replace(
        "JOINT Spine", "JOINT Mesh\n{\nOFFSET 900 900 0\nCHANNELS 0\n}\nJOINT Spine"
    ),
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_each_way_of_writing_bvh_gives_the_same_motion(tmp_path, name):
    clip = load_clip(saved(tmp_path, VARIATIONS[name]))
    assert clip.loops
    assert distance(clip, WALK) < 0.03
    np.testing.assert_allclose(clip.travel, WALK.travel, atol=0.01)


def test_deepmimic_files_give_the_motion_exactly(tmp_path):
    clip = load_clip(saved(tmp_path, DEEPMIMIC, "walk.txt"))
    assert clip.loops
    assert distance(clip, WALK) < 0.003
    assert not load_clip(saved(tmp_path, deepmimic_text(WALK, "none"), "once.txt")).loops


def test_written_bvh_reads_back(tmp_path):
    write_bvh(WALK, tmp_path / "walk.bvh")
    assert distance(load_clip(tmp_path / "walk.bvh"), WALK) < 0.03


def test_overrides_take_the_place_of_each_guess(tmp_path):
    file = saved(tmp_path, BVH)
    assert load_clip(file, scale=0.02).travel[0] == pytest.approx(2 * WALK.travel[0], abs=0.02)
    assert load_clip(file, facing="-Z").travel[0] < -1
    assert load_clip(file, up="-y", loop=False).poses[:, 2].mean() > 0.6
    assert distance(load_clip(file, up="-y", loop=False), WALK) > 0.5
    assert len(load_clip(file, t_pose=True, loop=False).poses) == len(WALK.poses) - 1
    part = load_clip(file, frames=[5, 20])
    assert (len(part.poses), part.loops) == (16, False)
    assert load_clip(file, frames=[5, 20], loop=True).loops
    np.testing.assert_allclose(load_clip(file, goal=[0, 4]).travel, WALK.travel[::-1], atol=0.01)


def test_joints_can_be_mapped_and_a_wrong_map_lists_them(tmp_path):
    file = saved(tmp_path, bvh_text(WALK, naming="unknown"))
    links = [f"{side}_{part}" for side in body.SIDES for part in PARTS]
    joints = {link: joint_name(link, "unknown") for link in links}
    assert distance(load_clip(file, joints=joints), WALK) < 0.03
    said = "l4 was taken for left_shin, but is not below l5.*NAME.*joints are Hips, Spine, Head, r1"
    with pytest.raises(UsageError, match=said):
        load_clip(file, joints=joints | {"left_thigh": "l5", "left_shin": "l4"})


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.bvh", BVH[:-40], f"line {HEADER_LINES + 35}: the skeleton has 48 channels"),
        ("a.bvh", "\n".join(BVH.split("\n")[:7]), "line 7: the file is cut short"),
        ("a.bvh", BVH.replace("Zrotation", "Wrotation", 1), "line 5: expected 'XPOSITION' or"),
        ("a.bvh", BVH[:-1].rpartition(" ")[0] + " nan", "expected a number, and found 'nan'"),
        ("a.bvh", BVH.replace("0.0333333", "0"), f"line {HEADER_LINES}: the frame time is 0"),
        ("a.bvh", "HIERARCHY\nROOT a {\n" + "JOINT b {\n" * 10**5, "line 130: .* 128 levels"),
        ("a.bvh", "HIERARCHY\nROOT a {\n" + "JOINT b { OFFSET 0 0 0 }\n" * 10**5, "1,000 joints"),
        ("a.bvh", BVH.replace("0.0333333", "1") + BVH.split("\n", HEADER_LINES)[-1] * 20, "of 600"),
        ("a.bvh", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.txt", DEEPMIMIC[:-100], "line 39: it is cut short"),
        ("a.txt", DEEPMIMIC.replace("],", ", 1],", 2), "line 5: frame 0 should have the 44"),
        ("a.txt", "[" * 10**5, "nested too deeply"),
        ("a.c3d", "", "is not a clip"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_bad_clip_is_refused_with_its_line(tmp_path, name, text, said):
    with pytest.raises(UsageError, match=said):
        load_clip(saved(tmp_path, text, name))


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge.bvh").open("wb") as file:
        file.truncate(2**32)
    with pytest.raises(UsageError, match="limit of 64 MB"):
        load_clip(tmp_path / "huge.bvh")


def test_a_wrong_frame_count_is_a_warning(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        clip = load_clip(saved(tmp_path, BVH.replace("Frames: 35", "Frames: 999999999")))
    assert len(clip.poses) == 35
    assert "says that it has 999,999,999 frames, but has 35" in caplog.text


WORDS = ["", "0", "-1e9", "1e999", "1e-30", "7", "{", "}", "[", "]", "JOINT", "null", "\n", "\0"]


@pytest.mark.parametrize("name", ["a.bvh", "a.txt"])
@given(data=st.data())
def test_an_altered_clip_is_an_error_or_a_valid_result(name, data):
    words = (bvh_text if name == "a.bvh" else deepmimic_text)(SHORT).split(" ")
    places = st.integers(0, len(words) - 1)
    for index in data.draw(st.lists(places, min_size=1, max_size=3)):
        words[index] = data.draw(st.sampled_from(WORDS)) + "," * words[index].endswith(",")
    with tempfile.TemporaryDirectory() as folder:
        try:
            clip = load_clip(
                saved(Path(folder), " ".join(words[: data.draw(st.none() | places)]), name)
            )
        except UsageError as error:
            assert name in str(error)
            return
    assert np.isfinite(clip.poses).all()
    assert (clip.poses[:, 7:] == clip.poses[:, 7:].clip(body.LOWEST, body.HIGHEST)).all()


@pytest.mark.parametrize(
    ("name", "frames", "travel"),
    [
        ("humanoid3d_walk.txt", 39, 1.2386),
        ("humanoid3d_run.txt", 25, 2.8454),
        ("humanoid3d_backflip.txt", 29, -1.0786),
        *((f"{name}.bvh", None, None) for name in ("cmu_12_01_walk", "cmu_131_03_hop")),
        *((f"{name}.bvh", None, None) for name in ("fair_jumping", "mass_run", "mass_walk")),
        *((f"{name}.bvh", None, None) for name in ("rokoko_dance", "woody_walk_normal")),
    ],
)
def test_real_clips_stand_upright_on_the_ground(cli, name, frames, travel):
    clip = load_clip(file := shared(f"motion/{name}"))
    centres, clearances = place(clip.poses)
    assert clearances.min() > -1e-5
    assert np.quantile(clearances[:, body.FEET].min(1), 0.1) < 0.01
    aloft = ndimage.label(clearances.min(1) > 0.04)[0]
    assert np.bincount(aloft)[1:].max(initial=0) <= 31  # No flight lasts over a second.
    assert np.median(centres[:, body.NAMES.index("head"), 2]) > 1.1
    if frames:
        assert json.loads(cli("inspect", file, "--json").out)["frames"] == frames
        assert clip.travel[0] == pytest.approx(travel, abs=1e-3)


@pytest.mark.slow
def test_inspect_says_how_the_skeleton_was_understood_and_previews_it(cli, python, tmp_path):
    file = saved(tmp_path, bvh_text(Clip(WALK.poses[:8]), opens_at_rest=True, naming="biped"))
    said = json.loads(cli("inspect", file, "--json", "--preview", "out.bvh").out)
    joints = said["skeleton"].pop("joints")
    assert (said["kind"], said["frames"], said["seconds"]) == ("clip", 9, 0.2667)
    assert said["skeleton"] == {"up": "y", "facing": "z", "scale": 0.01, "t_pose": True}
    assert joints["left_shin"] == "Bip01 L Calf"
    assert distance(load_clip("out.bvh"), load_clip(file)) < 0.03
    assert "overwrite the clip" in cli("inspect", file, "--preview", file).err
    assert "Did you mean 'frames'" in cli("inspect", file, "--set", "frame=[1, 4]").err
    result = python(
        "-m",
        "canter",
        "inspect",
        file,
        "--set=frames=[1, 4]",
        "--set=loop=false",
        "--preview",
        "a.gif",
    )
    assert (result.code, result.err) == (0, "")
    with Image.open("a.gif") as film:
        assert film.n_frames == 4
