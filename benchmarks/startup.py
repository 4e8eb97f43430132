"""The whole process of a small run, beside that of another commit of Canter.

The other commit's source is unpacked from git, and runs on the same libraries.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import CANTER, HERE, print_header, print_row, read_metrics, run


def unpack(commit: str, folder: Path) -> Path:
    """Put the source of `commit` in `folder`, and return the path to import it from."""
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=HERE.parent)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def cold_and_warm(source: Path, env: str, seed: int) -> tuple[float, float, int]:
    """The seconds with an empty compile cache and then with a full one, and the run's steps."""
    os.environ["PYTHONPATH"], seconds = str(source), []
    with tempfile.TemporaryDirectory() as scratch:
        for out in (Path(scratch, name) for name in ("cold", "warm")):
            command = [*CANTER, "train", env, "--seed", seed, "--out", out]
            seconds.append(run(command, cache=Path(scratch, "cache")).seconds)
        return seconds[0], seconds[1], read_metrics(out)[-1]["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the commit to compare with")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    options = parser.parse_args()
    print_header("Seed", "Steps: now, before", "Cold, s", "Share", "Warm, s", "Share")
    with tempfile.TemporaryDirectory() as folder:
        sources, shares = (HERE.parent / "src", unpack(options.commit, Path(folder))), []
        run([sys.executable, "-m", "compileall", *sources])  # As an install does.
        for seed in options.seeds:
            results = (cold_and_warm(source, options.env, seed) for source in sources)
            *times, steps = zip(*results, strict=True)
            shares.append([now / before for now, before in times])
            cells = [(f"{x:.2f}, {y:.2f}", f"{x / y:.0%}") for x, y in times]
            print_row([seed, "{:,}, {:,}".format(*steps), *cells[0], *cells[1]])
    cold, warm = map(statistics.median, zip(*shares, strict=True))
    print_row(["Median", "", "", f"{cold:.0%}", "", f"{warm:.0%}"])


if __name__ == "__main__":
    main()
