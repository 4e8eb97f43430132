"""PPO on a Brax task and a MuJoCo Playground task: scores, and the rate beside Brax's own PPO.

`equal_work` trains with Canter's defaults. It then gives Brax the same number of environments,
layers, batch, epochs and steps.
"""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import harness

from canter.runs.yaml_files import read_yaml

STEPS = {"brax:inverted_pendulum": 300_000, "playground:CartpoleBalance": 3_000_000}
"""Both tasks pay at most 1,000 in an episode."""


def run_brax(task: str, seed: int, **settings: Any) -> harness.Finished:
    """Brax is one of Canter's extras, so it runs on this same Python."""
    job = json.dumps({"task": task, "seed": seed, "entropy_cost": 0.01} | settings)
    return harness.run([sys.executable, harness.HERE / "peer_brax.py", job])


def as_braxs(config: dict[str, Any]) -> dict[str, Any]:
    """Brax's arguments for the work of a Canter run. Its batches count whole trajectories."""
    learner, count = config["learner"], config["env"]["count"]
    return {
        "num_timesteps": config["steps"],
        "num_envs": count,
        "unroll_length": learner["rollout"],
        "batch_size": learner["batch"] // learner["rollout"],
        "num_minibatches": count * learner["rollout"] // learner["batch"],
        "num_updates_per_batch": learner["epochs"],
        "learning_rate": learner["learning_rate"],
        "discounting": config["rewards"]["extrinsic"]["gamma"],
        "hidden": config["network"]["hidden"],
        "num_evals": 5,
    }


def equal_work(seeds: Sequence[int], out: Path) -> None:
    harness.print_header(
        "Task", "Seed", "Canter's result", "Its latest agent", "Brax's latest",
        "Canter's steps/s", "Brax's", "Ratio", "Canter's process, s", "Brax's",
    )  # fmt: skip
    for task, steps in STEPS.items():
        ratios = []
        for seed in seeds:
            settings = {"steps": steps, "seed": seed}
            ours, rows = harness.train(task, out, settings, cache=out.with_name(f"cache{seed}"))
            # Brax's rate leaves its evaluations out too.
            rows = [x | {"seconds": x["seconds"] - x["time/evaluating"]} for x in rows]
            rate = harness.steady_rate(rows, steps // 4)
            scores = [
                harness.score(out, *x, episodes=20)["mean_return"] for x in ([], ["--latest"])
            ]
            theirs = run_brax(task, seed, **as_braxs(read_yaml(out / "config.yaml")[0]))
            peer = theirs.result
            ratios.append(rate / peer["rate"])
            figures = *scores, peer["score"], rate, peer["rate"]
            times = f"{ours.seconds:.0f}", f"{theirs.seconds:.0f}"
            harness.print_row(
                [task, seed, *(f"{x:,.0f}" for x in figures), f"{ratios[-1]:.2f}", *times]
            )
        harness.print_row([task, "median", *[""] * 5, f"{statistics.median(ratios):.2f}", "", ""])


if __name__ == "__main__":
    harness.measure(__doc__, equal_work)
