"""What a process does at its start and its end to save time."""

import pytest

pytestmark = pytest.mark.slow

RUN = """
import sys
from canter.cli import start
sys.argv = ["canter", "train", sys.argv[1], "--steps=256", "--set=evaluation.every=0"]
try:
    start()
finally:
    print(*sys.modules)
"""
LOGGING_ENV = """
from gymnasium.envs.classic_control import CartPoleEnv

class Logged(CartPoleEnv):
    log = open("steps.txt", "w")  # Only the garbage collector can free a class, and so close this.

    def step(self, action):
        self.log.write(".")
        return super().step(action)
"""


def test_a_small_run_imports_only_what_it_uses(python):
    result = python("-c", RUN, "CartPole-v1", JAX_PLATFORMS="cpu")
    imported = set(result.out.split())
    assert result.code == 0
    assert "canter.learners.ppo" in imported
    unused = "scipy.linalg", "google.protobuf", "rich.progress", "ale_py", "canter.learners.sac"
    assert not imported.intersection(unused)


def test_a_file_that_the_users_code_leaves_open_is_still_written(python, tmp_path):
    (tmp_path / "logged.py").write_text(LOGGING_ENV)
    assert python("-c", RUN, "logged.py:Logged").code == 0
    assert len((tmp_path / "steps.txt").read_text()) >= 256
