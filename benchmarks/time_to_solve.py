"""Seconds from starting a process until an evaluation reaches a score, for Canter and SB3.

Canter has its defaults, and SB3 has RL Zoo's settings for the task. Each side evaluates after the
first update that passes a multiple of the task's interval. Timings are kept in a file, so the
sides can be timed in separate calls: the summary takes the latest timing of each seed.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness import CANTER, HERE, Finished, commit, print_header, print_row, run, run_peer
from zoo_settings import ZOO_SETTINGS

SEEDS = (1, 2, 3)
COLD, WARM, SB3 = "Canter, cold", "Canter, warm", "SB3"


@dataclass(frozen=True)
class Task:
    """A score to reach, and the learner with which each side tries."""

    env: str
    threshold: float
    learner: str
    steps: int
    """Canter's budget, which its schedules span. SB3 has RL Zoo's."""
    every: int
    """Steps between evaluations."""
    episodes: int = 10
    peer_learner: str = "PPO"
    peer_every: int | None = None
    """Steps between SB3's evaluations, if its learner needs far fewer steps than Canter's."""
    peer_seeds: tuple[int, ...] = SEEDS
    peer_threads: int = 1
    """PyTorch's threads. A second one speeds up the MuJoCo tasks, and slows down Pendulum."""

    def job(self, side: str, seed: int) -> dict[str, Any]:
        """The job for `peer.py` if the side is SB3, and otherwise for `train_to_score.py`."""
        job = {name: getattr(self, name) for name in ("env", "threshold", "every", "episodes")}
        if side != SB3:
            return job | {"seed": seed, "algo": self.learner, "steps": self.steps}
        job |= {"seed": seed, "library": "stable_baselines3", "algo": self.peer_learner}
        job |= {
            "vector": "loop",
            "threads": self.peer_threads,
            "every": self.peer_every or self.every,
        }
        return job | ZOO_SETTINGS[self.env, self.peer_learner]


_MUJOCO: dict[str, Any] = {"every": 51_200, "peer_seeds": (1,), "peer_threads": 2}
TASKS = {
    "CartPole": Task("CartPole-v1", 475, "ppo", 100_000, every=8192),
    "Pendulum": Task(
        "Pendulum-v1", -200, "ppo", 50_000, 4096, episodes=20, peer_learner="SAC", peer_every=1000
    ),
    "LunarLander": Task("LunarLander-v3", 200, "ppo", 1_000_000, every=16_384),
    "Hopper": Task("Hopper-v5", 2400, "ppo", 1_000_000, **_MUJOCO),
    "HalfCheetah": Task("HalfCheetah-v5", 4800, "ppo", 1_000_000, **_MUJOCO),
}


@dataclass(frozen=True)
class Timing:
    """One process, which ended at the threshold or at its budget."""

    side: str
    job: dict[str, Any]
    seconds: float
    steps: int
    score: float
    """The mean return of the last evaluation."""
    commit: str

    @property
    def reached(self) -> bool:
        return self.score >= self.job["threshold"]

    def __str__(self) -> str:
        return f"{'' if self.reached else 'over '}{self.seconds:.1f} s"


@dataclass(frozen=True)
class Lead:
    """SB3's time over Canter's. It is only a bound if some run never reached the score."""

    ratio: float
    may_be_higher: bool
    may_be_lower: bool

    @classmethod
    def of(cls, ours: Sequence[Timing], theirs: Sequence[Timing]) -> "Lead":
        """The ratio of the geometric means over each side's seeds."""
        sides = theirs, ours
        above, below = (statistics.geometric_mean(x.seconds for x in side) for side in sides)
        return cls(above / below, *(not all(x.reached for x in side) for side in sides))

    @classmethod
    def geometric_mean(cls, leads: Sequence["Lead"]) -> "Lead":
        ratio = statistics.geometric_mean(x.ratio for x in leads)
        return cls(ratio, any(x.may_be_higher for x in leads), any(x.may_be_lower for x in leads))

    def __str__(self) -> str:
        if self.may_be_higher and self.may_be_lower:
            return f"unknown, as both sides missed a score ({self.ratio:.2f} as timed)"
        bound = "over " if self.may_be_higher else "under " if self.may_be_lower else ""
        return f"{bound}{self.ratio:.2f}"


def time_task(task: Task, options: argparse.Namespace) -> Iterator[Timing]:
    """Time the chosen sides and seeds, one process after another."""

    def timing(side: str, seed: int, finished: Finished) -> Timing:
        steps, score = finished.result["evaluated"], finished.result["score"]
        return Timing(side, task.job(side, seed), finished.seconds, steps, score, commit())

    if "canter" in options.sides:
        for seed in options.seeds or SEEDS:
            with tempfile.TemporaryDirectory() as cache:
                for side in (COLD, WARM):  # The first run fills the compile cache for the second.
                    job = json.dumps(task.job(side, seed))
                    command = [sys.executable, HERE / "train_to_score.py", job]
                    yield timing(side, seed, run(command, cache=Path(cache)))
    if "sb3" in options.sides:
        for seed in options.seeds or task.peer_seeds:
            yield timing(SB3, seed, run_peer(task.job(SB3, seed)))


def latest(timings: Sequence[Timing], task: Task, side: str) -> list[Timing]:
    """Each seed's last timing, without any that had another learner, budget or score."""
    same = [x for x in timings if x.side == side and x.job == task.job(side, x.job["seed"])]
    by_seed = {x.job["seed"]: x for x in same}
    return [by_seed[seed] for seed in sorted(by_seed)]


def summarise(timings: Sequence[Timing]) -> None:
    """Print a row for each task, and the geometric mean over the tasks that both sides have run."""
    print_header(
        *("Task", "Score", "Canter's learner", COLD, WARM, "SB3's learner", SB3),
        *("Lead, cold", "Lead, warm", "Commit"),
    )
    leads: dict[str, list[Lead]] = {COLD: [], WARM: []}
    for task in TASKS.values():
        sides = {side: latest(timings, task, side) for side in (COLD, WARM, SB3)}
        cold, warm, theirs = ("; ".join(map(str, each)) or "not run" for each in sides.values())
        ratios = ["", ""]
        if all(sides.values()):
            for side, so_far in leads.items():
                so_far.append(Lead.of(sides[side], sides[SB3]))
            ratios = [str(so_far[-1]) for so_far in leads.values()]
        ours = task.learner.upper(), cold, warm
        commits = ", ".join(dict.fromkeys(x.commit for x in sides[COLD] + sides[WARM]))
        print_row([task.env, task.threshold, *ours, task.peer_learner, theirs, *ratios, commits])
    print()
    for side, each in leads.items():
        if each:
            tasks = f"{len(each)} of {len(TASKS)} tasks"
            print(f"{side}: the lead's geometric mean over {tasks} is {Lead.geometric_mean(each)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("tasks", nargs="*", metavar="|".join(TASKS), help="by default all")
    both = ["canter", "sb3"]
    add("--sides", nargs="*", choices=both, default=both, help="with none, only summarise")
    add("--seeds", nargs="+", type=int, help="by default 1, 2 and 3, or 1 for SB3 on MuJoCo")
    add("--timings", type=Path, default=HERE.parent / "runs/time_to_solve.jsonl", metavar="FILE")
    options = parser.parse_args()
    if unknown := [name for name in options.tasks if name not in TASKS]:
        parser.error(f"no task is named {unknown[0]}; choose from {', '.join(TASKS)}")
    options.timings.parent.mkdir(parents=True, exist_ok=True)
    options.timings.touch()
    if options.sides:
        print_header("Task", "Side", "Seed", "Time", "Steps", "Last score")
    for name in options.tasks or TASKS:
        for timing in time_task(TASKS[name], options):
            with options.timings.open("a") as file:
                print(json.dumps(asdict(timing)), file=file)
            outcome = f"{timing.steps:,}", f"{timing.score:,.0f}"
            print_row([name, timing.side, timing.job["seed"], timing, *outcome])
    print()
    summarise([Timing(**json.loads(line)) for line in options.timings.read_text().splitlines()])
    print(f"canter --help: {run([*CANTER, '--help']).seconds:.2f} s")


if __name__ == "__main__":
    main()
