"""Recognising a human, and what is up, in skeletons of many shapes."""

import dataclasses

import numpy as np
import pytest
from clip_files import Y_UP
from scipy.spatial.transform import Rotation
from skeleton_builder import Z_UP, Skeleton, motion, retargeted

from canter import UsageError
from canter.motion import Clip, body, generated_walk
from canter.motion.kinematics import about_z
from canter.motion.retargeting.joint_names import leftness, may_be
from canter.motion.retargeting.skeletons import match_joints

WALK = generated_walk()
PLAIN = retargeted(Skeleton(WALK).animation()).clip
WAVE = np.sin(np.linspace(0, 2 * np.pi, 30))
RAMP = np.linspace(0, 1, 30)
SIDES = (("left", 1), ("right", -1))


def helpers(rig):
    for side, _ in SIDES:
        for part in ("thigh", "arm", "shin", "foot"):
            rig.insert(f"__{side}_{part}", f"{side}_{part}", (0, 0, 0))


def twist_bones(rig):
    for side, _ in SIDES:
        for part in ("shin", "foot", "forearm", "hand"):
            rig.insert(f"{side}_{part}roll", f"{side}_{part}", (0, 0, -0.14))
        rig.add(f"{side}_twist", f"{side}_forearm", (0, 0, -0.2))


def collars_and_fingers(rig):
    for side, out in SIDES:
        rig.insert(f"{side}_Shoulder", f"{side}_arm", (0, 0.02 * out, 0.22))
        for finger in range(5):
            knuckle = (0.02 * finger - 0.04, 0, -0.09)
            rig.add_chain(
                f"{side}_f{finger}", f"{side}_hand", knuckle, *[(0, 0, -0.03)] * 3, wag=0.4
            )


def tail_sword_and_skirt(rig):
    rig.add_chain("tail", "pelvis", (-0.1, 0, 0), *[(-0.3, 0, 0)] * 4, wag=0.4)
    rig.add_chain("sword", "right_hand", (0, 0, -0.05), (0.5, 0, 0), (0.5, 0, 0))
    for side, out in SIDES:
        rig.add_chain(f"{side}_skirt", "pelvis", (0, 0.15 * out, 0), *[(0, 0, -0.2)] * 2, wag=0.2)
        rig.add_chain(f"{side}_hair", "head", (0, 0.08 * out, 0.2), *[(0, 0, -0.15)] * 2, wag=0.2)


def roots_and_ik_targets(rig):
    rig.parents["pelvis"] = rig.add_root("root")
    rig.add_chain("camera", rig.add_root("scene", (3, 0, 0)), (0, 0, 1), (1, 0, 0))
    for side, _ in SIDES:
        for part in ("foot", "hand"):
            rig.parents[rig.add(f"ik_{side}_{part}", f"{side}_{part}", (0, 0, 0))] = "root"


def legs_beside_the_spine(rig):
    rig.parents["pelvis"] = rig.parents["chest"] = rig.add("centre", "pelvis", (-0.05, 0, 0.1))
    rig.parents["centre"] = None


def other_pivots(rig):
    rig.places["chest"] = rig.places["pelvis"] + rig.turns["pelvis"].apply([-0.1, 0, 0.12])
    rig.places["pelvis"] = rig.places["pelvis"] + rig.turns["pelvis"].apply([-0.06, 0, 0.09])
    rig.insert("spine2", "chest", (0.04, 0, 0.02))


def sites(rig):
    for name, offset in (("head", (0, 0, 0.2)), ("left_hand", (0, 0, -0.2))):
        rig.sites.add(rig.add(f"{name}_end", name, offset))
    for side, _ in SIDES:
        rig.sites.add(rig.add(f"{side}_end", f"{side}_foot", (0.15, 0.04, -0.05)))


def loose_feet(rig):
    rig.parents["pelvis"] = rig.add_root("root")
    for side, _ in SIDES:
        rig.sites.add(rig.add(f"{side}_end", f"{side}_shin", (0, 0, -0.1)))
        rig.parents[f"{side}_foot"] = "root"


CHANGES = [helpers, twist_bones, collars_and_fingers, tail_sword_and_skirt, roots_and_ik_targets,
           legs_beside_the_spine, other_pivots, sites, loose_feet]  # fmt: skip


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    "changes",
    [*([x] for x in CHANGES), CHANGES[1:5]],
    ids=lambda x: "+".join(f.__name__ for f in x),
)
def test_one_take_gives_the_same_poses_on_any_rig(changes, named):
    rig = Skeleton(WALK)
    for change in changes:
        change(rig)
    clip = retargeted(rig.animation(named=named, odd_axes=not named)).clip
    np.testing.assert_allclose(clip.poses[:, 7:], PLAIN.poses[:, 7:], atol=np.radians(0.5))
    np.testing.assert_allclose(clip.poses[:, :3], PLAIN.poses[:, :3], atol=0.003)


@pytest.mark.parametrize("changes", [[], [helpers, twist_bones]], ids=["plain", "helpers"])
def test_a_stiff_trunk_is_not_taken_for_a_part_of_the_arms(changes):
    shoulders = {f"{side}_arm": (0, 0.18 * out, 0.38) for side, out in SIDES}
    rig = Skeleton(motion(forearm0=0.1, arm1=0, speed=1), shoulders | {"chest": (0, 0, 0.1)})
    for side, _ in SIDES:
        for part in ("hand", "foot"):
            rig.sites.add(rig.add(f"{side}_{part}_end", f"{side}_{part}", (0.05, 0, 0)))
    for change in changes:
        change(rig)
    found = match_joints(rig.animation(named=False), {})
    for role in ("left_forearm", "left_hand", "right_forearm", "right_hand"):
        assert rig.order[found[role]] == role


def test_sides_come_from_the_body_and_not_from_wrong_names():
    take = Skeleton(WALK).animation()
    other = {"Left": "Right", "Righ": "Left"}
    names = [x.name.replace("Right", "Righ") for x in take.joints]
    names = [other.get(name[:4], name[:4]) + name[4:] for name in names]
    joints = [x._replace(name=name) for x, name in zip(take.joints, names, strict=True)]
    found = retargeted(dataclasses.replace(take, joints=joints))
    assert found.facts["joints"]["left_shin"] == "RightLeg"
    np.testing.assert_allclose(found.clip.poses, PLAIN.poses, atol=1e-6)


def test_names_give_the_sides_of_a_stiff_body():
    take = Skeleton(motion(shin0=0, forearm0=0)).animation()
    for mirrored, name in ((False, "LeftLeg"), (True, "RightLeg")):
        found = match_joints(dataclasses.replace(take, mirrored=mirrored), {})
        assert take.joints[found["left_shin"]].name == name


@pytest.mark.parametrize(
    ("name", "part", "side"),
    [
        ("mixamorig:LeftUpLeg", "thigh", 1),
        ("LoArm_R", "forearm", -1),
        ("Bip01 L Calf", "shin", 1),
        ("rShldrBend", "arm", -1),
        ("LEFTFOOT", "foot", 1),
        ("ltibia", "shin", 1),
        ("DEF-forearm.R.001", "forearm", -1),
    ],
)
def test_names_of_many_programs_are_read(name, part, side):
    assert (may_be(name, part), may_be(name, "head"), leftness(name)) == (True, False, side)


def limbs(**lengths):
    """Offsets for a skeleton whose bones above these parts have other lengths."""
    return {f"{side}_{part}": (0, 0, -x) for side, _ in SIDES for part, x in lengths.items()}


def hand():
    rig = Skeleton(WALK)
    rig.parents = {"pelvis": None}
    for finger in range(5):
        knuckle = (0.02 * finger - 0.04, 0, 0.09 if finger else 0.03)
        rig.add_chain(f"f{finger}", "pelvis", knuckle, (0, 0, 0.04), (0, 0, 0.035), wag=0.5)
    return rig


def snake():
    rig = Skeleton(WALK)
    rig.parents = {"pelvis": None}
    rig.add_chain("spine", "pelvis", *[(0.1, 0, 0)] * 20, wag=0.3)
    return rig


def ostrich():
    rig = Skeleton(motion(thigh0=-0.4, shin0=0.8 + 0.2 * WAVE, foot0=-0.4))
    for side, _ in SIDES:
        rig.add(f"{side}_toe", f"{side}_foot", (0.15, 0, -0.04))
    return rig


ON_ALL_FOURS = motion(
    pitch=1.5, thigh0=1.7, left_thigh0=1.7 + 0.3 * WAVE, arm0=1.4 - 0.3 * WAVE, shin0=-0.5, speed=1
)
ANIMALS = {
    "dog": (Skeleton(ON_ALL_FOURS, limbs(shin=0.24, foot=0.24)), "as an animal's do"),
    "eagle": (Skeleton(motion(arm1=1.5 + WAVE), limbs(shin=0.1, foot=0.12)), "times as long"),
    "tyrannosaur": (Skeleton(WALK, limbs(forearm=0.1, hand=0.1)), "0.2 times as long"),
    "ostrich": (ostrich(), "knees bend the other way"),
    "hand": (hand(), "two legs and two arms"),
    "snake": (snake(), "two legs and two arms"),
}


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("name", ANIMALS)
def test_an_animal_is_refused_with_the_reason(name, named):
    rig, reason = ANIMALS[name]
    with pytest.raises(UsageError, match=f"not a human's skeleton: .*{reason}"):
        retargeted(rig.animation(named=named))


def test_an_animal_whose_limbs_are_all_mapped_is_accepted():
    take = ANIMALS["dog"][0].animation()
    names = {link: take.joints[i].name for i, link in enumerate(ANIMALS["dog"][0].order)}
    joints = {link: name for link, name in names.items() if "_" in link}
    assert retargeted(take, joints=joints).facts["joints"] == joints


FLOOR_WORK = {
    "lying still": motion(pitch=-np.pi / 2),
    "lying and waving": motion(pitch=-np.pi / 2, arm0=1 + WAVE),
    "sliding face down": motion(pitch=1.54, speed=0.4, foot0=-1.2, forearm0=0.1),
    "lying on a side": motion(roll=1.5, shin0=-0.6, thigh0=0.4 + 0.1 * WAVE),
    "sitting up": motion(pitch=-1.5 * RAMP, thigh0=1.6 - 1.5 * RAMP),
    "crawling": motion(
        pitch=1.45, thigh0=1.4, left_thigh0=1.4 + 0.3 * WAVE, shin0=-1.5, foot0=-1.1,
        arm0=1.4, right_arm0=1.4 + 0.3 * WAVE, speed=0.3,
    ),
    "rolling": motion(pitch=2 * np.pi * RAMP, thigh0=2, shin0=-2, chest0=-0.8, speed=1.5),
    "handstand": motion(pitch=np.pi + 0.03 * WAVE, arm0=3, thigh0=0.2 * WAVE),
    "cartwheel": motion(roll=2 * np.pi * RAMP, arm1=2.6, thigh1=0.6),
    "standing still": motion(),
}  # fmt: skip


@pytest.mark.parametrize(("up", "world"), [("y", Y_UP), ("z", Z_UP)])
@pytest.mark.parametrize("name", FLOOR_WORK)
def test_floor_work_stays_on_the_floor(name, up, world):
    found = retargeted(Skeleton(FLOOR_WORK[name]).animation(world, named=False))
    assert found.facts["up"] == up
    np.testing.assert_allclose(found.clip.poses[:, 2], FLOOR_WORK[name].poses[:, 2], atol=0.03)


@pytest.mark.parametrize(("up", "world"), [("y", Y_UP), ("z", Z_UP)])
@pytest.mark.parametrize("tilt", [{"roll": 1.57}, {"pitch": 1.25, "arm0": 1.25}])
def test_floor_work_may_dip_a_little_into_the_floor(tilt, up, world):
    take = Skeleton(motion(**tilt).turned(0 if "roll" in tilt else np.pi / 2))
    depth = min(track[:, 2].min() for track in take.places.values()) + 0.02
    take.places = {name: track - [0, 0, depth] for name, track in take.places.items()}
    assert retargeted(take.animation(world)).facts["up"] == up


@pytest.mark.parametrize(("up", "world"), [("y", Y_UP), ("z", Z_UP)])
def test_rolling_over_sideways_is_told_from_a_pirouette(up, world):
    poses, spin = motion().poses.copy(), about_z(np.pi * RAMP)
    poses[:, 1] = -0.5 * RAMP
    for height, pitch in ((0.22, np.pi / 2), (0, 0)):
        turns = Rotation.from_euler("y", pitch) * spin
        poses[:, 2], poses[:, 3:7] = height, turns.as_quat(scalar_first=True)
        assert retargeted(Skeleton(Clip(poses)).animation(world)).facts["up"] == up


@pytest.mark.parametrize("up", ["z", "-z", "x"])
def test_a_walk_overrules_the_axis_that_its_format_declares(up):
    axis = np.eye(3)["xyz".index(up[-1])] * (-1 if "-" in up else 1)
    world = Rotation.align_vectors([axis], [[0, 0, 1]])[0]
    assert retargeted(Skeleton(WALK).animation(world, up="y")).facts["up"] == up


def test_a_floor_away_from_zero_is_found():
    for height in (-0.85, 3):
        raised = Clip(WALK.poses + height * np.eye(body.POSE_SIZE)[2])
        assert retargeted(Skeleton(raised).animation(Z_UP)).facts["up"] == "z"


def test_an_up_that_cannot_be_told_is_asked_for():
    take = Skeleton(motion()).animation(Rotation.from_euler("x", 0.77) * Y_UP)  # Between y and z.
    take = dataclasses.replace(take, positions=take.positions + 500)
    with pytest.raises(UsageError, match=r"does not show whether . or . is up.*--set up="):
        retargeted(take)
    assert retargeted(take, up="z").facts["up"] == "z"
    assert retargeted(dataclasses.replace(take, up="y")).facts["up"] == "y"


def test_lying_that_looks_like_standing_on_another_axis_is_asked_about():
    lying = (
        motion(pitch=np.pi / 2, foot0=-1.4, forearm0=0.1).poses + 0.9 * np.eye(body.POSE_SIZE)[0]
    )
    with pytest.raises(UsageError, match="whether z or y is up"):
        retargeted(Skeleton(Clip(lying)).animation())
