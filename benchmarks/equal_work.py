"""Steps a second at equal work: the same environment, network, batch and gradient steps."""

import argparse
import dataclasses
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

from harness import Finished, print_header, print_row, run_peer, steady_rate, train
from works import WORKS, Work

PEERS = {"SB3": "stable_baselines3", "sb3-contrib": "sb3_contrib", "SBX": "sbx"}


def measure_canter(work: Work, scratch: Path) -> tuple[float, Finished, dict[str, float]]:
    """The rate, the process, and each phase's share of the steady state."""
    settings = {"env.count": work.envs, "evaluation.every": 0}
    settings |= work.canter | {"steps": work.steps["Canter"]}
    finished, rows = train(work.env, scratch / "run", settings, cache=scratch / "cache")
    first, last = next(row for row in rows if row["step"] >= work.after), rows[-1]
    shares = {
        phase: (last[f"time/{phase}"] - first[f"time/{phase}"])
        / (last["seconds"] - first["seconds"])
        for phase in ("environment", "acting", "updating")
    }
    return steady_rate(rows, work.after), finished, shares


def measure_peer(work: Work, name: str, setup: dict[str, Any], scratch: Path) -> Finished:
    job = {"library": PEERS[name], "env": work.env, "envs": work.envs}
    job |= work.peer | {"seed": 0, "after": work.after, "steps": work.steps[name]}
    return run_peer(job | setup, cache=scratch / "cache")


def best_setup(work: Work, name: str, scratch: Path) -> dict[str, Any]:
    """The peer's fastest thread count and vector type. SBX leaves its threads to XLA."""
    threads = (1,) if name == "SBX" else (1, 2)
    vectors = ("loop", "processes") if work.envs > 1 else ("loop",)
    setups = [{"threads": t, "vector": v} for t, v in itertools.product(threads, vectors)]
    if len(setups) == 1:
        return setups[0]
    return max(setups, key=lambda setup: measure_peer(work, name, setup, scratch).result["rate"])


def compare(label: str, work: Work, rounds: int, scratch: Path) -> None:
    setups = {name: best_setup(work, name, scratch) for name in work.steps if name in PEERS}
    rates: dict[str, list[float]] = {name: [] for name in work.steps}
    processes: dict[str, list[Finished]] = {name: [] for name in work.steps}
    for _ in range(rounds):
        rate, finished, shares = measure_canter(work, scratch)
        rates["Canter"].append(rate)
        processes["Canter"].append(finished)
        for name, setup in setups.items():
            processes[name].append(measure_peer(work, name, setup, scratch))
            rates[name].append(processes[name][-1].result["rate"])
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["Canter"], own, strict=True)]
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        first, last = processes[name][0], processes[name][-1]
        print_row([
            label,
            name,
            f"{statistics.median(own):,.0f}",
            "" if name == "Canter" else f"{statistics.median(ratios):.2f} ({each})",
            f"{work.steps[name]:,} steps: {first.seconds:.0f} s, then {last.seconds:.0f} s",
            f"{last.peak_bytes / 1e6:.0f}",
            setups.get(name) or ", ".join(f"{k} {share:.0%}" for k, share in shares.items()),
        ])  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS), metavar="|".join(WORKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--peer-device", default="cpu", help="Canter takes JAX's default")
    parser.add_argument("--longer", type=int, default=1, help="times as many steps")
    options = parser.parse_args()
    print_header(
        "Work", "Library", "Steps/s", "Canter's lead", "First and last process", "Peak MB", "Notes"
    )
    for label in options.works:
        work, names = WORKS[label], ("Canter", *options.peers)
        steps = {
            name: options.longer * count for name, count in work.steps.items() if name in names
        }
        work = dataclasses.replace(
            work, steps=steps, peer=work.peer | {"device": options.peer_device}
        )
        with tempfile.TemporaryDirectory() as scratch:
            compare(label, work, options.rounds, Path(scratch))


if __name__ == "__main__":
    main()
