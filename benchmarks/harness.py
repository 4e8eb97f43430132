"""What the benchmark programs share: running a contender as a process of its own, and tables."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
PEER_PYTHON = os.environ.get("PEER_PYTHON", str(HERE.parent / ".peers" / "bin" / "python"))
CANTER = [sys.executable, "-m", "canter"]


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_bytes: int
    """The largest resident size of the process, or of one of its children."""

    @property
    def result(self) -> dict[str, Any]:
        """The JSON object on the last line of its output."""
        return json.loads(self.output.splitlines()[-1])


def run(
    command: Sequence[Any], *, cache: Path | None = None, stop_after: float | None = None
) -> Finished:
    """Run a command to its end, with JAX's compile cache in `cache` if that is given.

    If it lasts for `stop_after` seconds, it gets a Ctrl-C.
    """
    # On the path, this folder's own environments can be named as `module:id`.
    paths = [str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if cache:
        env["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors, env=env)
        timer = threading.Timer(stop_after or 0, os.kill, (process.pid, signal.SIGINT))
        if stop_after:
            timer.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            timer.cancel()
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        was_stopped = stop_after and process.returncode == 128 + signal.SIGINT
        if process.returncode and not was_stopped:
            raise SystemExit(f"{command} failed:\n{errors.read()}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Finished(output.read(), seconds, usage.ru_maxrss * unit)


def run_peer(job: dict[str, Any], *, cache: Path | None = None) -> Finished:
    if not Path(PEER_PYTHON).exists():
        raise SystemExit("The peers are not installed. Run `make peers`, or set PEER_PYTHON.")
    return run([PEER_PYTHON, HERE / "peer.py", json.dumps(job)], cache=cache)


def train(
    target: Any, out: Path, settings: dict[str, Any], *, cache: Path | None = None
) -> tuple[Finished, list[dict[str, Any]]]:
    """`canter train` with dotted `settings`, and the rows of metrics that it wrote."""
    flags = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    finished = run([*CANTER, "train", target, "--out", out, "--force", *flags], cache=cache)
    return finished, read_metrics(out)


def read_metrics(out: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def score(out: Path, *flags: str, episodes: int = 100) -> dict[str, Any]:
    return run([*CANTER, "eval", out, "--episodes", episodes, "--json", *flags]).result


def steady_rate(rows: Sequence[dict[str, Any]], after: int) -> float:
    """Steps a second, from the first row at or past step `after` to the last."""
    first = next(row for row in rows if row["step"] >= after)
    return (rows[-1]["step"] - first["step"]) / (rows[-1]["seconds"] - first["seconds"])


def commit() -> str:
    """The commit of the Canter that the runs import, with `+` if its source has been edited."""
    git = ["git", "-C", Path(importlib.util.find_spec("canter").origin).parent]
    try:
        name = run([*git, "rev-parse", "--short", "HEAD"]).output.strip()
        edits = run([*git, "--no-optional-locks", "status", "--porcelain", "."]).output
    except (OSError, SystemExit):  # There is no git, or no repository.
        return "unknown"
    return name + "+" * bool(edits)


def table_row(cells: Iterable[Any]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def print_row(cells: Iterable[Any]) -> None:
    print(table_row(cells), flush=True)


def print_header(*names: str) -> None:
    print_row(names)
    print_row("---" for _ in names)


def measure(description: str, *measures: Callable[[Sequence[int], Path], None]) -> None:
    """Run those that the command line names, each with the seeds and a path to train into."""
    parts = {each.__name__: each for each in measures}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="tune on others")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options.seeds, Path(folder, "out"))
