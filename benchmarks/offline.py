"""Learning from logged data: IQL against cloning and d3rlpy, the estimate, and going online.

It needs the `demos`, `mujoco` and `box2d` extras. Datasets and runs are kept in `--keep`, so each
part reuses what the earlier ones have made.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from harness import (
    CANTER,
    HERE,
    PEER_PYTHON,
    print_header,
    print_row,
    read_metrics,
    run,
    score,
    steady_rate,
    train,
)
from scipy import stats

import canter
from canter.demos.finding import read_recording
from canter.experience.demonstrations import DemoSettings


class Task(NamedTuple):
    """`half` and `expert` are the steps of the two runs that make the data."""

    algo: str
    half: int
    expert: int
    expert_flags: tuple[str, ...]
    online: int


TASKS = {
    "Hopper-v5": Task("sac", 35_000, 100_000, ("--episodes=50", "--sample"), 60_000),
    "HalfCheetah-v5": Task("sac", 25_000, 100_000, ("--episodes=50", "--sample"), 30_000),
    "LunarLander-v3": Task("dqn", 130_000, 200_000, ("--episodes=100",), 100_000),
}
RANKED = [
    ("iql", "8k"),
    ("iql", "32k"),
    ("iql", "128k"),
    ("iql", "2M"),
    ("bc", "32k"),
    ("bc", "1M"),
]
EPISODES, PEER_UPDATES, TIMED_UPDATES, BATCH, GAMMA = 20, 39_062, 2048, 256, 0.99
ONE_THREAD = {"threads": 1}


def listed(values: list[float], digits: int = 0) -> str:
    return "; ".join(f"{value:,.{digits}f}" for value in values)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.seeds, self.envs, self.kept = options.seeds, options.envs, options.keep

    def scores(self) -> None:
        print_header("Task", "Data", "Cloning", "IQL", "Means")
        for env in self.envs:
            for data in ("replay", "expert"):
                cloned, learned = (
                    [self._score(self._offline(env, data, kind, seed)) for seed in self.seeds]
                    for kind in ("bc", "iql")
                )
                means = [statistics.fmean(each) for each in (cloned, learned)]
                print_row([env, data, listed(cloned), listed(learned), listed(means)])

    def peer(self) -> None:
        print_header("Task", "d3rlpy, from the replay")
        for env in self.envs:
            jobs = (
                {"seed": seed, "updates": PEER_UPDATES, "episodes": EPISODES} for seed in self.seeds
            )
            print_row(
                [env, listed([self._peer(env, job | ONE_THREAD)["mean_return"] for job in jobs])]
            )

    def speed(self) -> None:
        """At d3rlpy's sizes: two Q-networks, a value network and a policy, each 256x256."""
        print_header("Task", "Canter", "d3rlpy on 1 thread", "On 2 threads", "Times its better")
        sizes = {"network": {"hidden": [256, 256], "critic": {"hidden": [256, 256]}}}
        settings = sizes | {
            "steps": TIMED_UPDATES * BATCH,
            "metrics.every": 8192,
            "evaluation.every": 0,
        }
        for env in (env for env in self.envs if TASKS[env].algo == "sac"):
            ours, theirs = [], []
            for seed in self.seeds:
                _, rows = train(
                    self._data(env, "replay"), self.kept / "timed", settings | {"seed": seed}
                )
                ours.append(steady_rate(rows, TIMED_UPDATES * BATCH // 5) / BATCH)
                job = {"seed": seed, "updates": TIMED_UPDATES // 4, "episodes": 0}
                theirs.append(
                    [self._peer(env, job | {"threads": n})["updates_per_second"] for n in (1, 2)]
                )
            ratio = statistics.median(a / max(b) for a, b in zip(ours, theirs, strict=True))
            print_row([env, listed(ours), *map(listed, zip(*theirs, strict=True)), f"{ratio:.1f}"])

    def ranking(self) -> None:
        """Six policies are trained on the replay with no environment, and only then played."""
        print_header("Task", "Seed", "True discounted returns", "Estimates", "Rank correlation")
        held_out = {
            "learner.held_out": 0.2,
            "learner.held_out_part": "random",
            "evaluation.every": "1000M",
        }
        for env in self.envs:
            for seed in self.seeds:
                agents = [
                    canter.train(
                        self._data(env, "replay"),
                        kind,
                        steps,
                        seed,
                        settings=held_out | ONE_THREAD,
                        progress=False,
                    )
                    for kind, steps in RANKED
                ]
                true = [discounted_return(agent, env) for agent in agents]
                estimates = [agent.history[-1]["eval/estimated_return"] for agent in agents]
                correlation = stats.spearmanr(true, estimates).statistic
                print_row([env, seed, listed(true), listed(estimates), f"{correlation:.2f}"])

    def online(self) -> None:
        print_header("Task", "Seed", "Offline", "Lowest evaluation", "Result", "Each evaluation")
        for env in self.envs:
            for seed in self.seeds:
                start, out = (
                    self._offline(env, "replay", "iql", seed),
                    self.kept / f"{env}-online-{seed}",
                )
                steps = TASKS[env].online
                settings = {
                    "warm_start": str(start),
                    "seed": seed,
                    "steps": steps,
                    "evaluation.every": steps // 10,
                }
                train(env, out, settings | ONE_THREAD)
                curve = [
                    x["eval/mean_return"] for x in read_metrics(out) if "eval/mean_return" in x
                ]
                figures = self._score(start), min(curve), self._score(out)
                print_row([env, seed, *(f"{x:,.0f}" for x in figures), listed(curve)])

    def _data(self, env: str, data: str) -> Path:
        """The `replay` of a half-trained run, or the episodes of an `expert`."""
        task, folder = TASKS[env], self.kept / f"{env}-{data}"
        if not folder.exists():
            maker, is_replay = self.kept / f"{env}-{data}-run", data == "replay"
            steps = task.half if is_replay else task.expert
            train(env, maker, {"learner.kind": task.algo, "steps": steps} | ONE_THREAD)
            flags = ("--replay",) if is_replay else task.expert_flags
            run([*CANTER, "record", maker, "--out", folder, *flags])
        return folder

    def _offline(self, env: str, data: str, kind: str, seed: int) -> Path:
        """A run on all of the data. It is not evaluated, so its result is its latest agent."""
        out = self.kept / f"{env}-{data}-{kind}-{seed}"
        if not (out / "agent.safetensors").exists():
            settings = {
                "learner": {"kind": kind, "held_out": 0},
                "env.id": env,
                "evaluation.every": 0,
            }
            train(self._data(env, data), out, settings | {"seed": seed} | ONE_THREAD)
        return out

    def _score(self, out: Path) -> float:
        return score(out, episodes=EPISODES)["mean_return"]

    def _peer(self, env: str, job: dict[str, Any]) -> dict[str, float]:
        logged = read_recording(DemoSettings(demos=str(self._data(env, "replay"))))
        rows, file = np.flatnonzero(~logged.last), self.kept / f"{env}.npz"
        np.savez(
            file,
            observations=logged.observation["observation"][rows].astype("f"),
            actions=logged.action["action"][rows + 1],
            rewards=logged.reward[rows + 1],
            terminals=logged.terminal[rows + 1],
            timeouts=(logged.last & ~logged.terminal)[rows + 1],
        )
        job = job | {"data": str(file), "env": env}
        return run([PEER_PYTHON, HERE / "peer_d3rlpy.py", json.dumps(job)]).result


def discounted_return(agent: canter.Agent, name: str) -> float:
    env, total = gymnasium.make(name), 0.0
    for seed in range(EPISODES):
        observation, weight, is_over = env.reset(seed=seed)[0], 1.0, False
        while not is_over and weight > 1e-3:
            observation, reward, terminated, truncated, _ = env.step(agent.act(observation)[0])
            total, weight, is_over = (
                total + weight * reward,
                weight * GAMMA,
                terminated or truncated,
            )
    return total / EPISODES


if __name__ == "__main__":
    parts = ["scores", "peer", "speed", "ranking", "online"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, metavar="|".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="tune on others")
    parser.add_argument("--envs", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--keep", type=Path, required=True, help="a folder for datasets and runs")
    arguments = parser.parse_args()
    arguments.keep.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        getattr(Bench(arguments), part)()
