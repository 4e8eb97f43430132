"""Default settings on one small task, written in several sets of units.

Scores are given in the plain units, so that all cells of a table can be compared.
"""

import argparse
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from harness import print_header, print_row

import canter

UNITS: dict[str, dict[str, float]] = {
    "Plain": {},
    "Observations times 1e-8": {"size": 1e-8},
    "Observations times 1e8, plus 1e8": {"size": 1e8, "offset": 1e8},
    "Observations plus 1e8": {"offset": 1e8},
    "Rewards times 1e-6": {"pay": 1e-6},
    "Rewards times 1e6": {"pay": 1e6},
}
STEPS = {"ppo": 40_000, "trpo": 40_000, "sac": 4000, "td3": 4000, "dqn": 8000}


class Reach(gymnasium.Env):
    """Steer a point to a target in 20 steps, each of which costs the distance that is left."""

    MOVES = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def __init__(self, discrete: bool, size: float = 1, offset: float = 0, pay: float = 1) -> None:
        self.action_space = spaces.Discrete(9) if discrete else spaces.Box(-1, 1, (2,))
        self.discrete, self.size, self.offset, self.pay = discrete, size, offset, pay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        (self.place, self.target), self.age = self.np_random.uniform(-1, 1, (2, 2)), 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.place = self.place + 0.2 * (self.MOVES[action] if self.discrete else action)
        self.age += 1
        cost = float(np.hypot(*(self.place - self.target)))
        return self.observe(), -cost * self.pay, False, self.age == 20, {}

    def observe(self) -> np.ndarray:
        return np.concatenate([self.place, self.target]) * self.size + self.offset


def score(kind: str, units: dict[str, float], seed: int) -> float:
    env = {"env": {"kwargs": {"discrete": kind == "dqn", **units}}}
    agent = canter.train(Reach, kind, STEPS[kind], seed, settings=env, progress=False)
    played = canter.evaluate(agent, Reach, episodes=100, settings=env)
    return played.mean_return / units.get("pay", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learners", nargs="*", default=list(STEPS), metavar="|".join(STEPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="tune on others")
    options = parser.parse_args()
    print_header("Learner", *UNITS)
    for kind in options.learners:
        cells = [[score(kind, units, seed) for seed in options.seeds] for units in UNITS.values()]
        each = ("; ".join(f"{x:.2f}" for x in cell) for cell in cells)
        print_row([f"{kind.upper()}, {STEPS[kind] // 1000}k", *each])


if __name__ == "__main__":
    main()
