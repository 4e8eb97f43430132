"""The humanoid that imitates clips."""

import dataclasses
import json
import shutil
from contextlib import closing

import gymnasium
import mujoco
import numpy as np
import pytest
from clip_files import bvh_text, distance
from fresh_motion import towards_a_goal
from gymnasium.utils.env_checker import check_env
from helpers import assert_resumes_exactly, collect, opened, tiny
from PIL import Image

import canter
from canter.motion import Clip, body, generated_walk, load_clip
from canter.motion.humanoid_batch import HumanoidBatch
from canter.motion.kinematics import place
from canter.motion.model import simulation_xml
from canter.motion.rewards import ImitationReward, PoseDifferences
from canter.motion.settings import ImitationRewardSettings, MimicSettings

MIMIC, WALK = "canter/Mimic-v0", generated_walk()
STILL = np.zeros(body.ANGLE_COUNT)
STANDING = Clip(np.tile([0, 0, 0.8814, 1, *np.zeros(31)], (31, 1)), loops=True)


def humanoids(clips, lanes=1, **settings):
    return closing(HumanoidBatch(MimicSettings(**settings), clips, lanes))


def unaided(**kwargs):
    """The steps of an episode from the first frame, with no action."""
    with closing(gymnasium.make(MIMIC, **kwargs)) as env:
        env.reset(seed=0)
        steps = [env.step(STILL)]
        while not any(steps[-1][2:4]):
            steps.append(env.step(STILL))
    return steps


@pytest.mark.filterwarnings("ignore:.*infinity", "ignore:.*symmetric and normalized")
def test_it_follows_gymnasiums_rules():
    with closing(gymnasium.make(MIMIC).unwrapped) as env:
        check_env(env, skip_render_check=True)


def test_the_kinematics_are_mujocos_and_links_collide():
    model = mujoco.MjModel.from_xml_string(simulation_xml())
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    angles = rng.uniform(body.LOWEST, body.HIGHEST, (20, body.ANGLE_COUNT))
    poses = Clip(
        np.column_stack([np.tile([0, 0, 3], (20, 1)), rng.normal(size=(20, 4)), angles])
    ).poses
    contacts = 0
    for pose, centres in zip(poses, place(poses).centres, strict=True):
        data.qpos[:] = pose
        mujoco.mj_forward(model, data)
        np.testing.assert_allclose(centres, data.xipos[1:], atol=1e-5)
        contacts += data.ncon
    assert contacts
    assert model.body_mass.sum() == pytest.approx(45)


def test_lasting_the_horizon_is_a_success_and_a_fall_is_not():
    standing, walking = unaided(clips=STANDING, horizon=1), unaided()
    assert (len(standing), *standing[-1][2:4], standing[-1][4]["is_success"]) == (30, 0, 1, 1)
    assert min(step[1] for step in standing) > 0.9
    assert 10 < len(walking) < 150
    assert (*walking[-1][1:4], walking[-1][4]["is_success"]) == (0, True, False, False)
    errors = [step[4]["link_error"] for step in walking]
    assert walking[-1][4]["mean_link_error"] == pytest.approx(np.mean(errors))
    assert len(unaided(clips=Clip(STANDING.poses[:11]))) == 10


def test_episodes_start_all_over_every_clip_at_its_speed():
    lanes, slow = np.arange(68), generated_walk(0.4)
    with humanoids([WALK, slow], 68) as batch:
        batch.start(lanes, lanes, {})
        assert len(np.unique(batch.poses, axis=0)) > 60
        np.testing.assert_allclose(batch.velocities[:, 0], np.tile([1, 0.4], 34), atol=1e-6)
        batch.start(lanes, lanes, {"clip": 1, "frame": 5})
        np.testing.assert_allclose(batch.poses, np.tile(slow.poses[5], (68, 1)), atol=1e-6)


def test_an_action_moves_its_joint_away_from_the_clip():
    elbow = np.flatnonzero(body.NAMES.index("left_forearm") == body.HINGE_LINKS)[0]
    with closing(gymnasium.make(MIMIC, clips=STANDING)) as env:
        env.reset(seed=0)
        for _ in range(15):
            env.step(0.5 * np.eye(body.ANGLE_COUNT)[elbow])
        assert env.unwrapped.pose[7 + elbow] == pytest.approx(0.15, abs=0.02)


def test_a_turn_from_the_clips_heading_is_seen_and_costs_but_the_heading_itself_does_not():
    lane, results = np.zeros(1, int), []
    for heading, own in ((0, 0), (2, 2), (0, 0.5)):
        with humanoids([STANDING.turned(heading)]) as batch:
            batch.start(lane, lane, {})
            batch.poses[0] = STANDING.turned(own).poses[0]
            results.append(batch.step(lane, STILL[None]))
    np.testing.assert_allclose(results[0].observations, results[1].observations, atol=0.02)
    assert np.abs(results[0].observations - results[2].observations).max() > 0.4
    assert results[2].rewards < results[0].rewards - 0.01


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("deepmimic", 0.65 * np.exp(-2 * 0.04) + 0.1 * np.exp(-0.1 * 4) + 0.25),
        ("mimickit", 0.5 * np.exp(-0.25 * 0.6 * 0.04) + 0.1 * np.exp(-0.01 * 0.6 * 4) + 0.4),
        ({"pose": {"weight": 1.5}, "joints": {"shin": 0}}, 1),
    ],
)
def test_the_reward_of_a_knee_that_is_off(settings, expected):
    knee = 1.0 * (body.NAMES.index("left_shin") == body.HINGE_LINKS)[None]
    gaps = PoseDifferences(
        np.zeros(1), np.zeros((1, 3)), 0.2 * knee, np.pad(2 * knee, [(0, 0), (6, 0)]),
        np.zeros((1, len(body.LINKS), 3)), np.full(1, np.nan),
    )  # fmt: skip
    reward = ImitationReward(ImitationRewardSettings.model_validate(settings))
    assert reward(gaps) == pytest.approx(expected)


@pytest.mark.parametrize("speed", [np.nan, 1e12, 5e3])
def test_a_diverged_simulation_ends_only_its_episode(speed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lanes, both = np.arange(4), []
    for is_hit in (False, True):
        with humanoids([WALK], 4, threads=2) as batch:
            batch.start(lanes, lanes, {})
            batch.velocities[1, 8] += speed if is_hit else 0
            both.append(batch.step(lanes, np.tile(STILL, (4, 1))))
    calm, hit = both
    assert hit.terminated.tolist() == hit.info["diverged"].tolist() == [False, True, False, False]
    assert np.isfinite(hit.observations).all()
    assert np.array_equal(hit.observations[[0, 2, 3]], calm.observations[[0, 2, 3]])


def test_a_batch_plays_the_episodes_of_single_environments_on_any_threads():
    with (
        opened(MIMIC, 5, kwargs={"threads": 2}) as batch,
        opened(MIMIC, 5, wrappers=["OrderEnforcing"]) as singles,
    ):
        assert (batch.placement, singles.placement) == ("in one batch", "in process")
        ours, theirs = collect(batch, 60), collect(singles, 60)
    assert ours.last.sum() > 5
    assert np.array_equal(ours.last, theirs.last)
    np.testing.assert_allclose(ours.reward, theirs.reward, atol=1e-3)


def test_new_clips_take_effect_at_each_lanes_next_reset():
    lanes, fresh = np.arange(2), generated_walk(0.4).towards(0, 2)
    with humanoids([WALK], 2) as batch:
        batch.start(lanes, lanes, {})
        before = batch.reference(lanes).poses[0]
        batch.start(lanes[1:], lanes[1:], options := {"clips": [WALK]})
        options["clips"][0] = fresh
        batch.start(lanes[1:], lanes[1:], options)
        now = batch.reference(lanes)
    assert np.array_equal(now.poses[0], before)
    np.testing.assert_allclose(now.velocities[1, 1], 0.4)
    np.testing.assert_array_equal(now.goals, [[np.nan, np.nan], [0, 2]])


def test_reaching_a_goal_is_a_success():
    steps = unaided(clips=dataclasses.replace(WALK, goal=np.array([0.5, 0])))
    assert steps[-1][4]["is_success"]
    assert 4 < len(steps) < 10


@pytest.mark.slow
def test_a_function_supplies_motion_during_a_run_which_resumes_exactly(tmp_path):
    asked = []

    def watched(step, rng):
        asked.append(step)
        return towards_a_goal(step, rng)

    settings = tiny(curriculum={"function": watched, "every": 256}, checkpoint={"every": 384})
    supplied = canter.train(MIMIC, steps=640, settings=settings)
    assert asked == [0, 256, 512]
    plain = canter.train(MIMIC, steps=640, settings=tiny())
    goals = [x.policy.preprocessor.moments["observation"].mean[2] for x in (supplied, plain)]
    assert goals == [1, 0]
    settings["curriculum"]["function"] = towards_a_goal
    canter.train(MIMIC, steps=640, settings=settings, out=tmp_path / "run")
    assert_resumes_exactly(tmp_path / "run")


@pytest.mark.slow
def test_a_moved_project_films_its_character_and_writes_it_as_bvh(cli, python, tmp_path):
    (old := tmp_path / "old").mkdir()
    (old / "walk.bvh").write_text(bvh_text(WALK))
    kwargs = {"clips": [old / "walk.bvh", {"path": old / "walk.bvh", "frames": [3, 20]}]}
    canter.train(MIMIC, steps=128, out=old / "run", settings=tiny(env={"kwargs": kwargs}))
    shutil.move(old, "new")
    flags = "--set=env.kwargs.horizon=0.2", "--episodes=2", "--json"
    result = python("-m", "canter", "eval", "new/run", *flags, "--video=a.gif", "--bvh=a.bvh")
    assert (result.code, json.loads(result.out)["success_rate"]) == (0, 1), result.err
    assert distance(load_clip("a.bvh", loop=False), Clip(WALK.poses[:7])) < 0.15
    with Image.open("a.gif") as film:
        red, _, blue = np.asarray(film.convert("RGB"), int).T
    assert min((red - blue > 60).sum(), (blue - red > 50).sum()) > 1000  # Both are in view.
    assert "not the name of a .bvh file" in cli("eval", "new/run", "--bvh=a.txt").err


@pytest.mark.parametrize(
    ("kwargs", "said"),
    [
        ("{clips: absent.bvh}", "absent.bvh cannot be read"),
        ("{clip: a.bvh}", "Did you mean 'clips'?"),
        ("{reward: {poses: {weight: 1}}}", "env.kwargs.reward.poses: no such setting"),
        ("{clips: []}", "the list is empty"),
    ],
)
def test_mistakes_are_refused_at_the_start(cli, kwargs, said):
    result = cli("train", MIMIC, "--set", f"env.kwargs={kwargs}")
    assert (result.code, said in result.err) == (2, True), result.err


@pytest.mark.slow
def test_the_default_learner_learns_to_stay_up():
    agent = canter.train(MIMIC, steps=240_000, settings={"evaluation.every": 0})
    idle = canter.train(MIMIC, steps=1, settings={"learner.learning_rate": 0})
    scores = [canter.evaluate(each, MIMIC, 32).mean_return for each in (idle, agent)]
    assert scores[1] > 5 * scores[0], scores
