"""Final scores: the last policy's mean over evaluation episodes, for each of several seeds."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from harness import CANTER, HERE, print_header, print_row, run, train

EXAMPLES = HERE.parent / "examples"
CASES = {
    "ppo-lunarlander": ("LunarLander-v3", {"steps": 1_000_000}, 200),
    "ppo-hopper": ("Hopper-v5", {"steps": 1_000_000}, 2400),
    "sac-pendulum": ("Pendulum-v1", {"learner.kind": "sac", "steps": 20_000}, -180),
    "ppo-halfcheetah": (EXAMPLES / "ppo-halfcheetah.yaml", {}, 4500),
    "sac-halfcheetah": (EXAMPLES / "sac-halfcheetah.yaml", {}, 6000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="|".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="tune on others")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON with dotted keys")
    options = parser.parse_args()

    print_header("Case", "Target", "Mean", "Each seed", "Seconds a run")
    for name in options.cases:
        target, settings, goal = CASES[name]
        scores, seconds = [], []
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                finished, _ = train(
                    target, Path(folder), settings | options.settings | {"seed": seed}
                )
                scored = run([*CANTER, "eval", folder, "--episodes", options.episodes, "--json"])
            scores.append(scored.result["mean_return"])
            seconds.append(finished.seconds)
        each = ", ".join(f"{score:.0f}" for score in scores)
        print_row(
            [name, goal, f"{statistics.mean(scores):.0f}", each, f"{statistics.mean(seconds):.0f}"]
        )


if __name__ == "__main__":
    main()
