"""PQN learns the values of the greedy policy, and not those of the policy that explores."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import rows, tiny
from pytest import approx

import canter

pytestmark = pytest.mark.slow


class Stairs(gymnasium.Env):
    """Three steps. Choice 1 pays 1 and choice 0 nothing. Choice 2 would pay 9, but is forbidden."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.step_number = 0
        return 0, {}

    def step(self, action):
        self.step_number += 1
        return self.step_number, [0, 1, 9][action], self.step_number == 3, False, {}

    def action_masks(self):
        return [True, True, False]


@pytest.mark.parametrize(
    ("trace", "first_value"),
    # Random play earns 0.5 a step. With lambda 0.5, the best value at the second step is 1.75, and
    # the mean return of random play from there is 1.25.
    [(0, 3), (0.5, 1 + 0.5 * 1.75 + 0.5 * 1.25), (1, 2)],
)
def test_lambda_mixes_the_best_next_value_with_what_was_played(trace, first_value, tmp_path):
    learner = {"gae_lambda": trace, "final_epsilon": 1, "hold": 1}
    rewards = {"extrinsic": {"gamma": 1, "normalize": False}}
    settings = tiny("pqn", learner=learner, rewards=rewards)
    canter.train(Stairs, steps=12_000, out=tmp_path, settings=settings)
    values = canter.load_critic(tmp_path).values([0, 2, 2], actions=[1, 1, 0])
    assert values == approx([first_value, 1, 0], abs=0.1)


def test_epsilon_falls_over_its_share_of_the_run(tmp_path):
    learner = {"exploration": 0.5, "final_epsilon": 0.2, "gae_lambda": 0, "hold": 1}
    canter.train(Stairs, steps=2560, out=tmp_path, settings=tiny("pqn", learner=learner))
    epsilons = [row["policy/epsilon"] for row in rows(tmp_path)]
    assert np.diff(epsilons[:10]) == approx(-0.08, abs=1e-5)
    assert epsilons[11:] == approx([0.2] * 9)
    # A fifth of the choices are random, and half of those earn nothing.
    assert np.mean([row["episode/return"] for row in rows(tmp_path)[12:]]) == approx(2.7, abs=0.1)
