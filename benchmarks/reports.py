"""How a report's cost grows with its runs. It needs the `report` extra."""

import json
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from harness import CANTER, measure, print_header, print_row, run, train

ROWS, RUNS = 10_000, 10


def cost(seeds: Sequence[int], out: Path) -> None:
    """Whole processes. Each run has the metrics of a real one, with noise, in every row."""
    row, rng = train("CartPole-v1", out / "real", {"steps": 4000})[1][-1], np.random.default_rng(0)
    for number in range(RUNS):
        shutil.copytree(out / "real", copy := out / f"runs/{number}")
        config = copy / "config.yaml"  # Only distinct seeds form a group, which has a bootstrap.
        config.write_text(config.read_text().replace("\nseed: 0\n", f"\nseed: {number}\n"))
        rows = (
            {name: value * rng.lognormal() for name, value in row.items()}
            | {"step": n, "seconds": n}
            for n in range(ROWS)
        )
        (copy / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    print_header("Runs", "Seconds", "MB")
    for name, path in (("1", out / "runs/0"), (f"{RUNS} seeds", out / "runs")):
        command = [*CANTER, "report", path, "--out", page := out / "report.html"]
        seconds = statistics.median(run(command).seconds for _ in seeds)
        print_row([name, f"{seconds:.1f}", f"{page.stat().st_size / 1e6:.1f}"])


if __name__ == "__main__":
    measure(__doc__, cost)
