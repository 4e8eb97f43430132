"""What hard motions need: firm contacts, possible starts, harder starts, and pushes."""

import json
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from helpers import assert_resumes_exactly, collect, opened, tiny
from scipy.spatial.transform import Rotation

import canter
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.curricula.base import EpisodeResults
from canter.curricula.frames import FRAME_STARTS, Frames
from canter.curricula.settings import FramesSettings
from canter.envs.settings import EnvSettings
from canter.motion import Clip, body, generated_walk
from canter.motion.humanoid_batch import HumanoidBatch
from canter.motion.kinematics import place, poses_of, root_rotations
from canter.motion.pushes import Pushes
from canter.motion.settings import MimicSettings
from canter.runs.migrations import migrated_settings

MIMIC, WALK = "canter/Mimic-v0", generated_walk()
LANE, STILL = np.zeros(1, int), np.zeros((1, body.ANGLE_COUNT))
UPRIGHT = np.array([0, 0, 0.8814, 1, *np.zeros(31)])


def standing(frames, loops=False):
    return Clip(np.tile(UPRIGHT, (frames, 1)), loops=loops)


def humanoids(clip, lanes=1, **settings):
    return closing(HumanoidBatch(MimicSettings(**settings), [clip], lanes))


def test_standing_feet_neither_slide_nor_sink_while_the_legs_work():
    ankles = np.isin(body.HINGE_LINKS, body.FEET) & (body.HINGE_AXES == 0)
    with humanoids(standing(31, loops=True)) as batch:
        batch.start(LANE, LANE, {})
        feet, lowest = [], 0
        for step in range(30):
            batch.step(LANE, STILL + 0.1 * ankles * np.cos(step / 1.5))
            placement = place(batch.poses)
            feet.append(placement.centres[0, body.FEET, :2] + batch.poses[0, :2])
            lowest = min(lowest, placement.clearances.min())
    assert np.ptp(feet, axis=0).max() < 0.0008  # With the damping unseen, they move twice as far.
    assert lowest > -0.002


def test_from_any_frame_of_an_impossible_flight_the_character_lands_as_the_clip_does():
    """The clip rises and falls at a steady speed, and does all its turning on the way down."""
    shares = np.r_[np.zeros(5), np.linspace(0, 1, 17), np.ones(5)]
    positions = np.column_stack([shares**3, 0 * shares, 1.4 - np.abs(shares - 0.5) * 1.037])
    turns = Rotation.from_rotvec(np.outer((2 * shares - 1).clip(0), [0, 0, 2]))
    clip = Clip(poses_of(positions, turns, np.zeros((len(shares), body.ANGLE_COUNT))))
    for frame in (6, 10, 15):
        with humanoids(clip) as batch:
            batch.start(LANE, LANE, {"frame": frame})
            for _ in range(frame, 21):
                batch.step(LANE, STILL)
            assert np.linalg.norm(batch.poses[0, :3] - clip.poses[21, :3]) < 0.05
            assert (root_rotations(batch.poses) * turns[21].inv()).magnitude() < 0.3


def test_a_clip_that_hovers_is_not_taken_for_a_flight():
    poses = standing(31).poses + 0.05 * np.outer(np.arange(31) % 25 > 4, np.eye(body.POSE_SIZE)[2])
    with humanoids(Clip(poses)) as batch:
        batch.start(LANE, LANE, {"frame": 8})
        assert np.abs(batch.velocities).max() < 1e-9


@pytest.mark.parametrize("heading", [0, 2])
def test_a_clip_that_leans_past_its_feet_starts_moving_back_over_them(heading):
    ankles = 1.0 * (np.isin(body.HINGE_LINKS, body.FEET) & (body.HINGE_AXES == 0))
    velocities = []
    for lean in (0.05, 0.3):
        position = [0, 0, 0.05 + (body.THIGH + body.SHIN) * np.cos(lean)]
        pose = [*position, np.cos(lean / 2), 0, np.sin(lean / 2), 0, *lean * ankles]
        with humanoids(Clip(np.tile(pose, (31, 1)), loops=True).turned(heading)) as batch:
            batch.start(LANE, LANE, {})
            velocities.append(batch.velocities[0, :2] @ [np.cos(heading), np.sin(heading)])
    # The centre of mass is 0.2 m ahead of the feet's centres, and topples at 3.3 per second.
    assert velocities == pytest.approx([0, -0.2 * 3.3], abs=0.04)


def practised(clips, length_from, rounds=30, focus=0.7, **env):
    """The starts and the metrics of a curriculum whose episodes last `length_from(clip, frame)`.

    An episode of 300 steps is a success.
    """
    curriculum = Frames(FramesSettings(kind="frames", focus=focus), clips, EnvSettings(**env))
    rng = np.random.default_rng(0)
    for lengths_of in length_from:
        for _ in range(rounds):
            starts, tickets = curriculum.draw(4000, rng)
            lengths = lengths_of(*starts.T)
            metrics = curriculum.record(EpisodeResults(tickets, lengths, lengths, lengths == 300))
    return *curriculum.draw(8000, rng)[0].T, metrics


def failing_at(end, clip=0):
    """Episodes fail at the frame `end` of one clip, if they start up to 30 frames before."""
    return lambda clips, x: np.where((clips == clip) & (x < end) & (x >= end - 30), end - x, 300)


@pytest.mark.parametrize("length", [301, 3001])
def test_starts_gather_before_the_frame_where_episodes_fail(length):
    clips, frames, metrics = practised([WALK, standing(length)], [failing_at(200, clip=1)])
    assert ((clips == 1) & (abs(frames - 185) < 21)).mean() == pytest.approx(0.71, abs=0.03)
    assert (clips == 0).mean() == pytest.approx(0.15, abs=0.02)
    assert length - 45 < frames.max() < length - 31  # Never in the last second.
    assert metrics["curriculum/hardest_clip"] == 1
    assert 188 < metrics["curriculum/hardest_frame"] < 200


def test_a_passage_that_is_mastered_gives_way_to_the_next():
    _, frames, _ = practised([standing(301)], [failing_at(50), failing_at(200)], focus=1)
    assert (frames >= 170).mean() > 0.98


def test_a_start_is_blamed_more_for_an_early_failure_and_not_for_a_time_limit():
    def lengths(clips, frames):
        return np.array([10, 30, 50])[clips.astype(int)]

    clips, _, _ = practised([WALK] * 3, [lengths], focus=1, action_repeat=3, max_steps=50)
    shares = np.bincount(clips.astype(int), minlength=3) / len(clips)
    np.testing.assert_allclose(shares, np.array([np.e, 1, 0]) / (np.e + 1), atol=0.03)


def test_an_episode_starts_at_the_frame_that_was_drawn():
    with opened(MIMIC, 2, episode_starts=FRAME_STARTS) as envs, humanoids(WALK, 2) as batch:
        envs.records["episode_start"] = [[0, 3], [0, 20]]
        envs.reset(0)
        expected = [batch.start(LANE, LANE, {"frame": frame})[0] for frame in (3, 20)]
        assert np.array_equal(envs.records["current"]["observation"], expected)


def resolved(**values):
    layers = SettingLayers()
    layers.add({"env.id": MIMIC, **values}, "")
    return resolve(layers)


def test_the_curriculum_is_the_default_unless_another_or_none_is_asked_for():
    assert resolved().curriculum.kind == resolved(learner={"kind": "sac"}).curriculum.kind
    assert resolved(curriculum={"focus": 0.1}).curriculum.focus == 0.1
    assert resolved(curriculum={"function": "a.py:b"}).curriculum.kind == "supplied"
    assert resolved(curriculum=None).curriculum is None
    with pytest.raises(canter.UsageError, match="CartPole-v1 has no clips"):
        canter.train("CartPole-v1", settings={"curriculum.kind": "frames"})


def test_a_stored_run_keeps_its_even_starts_its_narrow_actions_and_its_reward():
    old_reward = {"preset": "mimickit"}
    stored = migrated_settings({"version": 1, "env": {"id": MIMIC, "kwargs": {"horizon": 2}}})
    assert stored["env"]["kwargs"] == {"horizon": 2, "action_limit": 1, "reward": old_reward}
    assert resolved(curriculum=stored["curriculum"]).curriculum is None


def test_workers_play_the_same_episodes_as_one_batch():
    kwargs = {"push": [0, 50], "push_every": 0.3}
    with (
        opened(MIMIC, 3, kwargs=kwargs) as here,
        opened(MIMIC, 3, kwargs=kwargs, workers=2) as spread,
    ):
        assert (here.placement, spread.placement) == ("in one batch", "in 2 workers")
        ours, theirs = collect(here, 60), collect(spread, 60)
    assert ours.last.sum() > 3
    assert np.array_equal(ours.reward, theirs.reward)


def test_pushes_have_their_impulse_and_pace_and_come_from_all_sides():
    lanes = np.arange(50)
    pushes = Pushes(MimicSettings(push=(20, 40), push_every=1), len(lanes))
    pushes.start(lanes, lanes)
    forces = np.array([pushes.forces(lanes, np.full(len(lanes), age)) for age in range(600)])
    impulses = 0.1 * np.linalg.norm(forces, axis=-1)
    assert (impulses > 0).mean() == pytest.approx(0.1, abs=0.01)
    np.testing.assert_allclose(np.percentile(impulses[impulses > 0], [0, 100]), [20, 40], atol=0.5)
    assert np.abs(forces[impulses > 0].mean(0)).max() < 30
    pushes.start(lanes[:1], lanes[7:8])
    assert np.array_equal([pushes.forces(LANE, LANE + age)[0] for age in range(600)], forces[:, 7])


def test_a_push_gives_the_body_its_momentum():
    aloft = Clip(standing(31).poses + 9 * np.eye(body.POSE_SIZE)[2], loops=True)
    with humanoids(aloft, push=45, push_every=0.3) as batch:
        batch.start(LANE, LANE, {"frame": 0})
        centres = []
        while len(centres) < 2 or batch._pushes._earlier[0] < 0:
            batch.step(LANE, STILL)
            centres.append(body.MASSES @ place(batch.poses).centres[0, :, :2] / 45)
            centres[-1] += batch.poses[0, :2]
    assert 30 * np.linalg.norm(centres[-1] - centres[-2]) == pytest.approx(1, abs=0.02)


def test_only_a_recent_push_widens_the_tolerance():
    def fails_after(frames, **settings):
        with humanoids(standing(31, loops=True), tolerance=0.2, **settings) as batch:
            batch.start(LANE, LANE, {})
            for _ in range(frames):
                batch.poses[0], batch.velocities[0] = UPRIGHT, 0
                batch.step(LANE, STILL)
            batch.poses[0, 2] += 0.3
            return batch.step(LANE, STILL).terminated.item()

    pushes = Pushes(MimicSettings(push=1, push_every=5), 1)
    pushes.start(LANE, LANE)
    first = next(age for age in range(300) if pushes.forces(LANE, LANE + age).any())
    verdicts = [fails_after(first + x, push=1, push_every=5) for x in (-1, 0, 44, 45)]
    assert verdicts == [True, False, False, True]
    assert fails_after(first)


@pytest.mark.parametrize("push", [-1, [5, 2], [1, 2, 3], "hard", float("nan"), 1e9])
def test_a_push_that_makes_no_sense_is_refused(push):
    with pytest.raises(canter.UsageError, match=r"env\.kwargs\.push.*newton seconds"):
        gymnasium.make(MIMIC, push=push)


@pytest.mark.slow
def test_a_pushed_run_in_workers_resumes_exactly_and_eval_pushes_as_asked(cli, tmp_path):
    kwargs = {"clips": None, "push": [0, 20], "push_every": 0.3, "action_limit": 1}
    settings = tiny(env={"kwargs": kwargs, "workers": 2}, checkpoint={"every": 384})
    agent = canter.train(MIMIC, steps=640, settings=settings, out=tmp_path / "run")
    assert_resumes_exactly(tmp_path / "run")
    flags = "--json", "--episodes=4", "--set=env.kwargs.horizon=0.5"
    calm, hard = (cli("eval", tmp_path / "run", f"--push={x}", *flags) for x in (0, 900))
    assert json.loads(calm.out)["success_rate"] == 1 > json.loads(hard.out)["success_rate"]
    assert canter.evaluate(agent, MIMIC, 2).episodes == 2  # It brings its own action limit.


@pytest.mark.slow
def test_a_run_without_a_curriculum_resumes_without_one(tmp_path):
    settings = tiny(curriculum=None, checkpoint={"every": 384})
    canter.train(MIMIC, steps=640, settings=settings, out=tmp_path / "run")
    assert_resumes_exactly(tmp_path / "run")
    assert "curriculum/" not in (tmp_path / "run/metrics.jsonl").read_text()
