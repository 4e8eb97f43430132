"""Sparse rewards and many solutions. The Fetch parts need gymnasium-robotics and mujoco<3.12."""

import collections
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from harness import CANTER, HERE, measure, print_header, print_row, run, run_peer, score, train

import canter

EXAMPLES = HERE.parent / "examples"
REACH, PUSH = (f"gymnasium_robotics:Fetch{name}-v4" for name in ("Reach", "Push"))
STRATEGIES = ("none", "future", "final", "episode", "random", "cut", "model")
SOLVED = 0.9

# RL Zoo's settings for FetchReach, with SAC.
ZOO = {
    "library": "stable_baselines3",
    "algo": "SAC",
    "policy": "MultiInputPolicy",
    "env": REACH,
    "envs": 1,
    "vector": "loop",
    "threads": 1,
    "steps": 20_000,
    "hindsight": {"goal_selection_strategy": "future", "n_sampled_goal": 4},
    "threshold": SOLVED,
    "every": 500,
    "episodes": 20,
    "arguments": {
        "gamma": 0.95,
        "learning_rate": 1e-3,
        "learning_starts": 1000,
        "batch_size": 256,
        "policy_kwargs": {"net_arch": [64, 64]},
    },
}


def steps_to_solve(env: str, **arguments: Any) -> int | None:
    """The first evaluation with enough successes."""
    solved = []

    def watch(report: canter.Report) -> None:
        if report.metrics.get("eval/success_rate", 0) >= SOLVED:
            solved.append(report.step)
            report.stop()

    canter.train(env, callback=watch, **arguments)
    return solved[0] if solved else None


def reach(seeds: Sequence[int], out: Path) -> None:
    """The clock runs over the whole process, up to the first evaluation that succeeds."""
    print_header("Seed", "Success at 5k", "Steps to 0.9", "Seconds", "SB3's", "Seconds", "Ratio")
    evaluation = {"evaluation": {"every": ZOO["every"], "episodes": ZOO["episodes"]}}
    for seed in seeds:
        _, rows = train(REACH, out, evaluation | {"seed": seed, "steps": 5000})
        success = score(out)["success_rate"]
        steps = next(row["step"] for row in rows if row.get("eval/success_rate", 0) >= SOLVED)
        ours, _ = train(REACH, out, evaluation | {"seed": seed, "steps": steps})
        peer = run_peer(ZOO | {"seed": seed})
        theirs = f"{peer.result['steps']:,}", f"{peer.seconds:.1f}"
        ratio = f"{peer.seconds / ours.seconds:.2f}"
        print_row([seed, f"{success:.2f}", f"{steps:,}", f"{ours.seconds:.1f}", *theirs, ratio])


def push(seeds: Sequence[int], out: Path) -> None:
    """It ends at an evaluation that succeeds, and is then scored on other episodes."""
    settings = {"evaluation": {"every": 25_000, "episodes": 40}}
    steps = steps_to_solve(PUSH, steps=1_000_000, seed=seeds[0], out=out, settings=settings)
    print(f"FetchPush, seed {seeds[0]}: {score(out)['success_rate']} at step {steps or '1M'}.\n")


def strategies(seeds: Sequence[int], out: Path) -> None:
    print_header("Strategy", "Point", "FourRoom")
    for strategy in STRATEGIES:
        settings = {"hindsight.strategy": strategy, "evaluation": {"every": 256, "episodes": 100}}
        arguments = {"steps": 30_000, "settings": settings, "progress": False}
        cells = (
            [steps_to_solve(f"canter/{name}-v0", seed=seed, **arguments) for seed in seeds]
            for name in ("Point", "FourRoom")
        )
        print_row([strategy, *("; ".join(f"{n:,}" if n else "never" for n in x) for x in cells)])


def rooms(seeds: Sequence[int], out: Path) -> None:
    print_header("Seed", "FourRoom's success at 30k")
    for seed in seeds:
        train("canter/FourRoom-v0", out, {"seed": seed, "steps": 30_000})
        print_row([seed, score(out, episodes=500)["success_rate"]])


def multigoal(seeds: Sequence[int], out: Path) -> None:
    print_header("Seed", "Reach a goal", "Each goal")
    env = gymnasium.make("canter/MultiGoal-v0")
    for seed in seeds:
        train(EXAMPLES / "softq-multigoal.yaml", out, {"seed": seed})
        agent, reached = canter.load(out), collections.Counter()
        agent.seed(0)
        for episode in range(200):
            (observation, info), flags = env.reset(seed=episode), [False]
            while not any(flags):
                observation, _, *flags, info = env.step(
                    agent.act(observation, deterministic=False)[0]
                )
            reached[info["goal"]] += info["is_success"]
        shares = np.array([reached[goal] for goal in range(4)]) / 200
        print_row([seed, f"{shares.sum():.1%}", "; ".join(f"{share:.1%}" for share in shares)])


def composition(seeds: Sequence[int], out: Path) -> None:
    print_header("Seed", "Parent x", "Parent y", "Composed")
    for seed in seeds:
        for name, free in (("x", "y"), ("y", "x")):
            train(EXAMPLES / "lines.yaml", out / name, {"seed": seed, f"env.kwargs.{free}": None})
        run([*CANTER, "compose", out / "x", out / "y", "--out", out / "both", "--force"])
        point = "--set=env.kwargs={x: 2, y: -2}"
        print_row([seed, *(score(out / x, point)["success_rate"] for x in ("x", "y", "both"))])


def maze(seeds: Sequence[int], out: Path) -> None:
    """Of sampled actions: the maze has one start, so the most likely ones give one episode."""
    print_header("Seed", "Reverse curriculum", "Without")
    text = (EXAMPLES / "ppo-maze.yaml").read_text()
    out.mkdir(exist_ok=True)
    (plain := out / "plain.yaml").write_text(text.replace("\ncurriculum:", "\n# curriculum:"))
    for seed in seeds:
        rates = []
        for file in (EXAMPLES / "ppo-maze.yaml", plain):
            train(file, out / "run", {"seed": seed})
            rates.append(score(out / "run", "--sample")["success_rate"])
        print_row([seed, *rates])


def cost(seeds: Sequence[int], out: Path) -> None:
    """Microseconds for each update with the default learner, over a replay that has been filled."""
    print_header("Replay", "No hindsight", "Future", "Added")
    for size in (10_000, 1_000_000):
        times = collections.defaultdict(list)
        for seed in seeds:
            for strategy in ("none", "future"):
                settings = {"hindsight.strategy": strategy, "seed": seed, "evaluation.every": 0}
                settings |= {"learner.warmup": size, "replay.size": size, "steps": size + 6000}
                _, rows = train("canter/Point-v0", out, settings | {"checkpoint.every": 0})
                first = next(row for row in rows if row["updates"])
                seconds, updates = (rows[-1][x] - first[x] for x in ("seconds", "updates"))
                times[strategy].append(1e6 * seconds / updates)
        added = statistics.median(np.divide(times["future"], times["none"])) - 1
        print_row(
            [f"{size:,}", *(f"{statistics.median(x):,.0f}" for x in times.values()), f"{added:.0%}"]
        )


if __name__ == "__main__":
    measure(__doc__, reach, push, strategies, rooms, multigoal, composition, maze, cost)
