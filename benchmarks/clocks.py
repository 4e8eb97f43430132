"""A task with a time limit, with and without a clock, under each way of treating that limit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from harness import measure, print_header, print_row

import canter

TREATMENTS = {"The default": None, "Always go on": True, "Always end": False}
STEPS = {"ppo": 60_000, "dqn": 12_000}


class Orchard(gymnasium.Env):
    """Each of 10 steps, pick fruit for 0.2, or fell the trees for 1.3 and earn nothing more.

    With a clock it is best to fell them at the last step, for 3.1 in all. Without one it is best
    never to, for 2.
    """

    observation_space, action_space = spaces.Box(0, 10, (2,)), spaces.Discrete(2)

    def __init__(self, clock: bool) -> None:
        self.clock = clock

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.stands, self.age = True, 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = self.stands * (1.3 if action else 0.2)
        self.stands, self.age = self.stands and not action, self.age + 1
        return self.observe(), reward, False, self.age == 10, {}

    def observe(self) -> np.ndarray:
        return np.float32([self.stands, self.age * self.clock])


def score(kind: str, clock: bool, past_time_limits: bool | None, seed: int) -> float:
    settings = {
        "env.kwargs.clock": clock,
        "evaluation.every": 0,
        "rewards.extrinsic": {"gamma": 0.9, "past_time_limits": past_time_limits},
    } | ({"replay.n_step": 1} if kind == "dqn" else {})
    agent = canter.train(Orchard, kind, STEPS[kind], seed, settings=settings, progress=False)
    return canter.evaluate(agent, Orchard, 1, settings={"env.kwargs.clock": clock}).mean_return


def orchard(seeds: Sequence[int], out: Path) -> None:
    print_header("Learner", "At the limit", "With a clock (best 3.1)", "Without (best 2.0)")
    for kind in STEPS:
        for name, treatment in TREATMENTS.items():
            cells = ([score(kind, x, treatment, seed) for seed in seeds] for x in (True, False))
            print_row([kind.upper(), name, *("; ".join(f"{x:.1f}" for x in y) for y in cells)])


if __name__ == "__main__":
    measure(__doc__, orchard)
