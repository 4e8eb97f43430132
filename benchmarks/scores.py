"""Final scores: the result's mean over evaluation episodes, for each of several seeds.

Some cases need `pip install popgym minigrid`.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from harness import print_header, print_row, score, train

POLE, REPEAT = (
    f"popgym:popgym-{name}Easy-v0" for name in ("PositionOnlyCartPole", "RepeatPrevious")
)
RECURRENT = {
    "ppo": {"steps": 300_000, "network.memory": 64},
    # These are the defaults with memory, stated so that the control has them too.
    "sac": {
        "learner": {"kind": "sac", "updates_per_step": 0.125, "schedule": "linear"},
        "steps": 150_000,
        "network.memory": 64,
    },
}
CASES = {
    "ppo-lunarlander": ("LunarLander-v3", {"steps": 1_000_000}, 200),
    "sac-pendulum": ("Pendulum-v1", {"learner.kind": "sac", "steps": 20_000}, -180),
    "trpo-hopper": ("Hopper-v5", {"learner.kind": "trpo", "steps": 1_000_000}, 2500),
    "td3-pendulum": ("Pendulum-v1", {"learner.kind": "td3", "steps": 20_000}, -180),
    "ddpg-pendulum": ("Pendulum-v1", {"learner.kind": "ddpg", "steps": 20_000}, -180),
    "softq-pendulum": ("Pendulum-v1", {"learner.kind": "softq", "steps": 40_000}, -250),
    "dqn-cartpole": ("CartPole-v1", {"learner.kind": "dqn", "steps": 100_000}, 475),
    "ppo-taxi": ("Taxi-v4", {"steps": 1_000_000}, 7),
    "ppo-doorkey": (
        "minigrid:MiniGrid-DoorKey-5x5-v0",
        {"steps": 300_000, "env.drop": ["mission", "direction"]},
        0.9,
    ),
}
for kind, recurrent in RECURRENT.items():
    for label, task in (("pole", POLE), ("repeat", REPEAT)):
        CASES[f"{kind}-{label}"] = (task, recurrent, 0.9)
        CASES[f"{kind}-{label}-no-memory"] = (task, recurrent | {"network.memory": 0}, "below 0.9")
CASES["sac-pole"] = (POLE, RECURRENT["sac"] | {"steps": 300_000}, 0.9)


def rounded(mean: float) -> str:
    return f"{mean:.2f}" if abs(mean) < 10 else f"{mean:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="|".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="tune on others")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON with dotted keys")
    options = parser.parse_args()

    print_header("Case", "Target", "Mean", "Each seed")
    for name in options.cases:
        target, settings, goal = CASES[name]
        scores = []
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                train(target, Path(folder), settings | options.settings | {"seed": seed})
                scores.append(score(Path(folder), episodes=options.episodes)["mean_return"])
        each = "; ".join(map(rounded, scores))
        print_row([name, goal, rounded(statistics.mean(scores)), each])


if __name__ == "__main__":
    main()
