"""The humanoid's motion, put back on the skeleton that its clip came from."""

from dataclasses import replace

import numpy as np
import pytest
from game_rig import ANKLE_HEIGHT, FLOOR, WALK, rig_bvh
from scipy.spatial.transform import Rotation

from canter.motion import Clip, body, generated_walk, load_clip, write_bvh
from canter.motion.kinematics import link_frames, place, poses_of
from canter.motion.reading.bvh import read_bvh

STANDING = np.array([0, 0, 0.8814, 1, *np.zeros(31)])


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("rig") / "hero.bvh").write_text(rig_bvh())
    return file


@pytest.fixture
def written(file, tmp_path):
    """Writes poses on the rig's skeleton, and returns the `Animation` that the file then holds."""

    def write(poses=None, **settings):
        clip = load_clip(file, **{"loop": False} | settings)
        clip = clip if poses is None else replace(clip, poses=poses, loops=False)
        write_bvh(clip, tmp_path / "out.bvh", skeleton="source")
        return read_bvh(tmp_path / "out.bvh").animation()

    return write


def index(motion, name):
    return [joint.name for joint in motion.joints].index(name)


def track(motion, name):
    return motion.positions[:, index(motion, name)]


def local(motion, name):
    joint = index(motion, name)
    return motion.rotations(motion.joints[joint].parent).inv() * motion.rotations(joint)


def with_angle(poses, link, axis, angles):
    poses = np.array(poses)
    (column,) = np.flatnonzero(
        (body.NAMES.index(link) == body.HINGE_LINKS) & (axis == body.HINGE_AXES)
    )
    poses[:, 7 + column] += angles
    return poses


@pytest.mark.parametrize("settings", [{}, {"goal": (-2, 1)}, {"frames": (8, 30)}], ids=str)
def test_a_clip_comes_back_as_its_source_in_place_and_heading(file, written, settings):
    first, last = settings.get("frames", (0, len(WALK.poses)))
    source = read_bvh(file).animation().cut(slice(first, last + 1))
    errors = np.linalg.norm(written(**settings).positions - source.positions, axis=-1)
    assert (errors.mean() < 2, errors.max() < 7) == (True, True), (errors.mean(), errors.max())


def test_a_bvh_source_keeps_its_names_offsets_and_channels(file, written, tmp_path):
    written(generated_walk(speed=0.5).poses)
    assert read_bvh(tmp_path / "out.bvh").joints == read_bvh(file).joints


def test_another_motion_comes_out_as_performed_and_not_as_the_source(written, tmp_path):
    rise = np.linspace(0, 1, len(WALK.poses))
    poses = with_angle(with_angle(WALK.poses, "left_arm", 0, 1.5 * rise), "head", 2, 0.6 * rise)
    written(poses := with_angle(poses, "chest", 1, 0.4 * rise))
    read = load_clip(tmp_path / "out.bvh", loop=False)
    errors = np.linalg.norm(place(read.poses).centres - place(poses).centres, axis=-1)
    assert errors.max() < 0.07
    assert np.abs(place(WALK.poses).centres - place(poses).centres).max() > 0.4


def test_the_spine_shares_a_bend_among_its_joints(written):
    straight, bent = written(WALK.poses), written(with_angle(WALK.poses, "chest", 0, -0.9))
    for name in ("Spine", "Spine1", "Spine2"):
        assert (local(straight, name).inv() * local(bent, name)).magnitude() == pytest.approx(
            0.3, abs=0.02
        )


def test_wrists_and_fingers_follow_the_source_and_an_ik_target_follows_its_foot(file, written):
    source, motion = read_bvh(file).animation(), written(np.tile(STANDING, (len(WALK.poses), 1)))
    for name in ("LeftHand", "RightHandIndex1"):
        assert (local(source, name).inv() * local(motion, name)).magnitude().max() < 0.01
        assert local(motion, name).magnitude().max() > 0.45
    assert track(motion, "LeftTarget") == pytest.approx(track(motion, "LeftFoot"), abs=0.01)
    assert np.ptp(track(motion, "Root"), axis=0).max() < 2  # The source's goes for over a metre.


def test_an_elbow_does_not_bend_backwards_where_the_humanoids_is_straight(file, tmp_path):
    clip = load_clip(file, loop=False)
    found = clip.source.retargeting
    # As for a source with shorter arms: the humanoid bends further, to keep its hand in place.
    bent = Clip(with_angle(found.clip.poses, "left_forearm", 0, 0.5))
    source = replace(clip.source, retargeting=found._replace(clip=bent))
    standing = Clip(np.tile(STANDING, (9, 1)), source=source)
    write_bvh(standing, tmp_path / "out.bvh", skeleton="source")
    motion = read_bvh(tmp_path / "out.bvh").animation()
    assert local(motion, "LeftForeArm").magnitude().max() < 0.05


def test_feet_that_hang_from_the_root_stay_on_their_legs(tmp_path):
    swaying = with_angle(np.tile(STANDING, (35, 1)), "chest", 1, np.linspace(0, 0.5, 35))
    (tmp_path / "ik.bvh").write_text(rig_bvh(Clip(swaying), loose_feet=True))
    clip = replace(load_clip(tmp_path / "ik.bvh", loop=False, t_pose=False), poses=WALK.poses)
    write_bvh(clip, tmp_path / "out.bvh", skeleton="source")
    motion = read_bvh(tmp_path / "out.bvh").animation()
    shin_end = motion.positions[:, index(motion, "LeftLeg") + 1]
    assert np.ptp(shin_end, axis=0).max() > 50
    assert track(motion, "LeftTarget") == pytest.approx(shin_end, abs=0.01)


def test_planted_feet_neither_slide_nor_leave_the_floor_though_the_legs_differ(written):
    """The humanoid squats over still feet. Its thighs are shorter, and its hips narrower."""
    bend = 0.9 * np.sin(np.linspace(0, np.pi, 40))
    poses = np.tile(STANDING, (len(bend), 1))
    for side in body.SIDES:
        for link, share in (("thigh", 1), ("shin", -2), ("foot", 1)):
            poses = with_angle(poses, f"{side}_{link}", 0, share * bend)
    poses[:, :3] += [0, 0, 0.05] - link_frames(poses).joints[:, body.FEET].mean(1)
    motion = written(poses)
    assert np.ptp(track(motion, "Hips")[:, 1]) > 30
    for name in ("LeftFoot", "RightFoot"):
        assert np.ptp(track(motion, name), axis=0).max() < 0.3
        assert track(motion, name)[0, 1] == pytest.approx(FLOOR + ANKLE_HEIGHT, abs=1.5)


def test_toes_bend_on_tiptoe_and_stay_above_the_floor(written):
    poses, pitch = np.tile(STANDING, (40, 1)), np.linspace(0, -0.9, 40)
    poses = with_angle(with_angle(poses, "left_foot", 0, pitch), "right_foot", 0, pitch)
    poses[:, 2] -= place(poses).clearances.min(1)
    motion = written(poses)
    heights = motion.positions[:, index(motion, "LeftToeBase") + np.arange(2), 1]
    assert np.abs(heights - heights[0]).max() < 0.7
    assert local(motion, "LeftToeBase").magnitude()[-1] > 0.7


def test_hands_stand_on_the_floor_though_the_arms_differ(written):
    poses = with_angle(
        with_angle(np.tile(STANDING, (9, 1)), "left_arm", 0, 3.1), "right_arm", 0, 3.1
    )
    poses[:, 3:7] = 0, 0, 1, 0
    poses[:, 2] -= place(poses).clearances.min(1)
    motion = written(poses)
    assert motion.positions[..., 1].min(1)[4] < FLOOR + 2
    fingers = motion.positions[:, index(motion, "LeftHandIndex1") + 1, 1]
    assert fingers == pytest.approx(FLOOR, abs=2)


def test_a_cycle_closes_and_goes_on_without_a_jump(file, written):
    cycle = written(loop=True, frames=(0, 31))
    first, last = (cycle.positions[x] - track(cycle, "Root")[x] for x in (0, -1))
    assert first == pytest.approx(last, abs=0.1)
    clip = load_clip(file, loop=True, frames=(0, 31))
    poses = np.vstack([clip.poses[:-1], clip.poses])
    poses[len(clip.poses) - 1 :, :2] += clip.travel
    motion = written(poses, loop=True, frames=(0, 31))
    fingers = local(motion, "LeftHandIndex1")
    assert (fingers[1:].inv() * fingers[:-1]).magnitude().max() < 0.13
    assert fingers[len(clip.poses) :].magnitude().max() > 0.3
    assert np.linalg.norm(np.diff(track(motion, "Root"), axis=0), axis=1).max() < 6


@pytest.mark.parametrize("count", [18, 60])
@pytest.mark.parametrize("loop", [False, True])
def test_a_cycle_of_another_length_starts_where_the_source_does(file, tmp_path, count, loop):
    clip = load_clip(file, loop=loop)
    write_bvh(clip, tmp_path / "a.bvh", skeleton="source")
    poses = WALK.poses[np.linspace(0, len(WALK.poses) - 1, count).astype(int)]
    write_bvh(replace(clip, poses=poses, loops=True), tmp_path / "b.bvh", skeleton="source")
    own, other = (track(read_bvh(tmp_path / x).animation(), "Root") for x in ("a.bvh", "b.bvh"))
    assert other[0] == pytest.approx(own[0], abs=1)


@pytest.mark.parametrize("axis", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.1, 1, 0.1)], ids=str)
def test_angles_do_not_jump_in_a_somersault(tmp_path, axis):
    spin = Rotation.from_rotvec(np.outer(np.linspace(0, 13, 131), axis))
    poses = np.tile(STANDING, (len(spin), 1))
    write_bvh(Clip(poses_of(poses[:, :3], spin, poses[:, 7:])), tmp_path / "spin.bvh")
    read = read_bvh(tmp_path / "spin.bvh")
    assert np.abs(np.diff(read.values, axis=0)).max() < 45
    assert read.animation().rotations(0).magnitude() == pytest.approx(spin.magnitude(), abs=1e-4)
