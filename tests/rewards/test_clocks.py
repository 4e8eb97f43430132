"""At a time limit, values go on unless the observation tells the time."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from helpers import TASKS, collect, opened, rows, tiny
from pytest import approx
from tasks import Counter, Walk

import canter
from canter.rewards.clock import ClockDetector


class Countdown(Counter):
    def observe(self):
        return np.float32([1e-8 * (self.length - self.count)])


class Turns(Counter):
    observation_space = spaces.Discrete(9)

    def observe(self):
        return self.count


class Bar(Counter):
    """A bar in an image of bytes that fades as time passes."""

    observation_space = spaces.Box(0, 255, (2, 2), np.uint8)

    def observe(self):
        return np.uint8([[255 - self.count, 0], [0, 255]])


class Cyclic(Counter):
    """Like the hour of the day, it is back at its start when time runs out."""

    def observe(self):
        return np.float32([self.count % 4])


class Runner(Counter):
    """Its position only grows, at a pace that differs between episodes."""

    def observe(self):
        self.pace = self.pace if self.count else self.np_random.uniform(0, 1)
        return np.float32([self.count * self.pace])


@pytest.mark.parametrize(
    ("task", "kwargs", "has_clock"),
    [
        (Counter, {"length": 8}, True),
        (Countdown, {"length": 8}, True),
        (Turns, {"length": 8}, True),
        (Bar, {"length": 8}, True),
        (Counter, {"length": 8, "blind": True}, False),
        (Counter, {"length": 8, "terminated": True}, False),
        (Cyclic, {"length": 8}, False),
        (Walk, {}, False),
    ],
)
def test_a_clock_is_told_from_other_observations(task, kwargs, has_clock):
    with opened(task, count=4, kwargs=kwargs) as envs:
        detector = ClockDetector(envs.env_info.behaviour)
        assert (
            jax.jit(ClockDetector.including)(detector, collect(envs, 64)).has_found_one == has_clock
        )


def test_a_value_that_grows_ends_only_the_episodes_that_go_beyond_all_others():
    with opened(Runner, count=4, kwargs={"length": 50}) as envs:
        steps = collect(envs, 1000)
        found = ClockDetector(envs.env_info.behaviour).including(steps).ranges["observation"]
    finals = steps.after.observation["observation"][steps.last]
    assert 0 < found.excludes(finals).mean() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ppo", "td3"])
def test_with_a_clock_values_end_at_the_time_limit(kind, tmp_path):
    """test_learners.py has the same task without a clock, whose value is 10."""
    settings = tiny(kind, env={"kwargs": {"length": 3}}, rewards={"extrinsic": {"gamma": 0.9}})
    settings["learner"] |= {"schedule": "linear"} | ({"tau": 0.1} if kind == "td3" else {})
    canter.train(f"{TASKS}:Counter", steps=4000, out=tmp_path, settings=settings)
    assert canter.load_critic(tmp_path).values([[0], [1], [2]]) == approx([2.71, 1.9, 1], abs=0.1)
    assert rows(tmp_path)[-1]["reward/clock"] == 1


@pytest.mark.slow
def test_the_search_for_a_clock_can_begin_on_resume(tmp_path):
    settings = tiny(rewards={"extrinsic": {"past_time_limits": True}})
    canter.train(f"{TASKS}:Counter", steps=128, out=tmp_path, settings=settings)
    canter.resume(tmp_path, steps=256, settings={"rewards.extrinsic.past_time_limits": None})
    assert [row.get("reward/clock") for row in rows(tmp_path)] == [None, 1]
