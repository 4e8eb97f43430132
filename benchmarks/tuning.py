"""What `canter tune` finds, judged on seeds that the search never saw, and a trial's overhead.

python benchmarks/tuning.py [swimmer] [others] [overhead] [--keep DIR]
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from harness import CANTER, print_header, print_row, run, score

SEEDS, EPISODES = 3, 50
OTHERS = (("LunarLander-v3", "ppo"), ("Hopper-v5", "ppo"))
OVERHEAD_TRIALS = 20


def tune(task: str, algo: str, out: Path, *flags: object) -> tuple[dict, float]:
    """Return the search's record, and the seconds of its whole process. The cache starts cold."""
    command = [*CANTER, "tune", task, "--algo", algo, *flags, "--out", out]
    finished = run(command, cache=out.with_name(f"{out.name}-cache"))
    print(finished.output, file=sys.stderr, flush=True)
    return json.loads((out / "search.json").read_text()), finished.seconds


def fresh_scores(out: Path, *arguments: object) -> list[float]:
    """Train seeds 0 to 2, which no search uses, and score each one's result."""
    run([*CANTER, "train", *arguments, "--seeds", SEEDS, "--out", out])
    return [score(out / f"seed-{n}", episodes=EPISODES)["mean_return"] for n in range(SEEDS)]


def search_and_judge(task: str, algo: str, time: str, folder: Path) -> list[object]:
    search, seconds = tune(task, algo, folder / task, "--time", time)
    winner, steps = search["verdict"]["winner"]["name"], search["plan"]["learners"][algo]["steps"]
    own = usual = fresh_scores(folder / f"{task}-winner", folder / task / "best.yaml")
    if winner != "defaults":
        usual = fresh_scores(folder / f"{task}-defaults", task, "--algo", algo, "--steps", steps)
    scores = [
        f"{statistics.fmean(x):.1f} ({'; '.join(f'{y:.1f}' for y in x)})" for x in (own, usual)
    ]
    return [task, time, f"{seconds:.0f}", len(search["trials"]), f"{steps:,}", winner, *scores]


def print_searches(rows: list[list[object]]) -> None:
    print_header("Task", "--time", "Seconds", "Trials", "Steps", "Winner", "Its score", "Defaults")
    for row in rows:
        print_row(row)


def swimmer(folder: Path, time: str | None) -> None:
    print_searches([search_and_judge("Swimmer-v5", "ppo", time or "30m", folder)])


def others(folder: Path, time: str | None) -> None:
    print_searches([search_and_judge(task, algo, time or "4m", folder) for task, algo in OTHERS])


def overhead(folder: Path, time: str | None) -> None:
    """Time trials that do almost no work, so that all of a trial's time bounds its overhead.

    That time runs from one trial's start to the next one's, in a single worker. It includes the
    sampler, the storage, building the environments, one update and one evaluation.
    """
    print_header("Learner", "First trial (s)", "Median of the others", "Longest of the others")
    for algo, steps in (("ppo", 1024), ("sac", 1056)):
        flags = "--steps", steps, "--trials", OVERHEAD_TRIALS, "--workers", 1, "--seeds", 2
        flags += "--set", "evaluation.episodes=1", "--set", "evaluation.max_steps=100"
        trials = tune("Swimmer-v5", algo, folder / f"overhead-{algo}", *flags)[0]["trials"]
        first, *rest = (b["started"] - a["started"] for a, b in itertools.pairwise(trials))
        print_row([algo, f"{first:.2f}", f"{statistics.median(rest):.2f}", f"{max(rest):.2f}"])


def main() -> None:
    parts = {each.__name__: each for each in (swimmer, others, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--keep", type=Path, help="a new folder for the searches and the runs")
    parser.add_argument("--time", help="for each search, in place of its usual time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            parts[part](options.keep or Path(scratch), options.time)


if __name__ == "__main__":
    main()
