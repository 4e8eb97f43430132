"""The poses that retargeting solves for: continuous, on the ground, and without rest frames."""

import dataclasses
import json

import numpy as np
import pytest
from clip_files import bvh_text, deepmimic_text, distance, turns
from helpers import shared
from scipy.spatial.transform import Rotation
from skeleton_builder import Skeleton, motion, retargeted

from canter.motion import Clip, body, generated_walk, load_clip
from canter.motion.kinematics import link_frames, local_matrices, place
from canter.motion.retargeting import fitting
from canter.motion.retargeting.finishing import NEAR, best_cycle, closed, grounded
from canter.motion.retargeting.residuals import FREEDOMS, TRACKED, Linearisation

WALK = generated_walk()
RAMP = np.linspace(0, 1, 30)
ARM, HAND = body.NAMES.index("left_arm"), body.NAMES.index("left_hand")


def largest_change(clip):
    return np.abs(np.diff(clip.poses[:, 7:], axis=0)).max()


def shifted(clip, x=0, z=0):
    poses = clip.poses.copy()
    poses[:, 0] += x
    poses[:, 2] += z
    return Clip(poses)


def ankles(clip):
    return link_frames(clip.poses).joints[:, body.FEET]


def test_slopes_agree_with_finite_differences():
    pose = motion(3, pitch=0.4, roll=0.3, arm0=1, arm2=0.5, thigh1=0.3, chest2=0.4).poses[:1]
    pose = pose - 0.3 * np.eye(body.POSE_SIZE)[2]
    moved = np.repeat(pose, FREEDOMS, axis=0)
    steps = 1e-3 * np.eye(FREEDOMS)
    moved[:, :3] += steps[:, :3]
    moved[:, 7:] += steps[:, 6:]
    moved[:, 3:7] = (Rotation.from_rotvec(steps[:, 3:6]) * turns(pose)[0]).as_quat(
        scalar_first=True
    )
    joints, rotations = link_frames(pose)

    def errors(poses):
        model, places = Linearisation(poses), joints[:, TRACKED].repeat(len(poses), 0)
        reaches = model.places(places, np.ones(places.shape), leans=True)
        return model.turns(rotations), reaches, model.touches()

    for before, after in zip(errors(pose), errors(moved), strict=True):
        np.testing.assert_allclose(
            (after.values - before.values).T / 1e-3, before.slopes[0], atol=5e-3
        )


def about(axis, angles):
    return Rotation.from_rotvec(np.outer(np.broadcast_to(angles, 30), np.eye(3)["xyz".index(axis)]))


CIRCLE = 2 * np.pi * RAMP
SHOULDERS = {
    "raised sideways, through gimbal lock": (about("y", -0.02) * about("x", 3 * RAMP), 0.02),
    "circling the lock": (
        about("z", 0.1 * np.cos(CIRCLE)) * about("x", np.pi / 2 + 0.1 * np.sin(CIRCLE)), 0.03
    ),
    "swept from front to back": (about("z", 2.6 * RAMP) * about("y", -np.pi / 2), 0.03),
    "twisted past both limits": (about("x", 0.5) * about("z", CIRCLE), 0.03),
    "a windmill": (about("y", -CIRCLE) * about("x", 0.2), 0.15),
}  # fmt: skip


@pytest.mark.parametrize("name", SHOULDERS)
def test_a_shoulder_follows_without_jumping(name):
    start, (rotation, tolerance) = motion(forearm0=0).poses, SHOULDERS[name]
    local = local_matrices(start)
    local[:, ARM] = rotation.as_matrix()
    clip = Clip(fitting.nearest_poses(start[:, :3], local))
    assert largest_change(clip) < 1
    assert (clip.poses[:, 7:] == clip.poses[:, 7:].clip(body.LOWEST, body.HIGHEST)).all()
    joints = link_frames(clip.poses).joints
    wanted = joints[:, ARM] + rotation.apply([0, 0, -0.533735])
    assert np.linalg.norm(joints[:, HAND] - wanted, axis=1).mean() < tolerance


def test_a_deepmimic_clip_keeps_its_angles_unless_they_jump(tmp_path):
    step = np.sign(RAMP - 0.5)
    circling = motion(arm1=1.5, left_arm0=step, left_arm2=-step, thigh0=0.5 * RAMP, speed=0.1)
    (tmp_path / "a.txt").write_text(deepmimic_text(circling, "none"))
    clip = load_clip(tmp_path / "a.txt")
    others = np.append([True] * 2 + [False] * 5, body.HINGE_LINKS != ARM)
    np.testing.assert_allclose(clip.poses[:, others], circling.poses[:, others], atol=1e-4)
    assert largest_change(circling) == 2
    assert largest_change(clip) < 1


def test_a_loop_closes_when_its_ends_give_one_pose_by_other_angles():
    there = motion(arm0=np.pi * (2 * RAMP).clip(max=1), arm1=0.2 + 2.7 * (2 * RAMP - 1).clip(0),
                   arm2=-2 * (2 * RAMP - 1).clip(0), forearm0=0)  # fmt: skip
    loop = closed(there)
    np.testing.assert_allclose(loop.poses[0], loop.poses[-1], atol=1e-6)
    assert largest_change(loop) < 1
    assert distance(loop, there) < 0.2


def test_windows_of_a_long_clip_join_up(monkeypatch):
    poses = np.vstack([shifted(WALK, lap * WALK.travel[0]).poses[:-1] for lap in range(7)])
    whole = retargeted(Skeleton(Clip(poses)).animation()).clip
    monkeypatch.setattr(fitting, "_WINDOW", 70)
    assert distance(retargeted(Skeleton(Clip(poses)).animation()).clip, whole) < 0.001


def test_hands_and_feet_follow_a_body_of_other_proportions():
    offsets = {"left_thigh": (0, 0.15, 0), "right_thigh": (0, -0.15, 0), "chest": (0, 0, 0.36)}
    rig = Skeleton(motion(arm0=0.5 + RAMP, forearm0=1), offsets)
    joints = link_frames(retargeted(rig.animation()).clip.poses).joints
    for link, tolerance in (("left_foot", 0.01), ("left_hand", 0.05)):
        misses = joints[:, body.NAMES.index(link)] - rig.places[link]
        assert np.linalg.norm(misses, axis=1).mean() < tolerance


def test_standing_feet_are_laid_flat_and_neither_hover_nor_slide():
    wobble = 0.02 * np.sin(CIRCLE)
    stance = motion(thigh0=0.3, shin0=-0.6, foot0=0.4, left_thigh0=0.42, left_shin0=-0.84)
    clip = grounded(shifted(stance, wobble, 0.3 + wobble / 2))
    assert place(stance.poses).clearances[:, body.FEET].max() > 0.02
    assert np.abs(place(clip.poses).clearances[:, body.FEET]).max() < 0.003
    assert np.ptp(ankles(clip), axis=0).max() < 0.003
    assert link_frames(clip.poses).rotations[:, body.FEET, 2, 2].min() > np.cos(0.03)


@pytest.mark.parametrize("height", [0.05, 0.5])
def test_a_jump_keeps_its_flight(height):
    times = (np.arange(75) - 37) / 30
    clip = grounded(shifted(motion(75, foot0=0.2), z=(height - 4.9 * times**2).clip(0) + 1))
    lowest = place(clip.poses).clearances.min(1)
    assert lowest[37] == pytest.approx(height, abs=0.01)
    assert lowest[[0, 20, 54, 74]].max() < 0.002


def test_a_hand_is_moved_out_of_the_chest():
    def gap(clip):
        centres = place(clip.poses).centres
        return np.linalg.norm(centres[:, HAND] - centres[:, 1], axis=1).min() - 0.15

    hug = motion(arm0=0.1, arm2=-1.2, forearm0=2, right_arm2=0)
    assert gap(hug) < -0.035
    assert gap(grounded(hug)) > -0.015


def test_a_walk_on_the_spot_gets_its_travel_back(tmp_path, cli):
    file = tmp_path / "spot.bvh"
    file.write_text(bvh_text(Clip(shifted(WALK, -WALK.poses[:, 0]).poses[:-1])))
    said = json.loads(cli("inspect", file, "--json").out)
    assert said["skeleton"]["added_speed"] == pytest.approx(1, abs=0.03)
    assert said["retargeted"]["loops"]
    assert "added_speed" not in retargeted(Skeleton(WALK).animation()).facts


def test_half_a_cycle_does_not_loop():
    assert best_cycle(Clip(WALK.poses[:17]))[1] > NEAR > best_cycle(WALK)[1]


def test_noise_seldom_moves_the_cut_of_a_slow_cycle():
    frames, rng = np.arange(161), np.random.default_rng(0)
    moved = 0
    for phase in np.linspace(0, 3, 30):
        wave = np.sin(frames / 17 + phase)
        clip = motion(161, arm0=0.8 * wave, thigh0=0.3 * wave, head0=frames / 300)
        noise = rng.normal(0, 0.002, clip.poses.shape) * (np.arange(body.POSE_SIZE) >= 7)
        moved += best_cycle(clip)[0] != best_cycle(Clip(clip.poses + noise))[0]
    assert moved <= 8


def test_an_exact_cycle_is_cut_exactly_and_from_its_first_start():
    laps = np.vstack([shifted(WALK, lap * WALK.travel[0]).poses[:-1] for lap in range(3)])
    for count in range(75, 83):
        noise = np.random.default_rng(count).normal(0, 1e-4, laps[:count].shape)
        cycle = best_cycle(Clip(laps[:count] + noise))[0]
        assert cycle.stop - cycle.start == 2 * len(WALK.poses) - 1
        assert cycle.start <= 3


def test_a_rate_that_is_nearly_whole_gives_the_same_clip_as_the_whole_one():
    take = Skeleton(motion(243, arm0=np.sin(np.arange(243) / 20))).animation()
    exact, *near, other = (
        retargeted(dataclasses.replace(take, frame_seconds=seconds)).clip.poses
        for seconds in (1 / 120, 1 / 119.88, 0.0083, 1 / 12.5)
    )
    for poses in near:
        np.testing.assert_allclose(poses, exact, atol=1e-6)
    assert len(other) == 582


T_POSE, A_POSE = motion(arm1=1.57, shin0=0, forearm0=0).poses, motion(arm1=0.7).poses


@pytest.mark.parametrize(
    "opening",
    [T_POSE[:1], T_POSE[:2], T_POSE, np.vstack([A_POSE[:1], T_POSE[:7], A_POSE[:3]]),
     np.vstack([T_POSE[:5], (T_POSE[:1] + WALK.poses[:1]) / 2])],
    ids=["one", "two", "thirty", "several poses", "blended"],
)  # fmt: skip
def test_leading_rest_frames_are_dropped(opening):
    found = retargeted(Skeleton(Clip(np.vstack([opening, WALK.poses]))).animation())
    assert found.facts["t_pose"]
    assert distance(found.clip, WALK) < 0.03


@pytest.mark.parametrize("phase", range(0, 34, 3))
def test_a_rest_pose_with_its_arms_down_is_dropped_before_any_phase_of_a_walk(phase):
    laps = np.vstack([shifted(WALK, lap * WALK.travel[0]).poses[:-1] for lap in range(2)])
    walk = Clip(laps[phase : phase + 30]).turned(0).poses
    rest = motion(3, arm1=0, shin0=0, forearm0=0).poses
    assert len(retargeted(Skeleton(Clip(np.vstack([rest, walk]))).animation()).clip.poses) == 30


@pytest.mark.parametrize("start", [0, 0.5, 1])
def test_a_person_who_stands_still_and_then_moves_is_kept(start):
    ramp = np.append(np.zeros(20), np.linspace(0, 1, 10) ** (2 - start))
    found = retargeted(Skeleton(motion(arm0=2 * ramp, thigh0=ramp, shin0=-2 * ramp)).animation())
    assert (len(found.clip.poses), found.facts["t_pose"]) == (30, False)


SUDDEN = ((np.arange(30) - 15) / 3).clip(0, 1)
FLIGHT = (np.arange(30) - 12) / 30
NO_REST = {
    "a kick": motion(left_thigh0=1.6 * SUDDEN, head0=RAMP, arm0=(RAMP - 0.6).clip(0)),
    "a punch": motion(arm0=1.6 * SUDDEN),
    "a jump": shifted(motion(), z=(2.4 * FLIGHT - 4.9 * FLIGHT**2).clip(0)),
    "on twos": Clip(WALK.poses[::2].repeat(2, axis=0)),
    "on fours": Clip(WALK.poses[::4].repeat(4, axis=0)),
    "blocked poses": motion(arm0=np.arange(30) // 10, left_thigh0=np.arange(30) // 10 / 2),
}


@pytest.mark.parametrize("name", NO_REST)
@pytest.mark.parametrize("rest", [0, 3])
def test_sudden_and_stepped_motions_lose_no_frames(name, rest):
    poses = NO_REST[name].poses
    found = retargeted(Skeleton(Clip(np.vstack([T_POSE[:rest], poses]))).animation())
    assert len(found.clip.poses) == len(poses)


def test_one_bad_frame_does_not_make_a_rest_pose_of_the_frames_before():
    poses = motion().poses.copy()
    poses[9] = T_POSE[0]
    assert len(retargeted(Skeleton(Clip(poses)).animation()).clip.poses) == 30


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["cmu_131_03_hop.bvh", "fair_jumping.bvh", "rokoko_dance.bvh", "humanoid3d_backflip.txt"],
)
def test_real_clips_do_not_jump(name):
    assert largest_change(load_clip(shared(f"motion/{name}"))) < 1
