"""Train the default settings on public tasks, and write the tables of docs/scoreboard.md.

Run the same command again to go on from where it stopped.
"""

import argparse
import dataclasses
import fnmatch
import json
import os
import queue
import shutil
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import harness
import psutil
from scoreboard_rows import ROWS, SEEDS, Row
from scoreboard_table import Result, results_of, share, write_page

ROOT = harness.HERE.parent


@dataclass(frozen=True)
class Scoreboard:
    """The files of a scoreboard: its results, its run folders and its page."""

    results_file: Path = ROOT / "benchmarks/scoreboard.jsonl"
    runs: Path = ROOT / "runs/scoreboard"
    page: Path = ROOT / "docs/scoreboard.md"

    def results(self) -> list[Result]:
        lines = self.results_file.read_text().splitlines() if self.results_file.exists() else []
        return [Result(**json.loads(line)) for line in lines if line]

    def add(self, result: Result) -> None:
        with self.results_file.open("a") as file:
            file.write(_line(result))

    def discard(self, rows: Sequence[Row]) -> None:
        """Delete every seed's result and run folder, for each of `rows`."""
        names = {row.name for row in rows}
        # The folders go first: one that outlived its result would be scored again as it is.
        for name in names:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.runs / name)
        kept = [result for result in self.results() if result.row not in names]
        self.results_file.write_text("".join(map(_line, kept)))

    def pending(self, rows: Sequence[Row], seeds: Sequence[int]) -> list[tuple[Row, int]]:
        """The runs that have no result, with every row's first seed before any row's second."""
        results = self.results()
        runs = ((row, seed) for seed in sorted(set(seeds)) for row in rows)
        return [(row, seed) for row, seed in runs if seed not in results_of(row, results)]

    def finish(self, row: Row, seed: int) -> Result:
        """Train one run, from its checkpoint if it has begun, and score it."""
        out = self.runs / row.name / f"{row.steps}-steps-seed-{seed}"
        # A resumed run keeps the defaults that it began with, so it keeps that commit too.
        commit_file = out.with_suffix(".commit")
        if (out / "config.yaml").exists() and commit_file.exists():
            harness.run([*harness.CANTER, "resume", out])
        else:
            shutil.rmtree(out, ignore_errors=True)
            out.parent.mkdir(parents=True, exist_ok=True)
            commit_file.write_text(harness.commit())
            harness.train(row.env, out, row.settings(seed))
        last = harness.read_metrics(out)[-1]
        if last["step"] < row.steps:
            raise SystemExit(f"it stopped at step {last['step']:,} of {row.steps:,}.")
        score = harness.score(out, episodes=row.episodes)[row.metric]
        score, random = round(score, 4), round(self._random_score(row), 4)
        seconds, commit = round(last["seconds"], 1), commit_file.read_text()
        return Result(row.name, seed, row.steps, score, random, seconds, commit)

    def write_page(self) -> None:
        write_page(self.page, list(ROWS.values()), self.results())

    def _random_score(self, row: Row) -> float:
        if earlier := list(results_of(row, self.results()).values()):
            return earlier[0].random
        program = harness.HERE / "scoreboard_rows.py"
        return harness.run([sys.executable, program, row.name]).result["random"]


def _line(result: Result) -> str:
    return json.dumps(dataclasses.asdict(result)) + "\n"


def run_all(
    board: Scoreboard, runs: Sequence[tuple[Row, int]], jobs: int, stop: threading.Event
) -> list[str]:
    """Finish `runs`, `jobs` at a time, until `stop` is set. Returns the names of the failed."""
    waiting: queue.SimpleQueue[tuple[Row, int]] = queue.SimpleQueue()
    for run in runs:
        waiting.put(run)
    failed, writing = [], threading.Lock()

    def work(number: int) -> None:
        _pin(number)
        while not stop.is_set():
            try:
                row, seed = waiting.get_nowait()
            except queue.Empty:
                return
            name = f"{row.name} seed {seed}"
            print(f"{name}: training", flush=True)
            try:
                result = board.finish(row, seed)
            except (Exception, SystemExit) as error:  # The harness exits if a command fails.
                if not stop.is_set():
                    failed.append(name)
                    print(f"{name}: FAILED: {error}", flush=True)
                continue
            with writing:
                board.add(result)
                board.write_page()
            print(f"{name}: {result.score:g}, a share of {share(row, result):.0%}", flush=True)

    threads = [threading.Thread(target=work, args=[number]) for number in range(jobs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return failed


def _pin(number: int) -> None:
    """Keep this thread, and so the processes that it starts, on one core, if the system can."""
    with suppress(AttributeError, OSError):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[number % len(cores)]])


def stop_on_signals() -> threading.Event:
    """Return an event that Ctrl-C and SIGTERM set. Both also make the runs save and exit."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        stop.set()
        if number == signal.SIGTERM:  # The terminal sends Ctrl-C to the runs itself.
            for child in psutil.Process().children():
                with suppress(psutil.NoSuchProcess):
                    child.terminate()

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    return stop


def choose_rows(patterns: Sequence[str], *, set_aside: bool) -> list[Row]:
    """The rows whose names match, or all without `patterns`. Set-aside rows only if allowed."""
    allowed = [name for name, row in ROWS.items() if set_aside or not row.set_aside]
    chosen = []
    for pattern in patterns or ["*"]:
        if matches := fnmatch.filter(allowed, pattern):
            chosen += matches
        elif fnmatch.filter(ROWS, pattern):
            raise SystemExit(f"{pattern} is set aside. Once all tuning is over, add --set-aside.")
        else:
            raise SystemExit(f"No row is named {pattern}. Choose from: {', '.join(allowed)}.")
    return [ROWS[name] for name in dict.fromkeys(chosen)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help="such as ppo-Hopper-v5 or 'sac-*'; by default all")
    add("--seeds", nargs="+", type=int, choices=SEEDS, default=SEEDS, help="tune on others")
    add("--jobs", type=int, default=1, help="how many runs train at once, each on one core")
    add("--set-aside", action="store_true", help="allow the rows that tuning must not see")
    add("--discard", action="store_true", help="first delete all results and runs of these rows")
    add("--table", action="store_true", help="write the page, and train nothing")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs should be at least 1")
    board, rows = Scoreboard(), choose_rows(options.rows, set_aside=options.set_aside)
    if options.discard:
        board.discard(rows)
    board.write_page()
    if options.table:
        return
    for row in rows:
        if reason := row.why_skipped():
            print(f"{row.name}: skipped; {reason}", flush=True)
    runs = board.pending([row for row in rows if not row.why_skipped()], options.seeds)
    failed = run_all(board, runs, options.jobs, stop := stop_on_signals())
    if stop.is_set():
        raise SystemExit("Stopped. To go on, run the command again, without --discard.")
    if failed:
        raise SystemExit(f"These runs failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
