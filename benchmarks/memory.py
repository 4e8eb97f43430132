"""What a full replay costs, and whether a long run slows down or grows."""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import print_header, print_row, steady_rate, train

ENV, PIXELS = "HalfCheetah-v5", "pixels:Pixels-v0"
RAW_BYTES = 4 * (17 + 6 + 1) + 1
"""One step: an observation, an action and a reward as float32, and a byte of flags."""

# Few updates: enough to read the replay throughout, and few enough to fill it in minutes.
SAC = {"learner": {"kind": "sac", "updates_per_step": 0.002, "rollout": 32}, "env.count": 16}
LENGTHS = {
    "ppo": ({}, 40_960),
    "sac": ({"learner": {"kind": "sac", "updates_per_step": 0.05}, "replay.size": 10_000}, 12_800),
}


def replay(scratch: Path) -> None:
    """Peak memory, checkpoints included, against the same run with a tiny replay."""
    common = SAC | {"evaluation.every": 0, "checkpoint.every": 250_000}
    peaks = []
    for size, steps in ((1000, 20_000), (1_000_000, 1_010_000)):
        settings = common | {"replay.size": size}
        train(ENV, scratch / "run", settings | {"steps": 2000}, cache=scratch / "cache")
        finished, _ = train(
            ENV, scratch / "run", settings | {"steps": steps}, cache=scratch / "cache"
        )
        peaks.append(finished.peak_bytes)
    added, raw = peaks[1] - peaks[0], 1_000_000 * RAW_BYTES
    print(f"A full replay: {added / 1e6:.0f} MB, {added / raw:.2f} times its {raw / 1e6:.0f} MB.\n")


def images(scratch: Path) -> None:
    """The whole process's peak, with a replay of stacked 84x84 frames that has filled."""
    settings = {
        "learner": {"kind": "dqn", "updates_per_step": 0.001, "batch": 32},
        "env": {"count": 8, "frame_stack": 4},
        "evaluation.every": 0,
        "steps": 102_000,
    }
    peaks = []
    for size in (1000, 100_000):
        settings["replay.size"] = size
        short = settings | {"steps": 3000}
        train(PIXELS, scratch / "run", short, cache=scratch / "cache")
        run = settings if size > 1000 else short
        peaks.append(train(PIXELS, scratch / "run", run, cache=scratch / "cache")[0].peak_bytes)
    added = peaks[1] - peaks[0]
    print(f"100k frames: {added / 1e6:.0f} MB, in a process of {peaks[1] / 1e6:.0f} MB.\n")


def length(scratch: Path) -> None:
    print_header("Learner", "Steps", "Steps/s", "Ten times as long", "Peak MB", "Ten times as long")
    for kind, (settings, steps) in LENGTHS.items():
        settings = settings | {"evaluation.every": 0, "checkpoint.every": steps // 2}
        train(ENV, scratch / "run", settings | {"steps": 2000}, cache=scratch / "cache")
        # Short runs on both sides of the long one, so that a drift in the machine's speed cancels.
        rates, peaks = [], []
        for total in (steps, steps, 10 * steps, steps, steps):
            finished, rows = train(
                ENV, scratch / "run", settings | {"steps": total}, cache=scratch / "cache"
            )
            rates.append(steady_rate(rows, after=4000))
            peaks.append(finished.peak_bytes / 1e6)
        long_rate, long_peak = rates.pop(2), peaks.pop(2)
        figures = statistics.mean(rates), long_rate, statistics.mean(peaks), long_peak
        print_row([kind, f"{steps:,}", *(f"{figure:,.0f}" for figure in figures)])


if __name__ == "__main__":
    parts = {"replay": replay, "images": images, "length": length}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
