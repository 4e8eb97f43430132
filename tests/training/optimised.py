"""A few runs at XLA's normal optimisation level and with several threads, as users have them.

All other tests turn both off. XLA reads its flags once, so `make test` runs this file apart.
"""

import os

import pytest
from helpers import JAX_TASKS, TASKS, WALK, assert_resumes_exactly, tiny

import canter


@pytest.mark.parametrize(
    ("kind", "target", "steps", "least"),
    [
        ("ppo", f"{JAX_TASKS}:JaxWalk", 8000, -4),
        ("sac", WALK, 3000, -4),
        ("ppo", f"{TASKS}:Doors", 3000, 0.99),
        ("dqn", f"{TASKS}:Doors", 3000, 0.99),
    ],
    ids=["ppo in JAX", "sac", "ppo with masks", "dqn with masks"],
)
def test_a_learner_learns_and_resumes_exactly(kind, target, steps, least, tmp_path):
    assert "optimization_level" not in os.environ["XLA_FLAGS"], "Run this with XLA_FLAGS= set."
    settings = tiny(kind, learner={"learning_rate": 0.004}, checkpoint={"every": steps - 512})
    agent = canter.train(target, steps=steps, out=tmp_path, settings=settings)
    assert canter.evaluate(agent, target, episodes=40).mean_return > least
    assert_resumes_exactly(tmp_path)
