"""Held noise: how long a key lasts, and that it finds a reward which fresh noise misses."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import rows, tiny
from pytest import approx

import canter
from canter.collect.held_noise import HeldNoise


def raw_keys(strength, longest=15, episodes=200, ages=60):
    """`[episode, age]`: each key as one number."""
    held = HeldNoise(jnp.array([7, 2**32 - 3], jnp.uint32), jnp.float32(strength), longest)
    keys = jax.random.key_data(held.keys(*jnp.indices((episodes, ages)).reshape(2, -1)))
    return np.ascontiguousarray(keys).view(np.uint64).reshape(episodes, ages)


def test_as_much_time_is_spent_in_short_holds_as_in_long_ones():
    keys = raw_keys(strength=1)
    first_holds = (keys[:, :15] == keys[:, :1]).sum(1)
    shares = np.histogram(first_holds, bins=[1, 2, 4, 8, 16])[0] / len(keys)
    assert shares == approx([0.25] * 4, abs=0.02)
    assert np.unique(keys, return_counts=True)[1].max() == 15


def test_no_two_episodes_share_a_key():
    keys = raw_keys(strength=1)
    assert len(np.unique(keys)) == sum(len(np.unique(episode)) for episode in keys)


def test_without_strength_every_decision_has_its_own_key():
    keys = raw_keys(strength=0)
    assert len(np.unique(keys)) == keys.size


class Corridor(gymnasium.Env):
    """The reward is 24 steps to the right, in an episode of 30: too far for fresh noise."""

    observation_space, action_space = spaces.Box(-30, 30, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.age = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.place, self.age = self.place + 2 * int(action) - 1, self.age + 1
        has_arrived = self.place == 24
        return np.array([self.place], "f"), float(has_arrived), has_arrived, self.age == 30, {}


@pytest.mark.slow
@pytest.mark.parametrize(("hold", "finds_it"), [(None, True), (1, False)])
def test_by_default_ppo_finds_a_reward_that_takes_a_sustained_push(hold, finds_it):
    returns = []
    settings = tiny(learner={"hold_until": 1} | ({"hold": hold} if hold else {}))
    keep = lambda report: returns.append(report.metrics.get("episode/return", 0))  # noqa: E731
    canter.train(Corridor, steps=8000, settings=settings, callback=keep)
    assert (np.mean(returns[-5:]) > 0.5) == finds_it


class Stutter(Corridor):
    """Ends after 6 steps. It pays if all of an episode's actions were the same."""

    def step(self, action):
        observation, *_ = super().step(action)
        return observation, float(abs(self.place) == 6), self.age == 6, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("given", "is_held"), [({}, False), ({"hold_share": None}, True)])
def test_by_default_no_choice_is_held_through_a_short_episode(given, is_held, tmp_path):
    # Holds do not shrink while the policy is not trained.
    learner = {"learning_rate": 0, "hold_until": 0.01} | given
    canter.train(Stutter, steps=2048, out=tmp_path, settings=tiny(learner=learner))
    share = np.mean([row["episode/return"] for row in rows(tmp_path)[1:]])
    assert share > 0.4 if is_held else share < 0.15  # With fresh noise it is 1 in 32.
