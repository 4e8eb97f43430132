"""Reverse curricula, lessons and parameter randomisation."""

from contextlib import ExitStack

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from goal_tasks import Dial, Ladder
from helpers import GOAL_TASKS, TASKS, WALK, assert_resumes_exactly, opened, rows, tiny
from jax_tasks import JaxCounter
from pytest import approx

import canter
from canter.curricula.base import EpisodeResults
from canter.curricula.lessons import Lessons
from canter.curricula.reverse import Reverse
from canter.curricula.settings import LessonSettings, ReverseSettings
from canter.envs.factory import EnvFactory
from canter.envs.settings import EnvSettings
from canter.envs.starts.episode_starts import StateStarts
from canter.envs.starts.samplers import Sampler
from canter.envs.starts.walks import open_walker

LADDER = f"{GOAL_TASKS}:Ladder"
RNG = np.random.default_rng


class Line:
    """A walker that goes one unit further from its origin at each step."""

    label, size, goal = "line", 1, np.zeros(1)

    def walk(self, origins, steps, noise, rng):
        self.origins = set(origins.ravel())
        states = origins + 1 + np.arange(steps)[:, None, None]
        return states, np.ones(states.shape[:2], bool)


def play_round(curriculum, chance):
    """Each start succeeds with its `chance`. Gives the metrics of the next round."""
    starts, tickets = curriculum.draw(20_000, RNG(0))
    wins = RNG(1).random(len(starts)) < chance(starts[:, 0])
    results = EpisodeResults(tickets, wins, starts[:, 0], wins)  # The further, the longer.
    curriculum.record(results)
    curriculum.prepare(0, RNG(2))
    return curriculum.record(results)  # These tickets are stale now.


def test_good_starts_are_archived_and_walked_from_and_the_noise_follows_success():
    walker = Line()
    curriculum = Reverse(
        ReverseSettings(kind="reverse", starts=192, walks=999, walk_steps=6, noise=0.5), walker
    )
    curriculum.prepare(0, RNG(0))
    assert walker.origins == {0}

    metrics = play_round(curriculum, lambda x: np.select([x < 3, x < 5], [1, 0.5]))
    assert walker.origins == {2, 3, 4, 5}  # The good ones, the slowest easy and the nearest hard.
    assert sorted(curriculum.snapshot()["archive"].ravel()) == [2, 3, 4]
    assert curriculum.snapshot()["tries"].sum() == 0
    assert set(curriculum.snapshot()["starts"][192:].ravel()) == {2, 3, 4}
    assert metrics["curriculum/noise"] == approx(0.5, abs=0.25)

    assert play_round(curriculum, lambda x: 1)["curriculum/noise"] > 0.7
    assert min(walker.origins) >= 9  # All were easy, so it goes on from the furthest.
    play_round(curriculum, lambda x: 0)
    assert {0, 2, 3, 4} <= walker.origins  # All were too hard, so it falls back on the archive.
    assert play_round(curriculum, lambda x: 0)["curriculum/noise"] == 0.1


@pytest.mark.parametrize("as_gymnasium", [False, True])
def test_walks_leave_the_goal_and_keep_only_states_that_can_be_played(as_gymnasium):
    given = (lambda: gymnasium.make("canter/Maze-v0")) if as_gymnasium else None
    with ExitStack() as stack:
        walker = open_walker(EnvFactory.find(EnvSettings(id="canter/Maze-v0"), given), stack)
        states, is_live = walker.walk(np.tile(walker.goal, (4, 1)), 100, 1.0, RNG(0))
    assert np.array_equal(is_live, np.linalg.norm(states - [4, 4], axis=-1) >= 0.3)
    assert 0.2 < is_live.mean() < 1


def test_a_mujoco_environment_starts_from_a_state_under_its_wrappers():
    wrappers = [
        {"id": "TransformObservation", "kwargs": {"func": np.negative, "observation_space": None}}
    ]
    with opened(
        "InvertedPendulum-v5", count=1, wrappers=wrappers, episode_starts=StateStarts(4)
    ) as envs:
        envs.records["episode_start"] = state = [0.1, 0.05, -0.2, 0.3]
        envs.reset(0)
        assert -envs.records["current"]["observation"][0] == approx(state)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "dqn"])
def test_a_reverse_curriculum_reaches_a_start_that_chance_cannot(kind, tmp_path):
    curriculum = {"kind": "reverse", "starts": 12, "old_starts": 4, "walks": 8, "walk_steps": 4}
    sections = {"steps": 20_000, "evaluation": {"every": 4000}, "checkpoint": {"every": 18_000}}
    own = {
        # A policy that grows sure of a rung before it has stood there never climbs it.
        "ppo": {"learner": {"entropy": 0.2, "learning_rate": 0.003}},
        "dqn": {"replay": {"size": 20_000, "n_step": 1}},
    }
    settings = tiny(kind, rewards={"extrinsic": {"gamma": 0.95}}, **sections, **own[kind])
    canter.train(LADDER, out=tmp_path, settings=settings | {"curriculum": curriculum})
    scores = [row["eval/success_rate"] for row in rows(tmp_path) if "eval/success_rate" in row]
    assert scores[-1] == 1
    assert rows(tmp_path)[-1]["curriculum/archive"] > 3
    assert_resumes_exactly(tmp_path)
    assert canter.evaluate(canter.train(LADDER, settings=settings), LADDER).success_rate == 0


@pytest.mark.slow
def test_evaluation_keeps_the_tasks_own_starts_and_a_compiled_run_resumes(tmp_path):
    curriculum = {"kind": "reverse", "starts": 4, "old_starts": 2, "walks": 8}
    env = {"count": 16, "max_steps": 40}
    settings = tiny(
        env=env, curriculum=curriculum, evaluation={"every": 2000}, checkpoint={"every": 3000}
    )
    canter.train("canter/Maze-v0", steps=5000, out=tmp_path, settings=settings)
    assert max(row.get("episode/success_rate", 0) for row in rows(tmp_path)) > 0
    assert rows(tmp_path)[-1]["eval/success_rate"] == 0
    assert rows(tmp_path)[-1]["curriculum/round"] > 1
    assert_resumes_exactly(tmp_path)


@pytest.mark.parametrize(
    ("sampler", "mean", "deviation"),
    [
        (3, 3, 0),
        ({"uniform": [1, 4]}, 2.5, 3 / 12**0.5),
        ({"gaussian": [-2, 0.5]}, -2, 0.5),
        ({"ranges": [[0, 1], [7, 10]]}, 6.5, 3.547),
    ],
)
def test_each_sampler_has_its_moments(sampler, mean, deviation):
    values = Sampler.model_validate(sampler).draw(20_000, RNG(0))
    assert (values.mean(), values.std()) == approx((mean, deviation), abs=0.06)


def lessons_after(until, *blocks):
    """The lesson in play after each block of returns, of which those above zero are successes."""
    course = [{"value": n, "until": until} for n in range(3)]
    lessons, played = Lessons(LessonSettings(kind="lessons", parameters={"n": course})), []
    for number, returns in enumerate(map(np.array, blocks), 1):
        lessons.record(
            EpisodeResults(lessons.draw(len(returns), RNG(0))[1], returns, 1, returns > 0)
        )
        lessons.prepare(number / len(blocks), RNG(0))
        played.append(lessons.draw(1, RNG(0))[0].item())
    return played


def test_a_lesson_ends_by_its_measure_over_enough_fresh_episodes():
    assert lessons_after({"reward": 1, "episodes": 2}, [5], [5], [5], [-3], [6], [9, 9]) == [
        0,
        1,
        1,
        1,
        2,
        2,
    ]
    assert lessons_after({"success": 0.5, "episodes": 2}, [9, 0], [0.1], [0.1]) == [0, 0, 1]
    assert lessons_after({"progress": 0.5}, [], [], [], []) == [0, 0, 1, 2]
    smoothed = {"reward": -10, "episodes": 1, "smoothing": True}
    assert lessons_after(smoothed, [-12], [-9.5], [-9.5]) == [0, 0, 1]


COURSE = {
    "pay": [
        {"name": "poor", "value": 1, "until": {"reward": 0.5, "episodes": 200}},
        {"value": 2, "until": {"progress": 0.7}},
        {"value": 3},
    ],
    "wind": {"uniform": [0.25, 0.5]},
}


@pytest.mark.slow
def test_parameters_reach_reset_and_a_resume_starts_in_the_lesson_in_play(tmp_path):
    sections = {
        "curriculum": {"kind": "lessons", "parameters": COURSE},
        "checkpoint": {"every": 448},
    }
    settings = tiny(env={"count": 1}, steps=640, metrics={"every": 32}, **sections)
    canter.train(env := Dial(), out=tmp_path, settings=settings)
    assert [options["pay"] for options in env.played] == [1] * 225 + [2] * 256 + [3] * 160
    assert {type(options["pay"]) for options in env.played} == {int}
    assert len({options["wind"] for options in env.played}) == len(env.played)
    assert [row["curriculum/lesson/pay"] for row in rows(tmp_path)] == [0] * 7 + [1] * 8 + [2] * 5
    assert_resumes_exactly(tmp_path, env=(again := Dial()))
    assert again.played == env.played[448:]


class Wages(JaxCounter):
    def reset(self, key, options=None):
        return jnp.float32((options or {}).get("pay", -1)), jnp.zeros(1)

    def step(self, pay, action, key):
        return pay, jnp.zeros(1), pay, True, False, {}


@pytest.mark.slow
def test_a_jax_environment_takes_lessons_and_is_evaluated_without_them(tmp_path):
    curriculum = {"kind": "lessons", "parameters": COURSE}
    canter.train(
        Wages,
        steps=1024,
        out=tmp_path,
        settings=tiny(curriculum=curriculum, evaluation={"every": 1024}),
    )
    assert [round(row["episode/return"]) for row in rows(tmp_path)] == [1, 1, 2, 2, 2, 2, 3, 3]
    assert rows(tmp_path)[-1]["eval/mean_return"] == -1


def lessons(**parameters):
    return {"kind": "lessons", "parameters": parameters}


@pytest.mark.parametrize(
    ("task", "curriculum", "message"),
    [
        (WALK, {"kind": "reverse"}, "cannot be reset to a state.* read_state and reset_to"),
        (JaxCounter, {"kind": "reverse"}, "cannot be reset to a state"),
        ("InvertedPendulum-v5", {"kind": "reverse"}, "has no `goal_state`.* 4 numbers"),
        (Ladder, {"kind": "reverse", "goal": [1, 2]}, "cannot take 2 values"),
        (Ladder, {"kind": "revers"}, "Did you mean 'reverse'"),
        (Ladder, {"kind": "reverse", "walk_step": 3}, "Did you mean 'curriculum.walk_steps'"),
        (Ladder, {"kind": "reverse", "parameters": {}}, "a setting of the lessons curriculum"),
        (Ladder, {}, "curriculum.kind: is required"),
        (Ladder, lessons(), "lessons need some"),
        (Ladder, lessons(rung=[{"value": 1}, {"value": 2}]), "`until` in every lesson of rung"),
        (Ladder, lessons(rung={"unifrom": [1, 2]}), "Did you mean 'uniform'"),
        (Ladder, lessons(rung={"uniform": [2, 1]}), r"as \[lowest, highest\]"),
        ("canter/Maze-v0", {"kind": "reverse", "goal": [2, 2]}, "found no new state"),
        (JaxCounter, lessons(pay=1), "takes no parameters at reset"),
        (f"{TASKS}:walk_vector", lessons(pay=1), "takes no parameters at reset"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(task, curriculum, message, tmp_path):
    with pytest.raises(canter.UsageError, match=message):
        canter.train(task, out=tmp_path / "run", settings={"curriculum": curriculum})
    assert not (tmp_path / "run").exists()


def test_lessons_are_refused_where_only_gymnasiums_wrappers_would_get_them():
    settings = {"curriculum": lessons(radius=0.1), "env.wrappers": ["ClipAction"]}
    with pytest.raises(canter.UsageError, match="takes no parameters at reset"):
        canter.train("canter/Point-v0", settings=settings)


def test_a_wrapper_can_make_an_environment_resettable():
    class Placed(gymnasium.Wrapper):
        def read_state(self):
            return self.unwrapped.state

        def reset_to(self, state):
            self.unwrapped.state = state
            return self.unwrapped._get_obs(), {}

    with ExitStack() as stack:
        factory = EnvFactory.find(EnvSettings(), lambda: Placed(gymnasium.make("Pendulum-v1")))
        states, _ = open_walker(factory, stack).walk(np.array([[3.0, 0]]), 1, 0.1, RNG(0))
    assert states[0, 0] == approx([3, 0], abs=0.2)
