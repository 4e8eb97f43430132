"""Seconds from starting the process until an evaluation reaches 475 on CartPole-v1."""

import statistics
import tempfile
from pathlib import Path

from harness import CANTER, print_header, print_row, run, run_peer, train

# RL Zoo's settings, evaluated as often and over as many episodes as Canter is at first.
ZOO = {
    "library": "stable_baselines3",
    "algo": "PPO",
    "env": "CartPole-v1",
    "envs": 8,
    "vector": "loop",
    "threads": 1,
    "steps": 100_000,
    "threshold": 475,
    "every": 8192,
    "episodes": 10,
    "schedules": ["learning_rate", "clip_range"],
    "arguments": {
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "ent_coef": 0.0,
        "learning_rate": 1e-3,
        "clip_range": 0.2,
    },
}


def main() -> None:
    print_header("Seed", "Canter, cold", "Canter, warm", "Steps", "Score", "SB3", "Steps", "Ratio")
    ratios = []
    for seed in (1, 2, 3):
        with tempfile.TemporaryDirectory() as name:
            out, cache = Path(name, "run"), Path(name, "cache")
            cold, _ = train("CartPole-v1", out, {"seed": seed}, cache=cache)
            warm, rows = train("CartPole-v1", out, {"seed": seed}, cache=cache)
            score = run([*CANTER, "eval", out, "--json"]).result["mean_return"]
        peer = run_peer(ZOO | {"seed": seed})
        if min(rows[-1]["eval/mean_return"], peer.result["score"]) < ZOO["threshold"]:
            raise SystemExit(f"With seed {seed}, one of the two never reached the threshold.")
        ratios.append(peer.seconds / warm.seconds)
        ours = [f"{cold.seconds:.1f} s", f"{warm.seconds:.1f} s", rows[-1]["step"], f"{score:.0f}"]
        print_row([seed, *ours, f"{peer.seconds:.1f} s", peer.result["steps"], f"{ratios[-1]:.2f}"])
    print(f"\nMedian ratio: {statistics.median(ratios):.2f}")
    print(f"canter --help: {run([*CANTER, '--help']).seconds:.2f} s")


if __name__ == "__main__":
    main()
