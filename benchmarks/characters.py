"""Motion imitation. Set CLIPS to a folder with DeepMimic's and CMU's clips."""

import os
import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from harness import measure, print_header, print_row, steady_rate, train

import canter

MIMIC = "canter/Mimic-v0"
WALK, RUN = "humanoid3d_walk.txt", "humanoid3d_run.txt"
STARTS = 32
ENOUGH = 0.95, 0.07
"""A run ends at the first evaluation with this success and link error, or at its budget."""


def perform(act: Callable[[np.ndarray], Any], clip: str | None, seed: int) -> tuple[float, ...]:
    """The success, the mean link error and the mean seconds, over evenly spread start frames."""
    successes, errors = 0, []
    with closing(gymnasium.make(MIMIC, clips=clip)) as env:
        for start in range(STARTS):
            (observation, info), flags = env.reset(seed=seed + start), [False]
            while not any(flags):
                observation, _, *flags, info = env.step(act(observation))
                errors.append(info["link_error"])
            successes += info["is_success"]
    return successes / STARTS, statistics.fmean(errors), len(errors) / STARTS / 30


def imitate(names: Sequence[str], budget: int, seeds: Sequence[int], out: Path) -> None:
    """The last score is from other start frames than those that ended the run."""
    print_header("Clip", "Seed", "Steps", "Success", "Link error", "No action")
    clips = [str(Path(os.environ["CLIPS"], name)) for name in names] or [None]
    out = Path(os.environ.get("KEEP", out), "+".join(names) or "generated")

    def watch(report: canter.Report) -> bool:
        if report.metrics.get("eval/success_rate", 0) < ENOUGH[0]:
            return True
        return any(perform(lambda x: report.agent.act(x)[0], x, 100)[1] > ENOUGH[1] for x in clips)

    for seed in seeds:
        given = {"evaluation": {"every": 200_000, "episodes": STARTS}}
        given |= {"env.kwargs.clips": clips} if names else {}
        agent = canter.train(MIMIC, None, budget, seed, out, given, watch, force=True)
        for clip in clips:
            success, error, _ = perform(lambda x: agent.act(x)[0], clip, 0)  # noqa: B023
            idle = "{0:.2f}, falling after {2:.1f} s".format(
                *perform(lambda x: np.zeros(28), clip, 0)
            )
            cells = f"{agent.provenance.step:,}", f"{success:.2f}", f"{100 * error:.1f} cm"
            print_row([Path(clip or "generated").name, seed, *cells, idle])


def walk(seeds: Sequence[int], out: Path) -> None:
    imitate([WALK], 2_000_000, seeds, out)


def run(seeds: Sequence[int], out: Path) -> None:
    imitate([RUN], 4_000_000, seeds[:1], out)


def captured(seeds: Sequence[int], out: Path) -> None:
    imitate(["cmu_12_01_walk.bvh"], 3_000_000, seeds[:1], out)


def generated(seeds: Sequence[int], out: Path) -> None:
    imitate([], 2_000_000, seeds[:1], out)


def both(seeds: Sequence[int], out: Path) -> None:
    imitate([WALK, RUN], 8_000_000, seeds[:1], out)


def cores(seeds: Sequence[int], out: Path) -> None:
    """It needs Linux, to pin the process."""
    print_header("Seed", "Steps a second on one core", "On two", "Ratio")
    everywhere = sorted(os.sched_getaffinity(0))
    for seed in seeds:
        rates = []
        for count in (1, 2):
            os.sched_setaffinity(0, everywhere[:count])
            settings = {"seed": seed, "steps": 100_000, "env.count": 128, "evaluation.every": 0}
            rows = train(MIMIC, out, settings)[1]
            rates.append(steady_rate(rows, 20_000))
        print_row([seed, *(f"{rate:,.0f}" for rate in rates), f"{rates[1] / rates[0]:.2f}"])
    os.sched_setaffinity(0, everywhere)


if __name__ == "__main__":
    measure(__doc__, walk, run, captured, generated, both, cores)
