"""Atari in a fixed time: Canter with its defaults, and SB3's PPO with RL Zoo's settings.

Each process is stopped when the time is up. Its agent then plays new games, which are not timed.
"""

import argparse
import tempfile
from pathlib import Path

from harness import CANTER, print_header, print_row, read_metrics, run, run_peer, score
from zoo_settings import ATARI_PPO

EPISODES = 20


def measure_canter(game: str, seed: int, options: argparse.Namespace, scratch: Path) -> list[str]:
    """The table's cells for one run, from an empty compile cache."""
    command = [*CANTER, "train", game, "--seed", seed, "--out", out := scratch / "run"]
    command += ["--steps", options.steps] if options.steps else []
    finished = run(command, cache=scratch / "cache", stop_after=60 * options.minutes)
    rows = read_metrics(out)
    # A run's own clock leaves out its start, so each evaluation is timed from the process's end.
    lateness = finished.seconds - rows[-1]["seconds"]
    evaluations = [
        f"{row['eval/mean_return']:.1f} at {(row['seconds'] + lateness) / 60:.1f}"
        for row in rows
        if "eval/mean_return" in row
    ]
    final = score(out, "--latest", episodes=EPISODES)["mean_return"]
    cells = f"{finished.seconds / 60:.1f}", f"{rows[-1]['step']:,}", f"{final:.1f}"
    return [*cells, "; ".join(evaluations)]


def measure_sb3(game: str, seed: int, options: argparse.Namespace, scratch: Path) -> list[str]:
    job = ATARI_PPO | {"library": "stable_baselines3", "env": game, "seed": seed}
    job |= {"threads": 2, "vector": options.vector, "episodes": EPISODES}
    result = run_peer(job | {"seconds": 60 * options.minutes}).result
    return [f"{options.minutes:.1f}", f"{result['steps']:,}", f"{result['score']:.1f}", ""]


def main() -> None:
    sides = {"canter": measure_canter, "sb3": measure_sb3}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=["ALE/Pong-v5", "ALE/Breakout-v5"])
    parser.add_argument("--sides", nargs="+", choices=sides, default=list(sides))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], help="tune on others")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--steps", help="Canter's budget, in place of its default")
    parser.add_argument("--vector", choices=["loop", "processes"], default="loop", help="SB3's")
    options = parser.parse_args()
    print_header("Game", "Side", "Seed", "Minutes", "Steps", "Score", "Evaluations, at minutes")
    for game in options.games:
        for side in options.sides:
            for seed in options.seeds:
                with tempfile.TemporaryDirectory() as scratch:
                    print_row([game, side, seed, *sides[side](game, seed, options, Path(scratch))])


if __name__ == "__main__":
    main()
