"""Observations of odd types and sizes are taken, and the old `gym` package is named."""

import decimal

import numpy as np
import pytest
from gymnasium import spaces
from habit_tasks import ANY, Plain
from helpers import collect, opened, restless_agent

import canter
from canter.envs.cameras import needing_opengl


class Row(Plain):
    def observe(self):
        return np.array([self.reading], object)


@pytest.mark.parametrize("reading", [0.25, 3, True, decimal.Decimal("0.25"), 1e-8, -1e8, 1e12])
def test_numbers_of_any_size_in_an_array_of_objects_arrive_as_they_are(reading, caplog):
    with opened(lambda: Row(reading=reading)) as envs:
        steps = collect(envs, 7)
    assert set(steps.after.observation["observation"].ravel()) == {np.float32(reading)}
    assert not steps.faulty.any()
    assert not caplog.records


def test_an_agent_acts_on_an_array_of_objects_and_names_the_one_that_is_no_number():
    agent = restless_agent(spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)))
    assert agent.act(np.array([1, 0.5], object))[0] == agent.act(np.array([1, 0.5]))[0]
    with pytest.raises(canter.UsageError, match="holds '7'"):
        agent.act(np.array([1, "7"], object))


def test_tiny_bounds_are_watched_like_any_others(caplog):
    class Tiny(Plain):
        observation_space = spaces.Box(0, 1e-8, (1,))

    with opened(lambda: Tiny(reading=5e-8)) as envs:
        collect(envs, 7)
    assert "outside its bounds" in caplog.text


def test_a_render_error_is_put_down_to_opengl_by_where_it_arose_and_not_by_its_words():
    with pytest.raises(canter.UsageError, match="needs OSMesa or EGL"), needing_opengl("it"):
        exec("raise RuntimeError('no device')", {"__name__": "mujoco.egl"})
    with pytest.raises(canter.UsageError, match=r"no GLOBAL_SKY$"), needing_opengl("it"):
        raise ImportError("no GLOBAL_SKY")


def test_an_environment_or_a_space_of_the_old_gym_package_is_named_as_such():
    old_env = type("Env", (), {"__module__": "gym.core"})
    with pytest.raises(canter.UsageError, match=r"old 'gym' package.*import gymnasium as gym"):
        opened(type("Old", (old_env,), {}))

    class HalfPorted(Plain):
        observation_space = ANY
        action_space = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()

    with pytest.raises(canter.UsageError, match="action is a Discrete space of the old 'gym'"):
        opened(HalfPorted)
