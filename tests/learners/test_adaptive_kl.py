"""PPO's control of its own learning rate."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from helpers import WALK, new_pipeline, opened, rows, tiny
from pytest import approx

import canter
from canter.core.trees import updated


@pytest.mark.slow
def test_a_rate_that_is_far_too_high_is_lowered_until_updates_have_the_right_size(tmp_path):
    late = {}
    for target in (0.002, 1000):
        learner = {"adaptive_kl": target, "learning_rate": 0.03, "schedule": "constant"}
        canter.train(WALK, steps=5120, out=tmp_path / str(target), settings=tiny(learner=learner))
        late[target] = np.median([row["policy/kl"] for row in rows(tmp_path / str(target))[20:]])
    assert late[0.002] == approx(0.002, rel=0.5)
    assert late[1000] > 0.01


@pytest.mark.parametrize(
    ("kl", "share"), [(0.02, 0.5), (0.32, 0.25), (0, 0.6), (-1e-9, 0.6), (np.nan, 0.5)]
)
def test_every_divergence_gives_a_usable_rate(kl, share):
    with opened(WALK) as envs:
        ppo = new_pipeline(envs.env_info.behaviour, tiny(), blank=True).learner
    halved = updated(ppo, rate_share=jnp.float32(0.5))
    assert halved._with_rate_adapted(jnp.float32(kl)).rate_share == approx(share)


@pytest.mark.slow
def test_a_resume_can_turn_it_on(tmp_path):
    canter.train(WALK, steps=256, out=tmp_path, settings=tiny(learner={"adaptive_kl": None}))
    canter.resume(tmp_path, steps=512, settings={"learner.adaptive_kl": 1e-9})
    rates = [row["policy/learning_rate"] for row in rows(tmp_path)]
    assert rates == approx([0.01, 0.005, 0.005, 0.0025 / 2])


class Flash(gymnasium.Env):
    """Pays at its 300th step, and never before or after."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(3)
    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2, "f"), {}

    def step(self, action):
        self.steps += 1
        is_paid, is_over = self.steps == 300, self.steps % 10 == 0
        return self.np_random.random(2, "f"), float(is_paid), is_over, False, {}


@pytest.mark.slow
def test_an_untrained_policy_stays_as_it_is_until_the_first_reward(tmp_path):
    cold, warm = tmp_path / "cold", tmp_path / "warm"
    settings = tiny(env={"count": 1}, learner={"rollout": 64, "schedule": "constant"})
    canter.train(Flash, steps=640, out=cold, settings=settings)
    is_paid = [row["reward/nonzero_share"] > 0 for row in rows(cold)]
    assert is_paid.count(True) == 1
    assert not any(is_paid[:2] + is_paid[-2:])
    has_moved = [row["policy/kl"] > 1e-9 for row in rows(cold)]
    assert has_moved == list(np.logical_or.accumulate(is_paid))

    # A trained policy may be too sure of itself to find a reward that has moved.
    canter.train(Flash, steps=128, out=warm, settings=settings | {"warm_start": str(cold)})
    assert all(row["policy/kl"] > 1e-9 for row in rows(warm))
