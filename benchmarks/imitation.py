"""Learning from demonstrations and from curiosity. It needs the `demos` and `mujoco` extras."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from harness import CANTER, HERE, print_header, print_row, run, score, steady_rate, train

from canter.demos.finding import read_recording
from canter.experience.demonstrations import DemoSettings
from canter.experience.held_out import last_episodes
from canter.learners.settings import OfflineLearnerSettings

EXPERTS = {
    "CartPole-v1": {"steps": 50_000},
    "MountainCar-v0": {"steps": 300_000, "rewards.rnd": {}},
    "Hopper-v5": {"steps": 1_000_000},
}
GAIL = [
    ("CartPole-v1", {"steps": 100_000}),
    ("CartPole-v1", {"steps": 20_000, "learner.kind": "sac"}),
    ("MountainCar-v0", {"steps": 600_000, "rewards.gail.gamma": 0.95}),
    ("Hopper-v5", {"steps": 1_000_000}),
]
MAZE = HERE.parent / "examples/explore-maze.yaml"


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.seeds: Sequence[int] = options.seeds
        self.envs: Sequence[str] = options.envs
        self.unity: Path | None = options.unity
        self.kept, self.out = options.keep or scratch, scratch / "run"

    def cloning(self) -> None:
        print_header("Cloning", "Episodes", "Random", "Expert", "Each seed", "Share of the way")
        for env in self.envs:
            episodes = 50 if env == "Hopper-v5" else 10
            self._imitate(env, episodes, episodes, "cloning", {"learner.kind": "bc", "steps": "1M"})

    def gail(self) -> None:
        print_header("GAIL", "Learner", "Random", "Expert", "Each seed", "Share of the way")
        for env, settings in (case for case in GAIL if case[0] in self.envs):
            label = f"{settings.get('learner.kind', 'ppo')}, {settings['steps']:,} steps"
            self._imitate(
                env, label, 10, "rewards.gail", settings | {"rewards.extrinsic.weight": 0}
            )

    def exploration(self) -> None:
        """Of sampled actions: the maze has one start, so the most likely ones give one episode."""
        print_header("U maze", "Success for each seed")
        for stream in ("curiosity", "rnd", None):
            rates, file = [], self.out.with_name("maze.yaml")
            line = f"  {stream}:" if stream else "  # rnd:"
            file.write_text(MAZE.read_text().replace("  rnd:", line))
            for seed in self.seeds:
                train(file, self.out, {"seed": seed} | ({} if stream else {"steps": "5M"}))
                rates.append(score(self.out, "--sample")["success_rate"])
            print_row([stream or "neither", "; ".join(f"{rate:.2f}" for rate in rates)])

    def recordings(self) -> None:
        """The baseline is the action that is commonest in the held-out episodes themselves."""
        if not self.unity:
            raise SystemExit("Give --unity, a folder with the .demo files of ML-Agents' examples.")
        print_header("Recording", "Commonest action", "Held-out accuracy for each seed")
        for file in (self.unity / f"Expert{name}.demo" for name in ("PushBlock", "Hallway")):
            runs = ({"learner.kind": "bc", "seed": seed} for seed in self.seeds)
            finals = [train(file, self.out, settings)[1][-1] for settings in runs]
            each = "; ".join(f"{row['cloning/held_out_accuracy']:.2f}" for row in finals)
            print_row([file.name, f"{_commonest_share(file):.2f}", each])

    def cost(self) -> None:
        print_header("PPO, steps a second", "Alone", "With GAIL", "Share kept")
        for env in self.envs:
            plain = {"steps": 60_000, "evaluation.every": 0}
            both = plain, plain | {"rewards.gail.demos": str(self._demos(env, 10))}
            pairs = [
                [steady_rate(train(env, self.out, x)[1], 8000) for x in both] for _ in range(3)
            ]
            rates = (f"{statistics.median(side):,.0f}" for side in zip(*pairs, strict=True))
            print_row([env, *rates, f"{statistics.median(b / a for a, b in pairs):.2f}"])

    def loading(self) -> None:
        print_header("Format", "Steps", "Microseconds a step", "Ten times as many")
        sources = {"Minari": [self._demos("CartPole-v1", count) for count in (100, 1000)]}
        if self.unity:
            sources[".demo"] = [self._copies(count) for count in (2, 20)]
        for name, paths in sources.items():
            (steps, few), (_, many) = (min(_load(path) for _ in range(3)) for path in paths)
            print_row([name, f"{steps:,}", f"{few:.1f}", f"{many:.1f}"])

    def _imitate(self, env: str, label: Any, episodes: int, reader: str, settings: Any) -> None:
        demos, low, returns = self._demos(env, episodes), _random_return(env), []
        high = run([*CANTER, "inspect", demos, "--json"]).result["mean_return"]
        for seed in self.seeds:
            train(env, self.out, settings | {f"{reader}.demos": str(demos), "seed": seed})
            # Past the seeds of the recorded episodes.
            returns.append(score(self.out, "--seed", "1000", episodes=50)["mean_return"])
        shares = "; ".join(f"{(each - low) / (high - low):.2f}" for each in returns)
        each = "; ".join(f"{each:,.0f}" for each in returns)
        print_row([env, label, f"{low:,.0f}", f"{high:,.0f}", each, shares])

    def _demos(self, env: str, episodes: int) -> Path:
        expert, demos = self.kept / env, self.kept / f"{env}-{episodes}"
        if not expert.exists():
            train(env, expert, EXPERTS[env])
        if not demos.exists():
            run([*CANTER, "record", expert, "--best", "--episodes", episodes, "--out", demos])
        return demos

    def _copies(self, count: int) -> Path:
        (folder := self.out.with_name(f"copies-{count}")).mkdir()
        for number in range(count):
            (folder / f"{number}.demo").write_bytes(
                (self.unity / "ExpertHallway.demo").read_bytes()
            )
        return folder


def _random_return(name: str, episodes: int = 50) -> float:
    env, total = gymnasium.make(name), 0.0
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        flags = [False]
        while not any(flags):
            _, reward, *flags, _ = env.step(env.action_space.sample())
            total += reward
    return total / episodes


def _commonest_share(file: Path) -> float:
    recording = read_recording(DemoSettings(demos=str(file)))
    start = last_episodes(recording.first, OfflineLearnerSettings().held_out).held_from
    actions = recording.action["action"][start:][~recording.first[start:]]
    return np.bincount(actions).max() / len(actions)


def _load(path: Path) -> tuple[int, float]:
    began = time.perf_counter()
    steps = len(read_recording(DemoSettings(demos=str(path))).first)
    return steps, 1e6 * (time.perf_counter() - began) / steps


if __name__ == "__main__":
    parts = ["cloning", "gail", "exploration", "recordings", "cost", "loading"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, metavar="|".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="tune on others")
    parser.add_argument("--envs", nargs="+", default=list(EXPERTS), choices=list(EXPERTS))
    parser.add_argument("--unity", type=Path, help="a folder with ML-Agents' example .demo files")
    parser.add_argument("--keep", type=Path, help="a folder in which experts outlast this program")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            getattr(Bench(options, Path(folder)), part)()
