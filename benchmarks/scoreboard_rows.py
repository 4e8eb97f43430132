"""The scoreboard's rows and their references. docs/scoreboard.md describes the sources.

As a program, it takes a row's name and prints the score of uniformly random actions, as JSON.
"""

import importlib.util
import json
import os
import statistics
import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

SEEDS = (1, 2, 3)
ZOO, TIANSHOU, FLASH_SAC, PYTORCH_SAC = "RL Zoo", "Tianshou", "FlashSAC", "pytorch_sac"


@dataclass(frozen=True)
class Reference:
    """The score that counts as a share of 100%, and where it comes from."""

    score: float
    source: str
    steps: int | None = None
    """How long the source trained. None if the score is the best that the task allows."""
    version: str = ""
    """The version of the environment that the source used."""


@dataclass(frozen=True)
class Row:
    """A task, a learner with its default settings, and a budget of steps."""

    env: str
    learner: str
    steps: int
    reference: Reference
    target: float | None = None
    """The score that the project asks of its defaults, if it has set one."""
    episodes: int = 100
    env_settings: dict[str, Any] = field(default_factory=dict)
    """What the task needs in the `env` section of the settings."""
    clip: str | None = None
    """The humanoid's motion, as a file in the folder that the variable CLIPS names."""
    set_aside: bool = False

    @property
    def task(self) -> str:
        return Path(self.clip).stem if self.clip else self.env.split(":")[-1].split("/")[-1]

    @property
    def name(self) -> str:
        """The row's name on the command line and in the results, such as `ppo-Hopper-v5`."""
        return f"{self.learner}-{self.task}"

    @property
    def metric(self) -> str:
        """The entry of `canter eval --json` that is the row's score."""
        return "success_rate" if self.clip else "mean_return"

    @property
    def kwargs(self) -> dict[str, Any]:
        """The arguments of the environment's constructor."""
        if not self.clip:
            return {}
        return {"clips": str(Path(os.environ["CLIPS"], self.clip).resolve()), "threads": 1}

    def settings(self, seed: int) -> dict[str, Any]:
        """The dotted settings of one run, on one core."""
        env = self.env_settings | {f"kwargs.{key}": value for key, value in self.kwargs.items()}
        run = {"learner.kind": self.learner, "steps": self.steps, "seed": seed, "threads": 1}
        return run | {f"env.{key}": value for key, value in (env | {"workers": 0}).items()}

    def why_skipped(self) -> str | None:
        """What this machine lacks to run the row, or None if it lacks nothing."""
        if self.clip and not ("CLIPS" in os.environ and Path(self.kwargs["clips"]).is_file()):
            return f"set CLIPS to a folder that holds {self.clip}"
        package, _, name = self.env.rpartition(":")
        for needed in (package, "dm_control" if name.startswith("dm_control/") else ""):
            if needed and not importlib.util.find_spec(needed):
                return f"run `pip install {needed}`"
        return None


def _mujoco(task: str, score: float, source: str, target: float) -> Row:
    reference = Reference(score, source, 1_000_000, "v3")
    return Row(f"{task}-v5", "ppo", 1_000_000, reference, target, episodes=50)


def _mujoco_sac(task: str, score: float) -> Row:
    reference = Reference(score, FLASH_SAC, 100_000, "v4")
    return Row(f"{task}-v5", "sac", 100_000, reference, episodes=50)


def _mimic(clip: str) -> Row:
    reference = Reference(1.0, "Every episode succeeds")
    return Row("canter/Mimic-v0", "ppo", 3_000_000, reference, episodes=32, clip=clip)


def _frozen_lake(task: str, steps: int, optimum: float) -> Row:
    # An episode returns 0 or 1, so the mean needs more episodes.
    return Row(f"{task}-v1", "ppo", steps, Reference(optimum, "Gymnasium's optimum"), episodes=1000)


def _minigrid(task: str, steps: int, score: float) -> Row:
    reference, env = Reference(score, ZOO, 100_000, "v0"), {"drop": ["mission"]}
    return Row(f"minigrid:MiniGrid-{task}-v0", "ppo", steps, reference, env_settings=env)


def _dm_control(task: str, score: float) -> Row:
    # These end after 1,000 steps, but Shimmy registers no limit that a learner could read.
    reference, env = Reference(score, PYTORCH_SAC, 100_000, "dmc2gym"), {"max_steps": 1000}
    name = f"shimmy:dm_control/{task}-v0"
    return Row(name, "sac", 100_000, reference, episodes=20, env_settings=env)


_TUNING = (
    _mujoco("HalfCheetah", 5819.1, ZOO, target=5800),
    _mujoco("Hopper", 2609.3, TIANSHOU, target=3000),
    _mujoco("Walker2d", 3588.5, TIANSHOU, target=4000),
    _mujoco("Ant", 3258.4, TIANSHOU, target=3300),
    _mujoco("Humanoid", 787.1, TIANSHOU, target=1500),
    Row("BipedalWalker-v3", "ppo", 1_000_000, Reference(287.9, ZOO, 5_000_000, "v3"), 290, 50),
    Row("Swimmer-v5", "ppo", 500_000, Reference(281.6, ZOO, 1_000_000, "v3"), 280, 50),
    Row("MountainCarContinuous-v0", "ppo", 100_000, Reference(88.3, ZOO, 20_000, "v0"), 90),
    # A return depends much on where the pendulum starts, so the mean needs more episodes.
    Row("Pendulum-v1", "ppo", 50_000, Reference(-172.2, ZOO, 100_000, "v1"), -170, 500),
    Row("MountainCar-v0", "ppo", 300_000, Reference(-110.4, ZOO, 1_000_000, "v0"), -105),
    Row(
        "CliffWalking-v1",
        "ppo",
        100_000,
        Reference(-13, "The shortest path"),
        target=-13,
        env_settings={"max_steps": 200},
    ),
    Row("CartPole-v1", "ppo", 100_000, Reference(500, ZOO, 100_000, "v1")),
    _frozen_lake("FrozenLake", 300_000, 0.74),
    _minigrid("DoorKey-5x5", 300_000, 0.964),
    _minigrid("Unlock", 100_000, 0.963),
    _mimic("humanoid3d_walk.txt"),
    _mimic("woody_walk_normal.bvh"),
    _mujoco_sac("HalfCheetah", 9815),
    _mujoco_sac("Hopper", 2121),
    _mujoco_sac("Walker2d", 3299),
    _mujoco_sac("Ant", 3196),
    _mujoco_sac("Humanoid", 6138),
    Row("MountainCarContinuous-v0", "sac", 30_000, Reference(94.7, ZOO, 50_000, "v0"), 90),
    Row("LunarLander-v3", "dqn", 200_000, Reference(154.4, ZOO, 100_000, "v2"), 200),
    Row("MountainCar-v0", "dqn", 150_000, Reference(-100.8, ZOO, 120_000, "v0"), -120),
)
_SET_ASIDE = (
    Row("Acrobot-v1", "ppo", 1_000_000, Reference(-73.5, ZOO, 1_000_000, "v1")),
    Row("LunarLanderContinuous-v3", "ppo", 1_000_000, Reference(270.9, ZOO, 1_000_000, "v2")),
    Row(
        "InvertedDoublePendulum-v5", "ppo", 1_000_000, Reference(9231.3, TIANSHOU, 1_000_000, "v2")
    ),
    _frozen_lake("FrozenLake8x8", 1_000_000, 0.91),
    _minigrid("Empty-Random-5x5", 100_000, 0.968),
    _dm_control("cartpole-swingup", 828.9),
    _dm_control("walker-walk", 847.2),
    _dm_control("ball_in_cup-catch", 969.7),
)
ROWS = {row.name: row for row in (*_TUNING, *(replace(x, set_aside=True) for x in _SET_ASIDE))}


def random_score(row: Row) -> float:
    """The row's score for uniformly random actions. It is the same in every call."""
    import gymnasium

    import canter  # noqa: F401  It registers the humanoid.

    scores, limit = [], row.env_settings.get("max_steps")
    with closing(gymnasium.make(row.env, max_episode_steps=limit, **row.kwargs)) as env:
        env.action_space.seed(0)
        for episode in range(row.episodes):
            env.reset(seed=episode)
            total, endings = 0.0, [False]
            while not any(endings):
                _, reward, *endings, info = env.step(env.action_space.sample())
                total += float(reward)
            scores.append(float(info["is_success"]) if row.clip else total)
    return statistics.fmean(scores)


if __name__ == "__main__":
    print(json.dumps({"random": random_score(ROWS[sys.argv[1]])}))
