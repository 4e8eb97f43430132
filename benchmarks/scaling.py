"""Several seeds and several processes. It needs Linux, Open MPI and the `gymnax` extra."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from harness import (
    CANTER,
    HERE,
    PEER_PYTHON,
    measure,
    print_header,
    print_row,
    run,
    steady_rate,
    train,
)

GYMNAX = ["CartPole-v1", "--set=env.backend=gymnax", "--steps=1M", "--force"]
SEEDS = 8
MPI = ["mpirun", "--allow-run-as-root", "--use-hwthread-cpus", "--bind-to", "hwthread"]
MPI += ["--mca", "oob_tcp_if_include", "lo"]

# Rejax's defaults, with normalisers.
EQUAL_STEPS = 128 * 64 * 64
REJAX = {
    "env": "CartPole-v1",
    "total_timesteps": EQUAL_STEPS,
    "agent_kwargs": {"activation": "tanh"},
    "normalize_observations": True,
    "normalize_rewards": True,
}
EQUAL = {
    "env": {"backend": "gymnax", "count": 64},
    "steps": EQUAL_STEPS,
    "learner": {"rollout": 64, "batch": 256, "epochs": 8, "learning_rate": 3e-4, "entropy": 0.01},
    "network": {"hidden": [64, 64], "activation": "tanh"},
    "evaluation.every": 0,
}


def together(seeds: Sequence[int], out: Path) -> None:
    """Whole processes with the default settings. Each side starts from an empty compile cache."""
    command = [*CANTER, "train", *GYMNAX]
    one = run([*command, "--seeds", SEEDS, "--out", out / "all"], cache=out / "cache").seconds
    each = [
        run([*command, "--seed", seed, "--out", out / "own"], cache=out / "other").seconds
        for seed in range(SEEDS)
    ]
    runs = json.loads((out / "all/summary.json").read_text())["runs"].values()
    print_header("Seconds together", "One after another", "Share", "Scores")
    scores = "; ".join(f"{run['score']:.0f}" for run in runs)
    print_row([f"{one:.1f}", f"{sum(each):.1f}", f"{one / sum(each):.2f}", scores])


def rejax(seeds: Sequence[int], out: Path) -> None:
    print_header("Canter's steps a second", "Rejax's", "Lead")
    for seed in seeds:
        ours = steady_rate(train("CartPole-v1", out, EQUAL | {"seed": seed})[1], 8192)
        theirs = run([PEER_PYTHON, HERE / "peer_rejax.py", json.dumps(REJAX)]).result["rate"]
        print_row([f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"])


def communication(seeds: Sequence[int], out: Path) -> None:
    """Each rank has one core and the same work, so what a second one adds is their messages."""
    print_header(
        "Layers", "Batch of each rank", "Microseconds a gradient step, alone", "With two", "Added"
    )
    for width, batch in ((64, 256), (256, 2048)):
        costs = [[_step_cost(out, ranks, width, batch, seed) for ranks in (1, 2)] for seed in seeds]
        alone, paired = map(statistics.median, zip(*costs, strict=True))
        print_row(
            [f"{width}x{width}", batch, *(f"{x:,.0f}" for x in (alone, paired, paired - alone))]
        )


def _step_cost(out: Path, ranks: int, width: int, batch: int, seed: int) -> float:
    """With its share of collecting."""
    settings = {"env.count": 64 * ranks, "learner.batch": batch * ranks, "seed": seed}
    settings |= {"network.hidden": [width, width], "steps": 24 * 64 * 64 * ranks}
    flags = [f"--set={key}={json.dumps(value)}" for key, value in (EQUAL | settings).items()]
    command = [*CANTER, "train", "CartPole-v1", *flags, "--distributed", "--force", "--out", out]
    run([*MPI, "-n", ranks, *command])
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    seconds, updates = (rows[-1][name] - rows[2][name] for name in ("seconds", "updates"))
    return 1e6 * seconds / updates


if __name__ == "__main__":
    measure(__doc__, together, rejax, communication)
