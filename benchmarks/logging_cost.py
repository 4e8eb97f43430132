"""What each kind of logging costs PPO's steady rate on HalfCheetah-v5.

Each repeat trains once for each case and once without any, in an order that rotates. A case's cost
is the median of its ratios to the plain run of the same repeat. The `noise` case is a second plain
run, whose cost shows how far the others can be trusted. The trackers write to a temporary folder.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness import CANTER, print_header, print_row, read_metrics, run, steady_rate


class Case(NamedTuple):
    flags: tuple[str, ...] = ()
    keeps_info: bool = False


WRAPPER = f"{Path(__file__).resolve().with_name('info_wrapper.py')}:Info"
PLAIN = "none"
CASES = {
    PLAIN: Case(),
    "noise": Case(),
    "info": Case(keeps_info=True),
    "wandb": Case(("--track", "wandb")),
    "mlflow": Case(("--track", "mlflow")),
}


class Timing(NamedTuple):
    rate: float
    """Steps a second, after the first fifth of the run."""
    seconds: float
    """The whole process, with the client's start and its last uploads."""


def keep_trackers_in(folder: Path) -> None:
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        del os.environ[name]
    os.environ |= {"WANDB_MODE": "offline", "WANDB_DATA_DIR": str(folder)}
    os.chdir(folder)  # Both clients' default stores are in the working folder.


def timed(case: Case, steps: int, out: Path) -> Timing:
    flags = "--algo=ppo", f"--steps={steps}", "--set=evaluation.every=0", f"--out={out}"
    wrappers = json.dumps([{"id": WRAPPER, "kwargs": {"kept": case.keeps_info}}])
    command = [*CANTER, "train", "HalfCheetah-v5", f"--set=env.wrappers={wrappers}", *flags]
    seconds, rows = run([*command, *case.flags]).seconds, read_metrics(out)
    if any("info/x_position" in row for row in rows) != case.keeps_info:
        raise SystemExit(f"{out} is wrong about logging info, so its timing means nothing.")
    return Timing(steady_rate(rows, steps // 5), seconds)


def check_something_arrived(names: list[str], folder: Path) -> None:
    """A tracker that fails would cost nothing, and the run would still succeed."""
    agents = {"wandb": "artifacts/staging/*", "mlflow": "mlruns/*/*/artifacts/agent.safetensors"}
    for name in agents.keys() & names:
        if not any(folder.glob(agents[name])):
            raise SystemExit(f"{name} got no agent, so its timings mean nothing.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    others = [name for name in CASES if name != PLAIN]
    parser.add_argument("cases", nargs="*", default=others, metavar="|".join(others))
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    names = [PLAIN, *options.cases]
    timings: dict[str, list[Timing]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as temporary:
        keep_trackers_in(folder := Path(temporary))
        for name in names:  # This fills the compile cache, and creates MLflow's tables.
            timed(CASES[name], 20_000, folder / f"first-{name}")
        check_something_arrived(names, folder)
        for repeat in range(options.repeats):
            first = repeat % len(names)
            for name in names[first:] + names[:first]:
                timings[name].append(timed(CASES[name], options.steps, folder / f"{name}-{repeat}"))
        os.chdir(folder.parent)
    print_header("Logging", "Steps a second", "Cost", "In each repeat", "Whole process, s")
    for name, own in timings.items():
        costs = [1 - x.rate / plain.rate for x, plain in zip(own, timings[PLAIN], strict=True)]
        rate, seconds = map(statistics.median, zip(*own, strict=True))
        each = ", ".join(f"{cost:.1%}" for cost in costs)
        print_row([name, f"{rate:,.0f}", f"{statistics.median(costs):.1%}", each, f"{seconds:.1f}"])


if __name__ == "__main__":
    main()
