"""Steps a second at equal work: the same environment, network, batch and gradient steps."""

import argparse
import itertools
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Finished, print_header, print_row, run_peer, steady_rate, train

PEERS = {"SB3": "stable_baselines3", "SBX": "sbx"}


@dataclass(frozen=True)
class Work:
    env: str
    algo: str
    envs: int
    canter: dict[str, Any]
    peer: dict[str, Any]
    after: int
    """Steps that are left out of the rate, as they hold compilation and warm-up."""
    steps: dict[str, int]
    """For each contender, enough for some seconds of steady state."""


def ppo(env: str, canter_steps: int) -> Work:
    network = {"net_arch": {"pi": [64, 64], "vf": [64, 64]}}
    return Work(
        env,
        "ppo",
        envs=8,
        canter={
            "learner": {"rollout": 256, "batch": 64, "epochs": 10, "learning_rate": 3e-4},
            "network": {"hidden": [64, 64], "activation": "tanh"},
        },
        peer={"n_steps": 256, "batch_size": 64, "n_epochs": 10, "policy_kwargs": network},
        after=4096,
        steps={"Canter": canter_steps, "SB3": 16_384, "SBX": 24_576},
    )


WORKS = {
    "ppo-cartpole": ppo("CartPole-v1", 122_880),
    "ppo-halfcheetah": ppo("HalfCheetah-v5", 61_440),
    "sac-halfcheetah": Work(
        "HalfCheetah-v5",
        "sac",
        envs=1,
        canter={
            "learner": {"batch": 256, "warmup": 100, "updates_per_step": 1, "policy_delay": 1},
            "network": {"hidden": [256, 256], "activation": "relu"},
            "metrics": {"every": 128},
        },
        peer={"batch_size": 256, "learning_starts": 100, "policy_kwargs": {"net_arch": [256, 256]}},
        after=256,
        steps={"Canter": 1280, "SB3": 704, "SBX": 896},
    ),
}


def measure_canter(work: Work, scratch: Path) -> tuple[float, Finished, dict[str, float]]:
    """The rate, the process, and each phase's share of the steady state."""
    settings = {"learner.kind": work.algo, "env.count": work.envs, "evaluation.every": 0}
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
    job = {"library": PEERS[name], "algo": work.algo, "env": work.env, "envs": work.envs}
    job |= {"seed": 0, "after": work.after, "steps": work.steps[name], "arguments": work.peer}
    return run_peer(job | setup, cache=scratch / "cache")


def best_setup(work: Work, name: str, scratch: Path) -> dict[str, Any]:
    """The peer's fastest thread count and vector type. SBX leaves its threads to XLA."""
    threads = (1, 2) if name == "SB3" else (1,)
    vectors = ("loop", "processes") if work.envs > 1 else ("loop",)
    setups = [{"threads": t, "vector": v} for t, v in itertools.product(threads, vectors)]
    if len(setups) == 1:
        return setups[0]
    return max(setups, key=lambda setup: measure_peer(work, name, setup, scratch).result["rate"])


def compare(label: str, work: Work, rounds: int, scratch: Path) -> None:
    setups = {name: best_setup(work, name, scratch) for name in PEERS}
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
    options = parser.parse_args()
    print_header(
        "Work", "Library", "Steps/s", "Canter's lead", "First and last process", "Peak MB", "Notes"
    )
    for label in options.works:
        with tempfile.TemporaryDirectory() as scratch:
            compare(label, WORKS[label], options.rounds, Path(scratch))


if __name__ == "__main__":
    main()
