"""How long a table takes to load, and how much memory, from its file to the tape on the device.

    python benchmarks/tables.py [--rows 1M 3M 10M] [--observations 8] [--actions 2]

Each table has these numbers of observation and action columns, a reward, and the id of an episode
of 1,000 rows. In an interleaved table all episodes take turns, row by row. Raw bytes are four for
each cell. The memory is the process's peak, less what it held after loading a tiny table, which
imports the libraries. The files are written to a temporary folder, one at a time.
"""

import argparse
import itertools
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from harness import print_header, print_row, run

from canter.core.settings import parse_count

EPISODE_ROWS, PIECE_ROWS, MOST_RATIO = 1000, 250_000, 2
WRITERS = {"csv": pa.csv.CSVWriter, "parquet": pa.parquet.ParquetWriter}


def write_table(path: Path, rows: int, data: dict, *, interleaved: bool) -> None:
    names = [*data["observation"], *data["action"], data["reward"]]
    schema = pa.schema([*((name, pa.float32()) for name in names), (data["episode"], pa.int32())])
    rng = np.random.default_rng(0)
    with WRITERS[path.suffix[1:]](path, schema) as writer:
        for start in range(0, rows, PIECE_ROWS):
            row = np.arange(start, min(start + PIECE_ROWS, rows), dtype=np.int32)
            ids = row % (rows // EPISODE_ROWS) if interleaved else row // EPISODE_ROWS
            numbers = rng.standard_normal((len(names), len(row)), np.float32)
            writer.write_table(pa.table([*numbers, ids], schema=schema))


def load(path: str, data: dict) -> int:
    """Do what `canter train` does with a table before its first update. Returns the tape's rows."""
    import jax

    from canter.config.env_traits import EnvTraits
    from canter.config.layers import SettingLayers
    from canter.config.resolve import resolve
    from canter.training.build.demonstrations import fit_recordings, read_recordings
    from canter.training.build.environments import describe_dataset

    layers, traits = SettingLayers(), EnvTraits(is_dataset=True)
    layers.add({"learner.kind": "iql", "cloning.demos": path, "data": data}, "")
    recordings = read_recordings(settings := resolve(layers, traits))
    env_info = describe_dataset(settings, recordings["cloning"], traits).env_info
    demos = fit_recordings(recordings, settings, env_info).tapes["cloning"]
    return len(jax.block_until_ready(demos).tape.rows.first)


def measure_here(tiny: str, path: str, data: str) -> None:
    load(tiny, json.loads(data))
    before, began, cpu = (
        psutil.Process().memory_info().rss,
        time.perf_counter(),
        time.process_time(),
    )
    rows = load(path, json.loads(data))
    seconds = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu}
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(json.dumps({"rows": rows, "bytes": peak - before} | seconds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=parse_count, default=[10**6, 3 * 10**6, 10**7])
    parser.add_argument("--observations", type=int, default=8)
    parser.add_argument("--actions", type=int, default=2)
    parser.add_argument("--formats", nargs="+", choices=list(WRITERS), default=list(WRITERS))
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_here(*options.measure)
        return 0
    data = {
        "observation": [f"x{n}" for n in range(options.observations)],
        "action": [f"u{n}" for n in range(options.actions)],
        "reward": "reward",
        "episode": "episode",
    }
    print_header("Format", "Order", "Rows", "Seconds", "CPU seconds", "Peak MB", "Peak / raw")
    ratios = []
    for format, order, rows in itertools.product(
        options.formats, ("ordered", "interleaved"), options.rows
    ):
        with tempfile.TemporaryDirectory() as folder:
            tiny, path = (Path(folder, f"{name}.{format}") for name in ("tiny", "log"))
            for file, count in ((tiny, 2 * EPISODE_ROWS), (path, rows)):
                write_table(file, count, data, interleaved=order == "interleaved")
            found = run(
                [sys.executable, __file__, "--measure", tiny, path, json.dumps(data)]
            ).result
        assert found["rows"] == rows
        ratio = found["bytes"] / (4 * rows * (options.observations + options.actions + 2))
        ratios += [ratio] * (rows == max(options.rows))
        seconds = (f"{found[key]:.1f}" for key in ("seconds", "cpu"))
        print_row(
            [format, order, f"{rows:,}", *seconds, round(found["bytes"] / 1e6), f"{ratio:.2f}"]
        )
    return int(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
