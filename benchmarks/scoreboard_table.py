"""Turns the scoreboard's results into the tables of docs/scoreboard.md."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import table_row
from scoreboard_rows import FLASH_SAC, SEEDS, Row

START, END = "<!-- scoreboard: start -->", "<!-- scoreboard: end -->"
RANDOM_PLAY = 0.1
"""A seed whose share is below this has ended at random play."""


@dataclass(frozen=True)
class Result:
    """One finished run: a line of scoreboard.jsonl."""

    row: str
    seed: int
    steps: int
    score: float
    random: float
    """The score of uniformly random actions."""
    seconds: float
    """The time in the training loop, over all resumes."""
    commit: str
    """The commit from which the run began."""


def results_of(row: Row, results: Sequence[Result]) -> dict[int, Result]:
    """The row's results by seed, without any that were trained with another budget."""
    return {x.seed: x for x in results if (x.row, x.steps) == (row.name, row.steps)}


def share(row: Row, result: Result) -> float:
    """How far a score is on the way from random play, which is 0, to the reference, which is 1."""
    return (result.score - result.random) / (row.reference.score - result.random)


def write_page(page: Path, rows: Sequence[Row], results: Sequence[Result]) -> None:
    """Replace what lies between the page's two markers."""
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, has_markers, after = rest.partition(END)
    if not has_markers:
        raise SystemExit(f"{page} has no place for the tables. Add the lines {START} and {END}.")
    page.write_text(f"{before}{START}\n\n{tables(rows, results)}\n\n{END}{after}", encoding="utf-8")


def tables(rows: Sequence[Row], results: Sequence[Result]) -> str:
    """The summary, the tuning rows and the set-aside rows, as Markdown."""
    sections = ["## Summary", _table(("Figure", "Value"), _summary(rows, results))]
    header = (
        *("Task", "Learner", "Steps", "Seeds " + "; ".join(map(str, SEEDS)), "Mean", "Target"),
        *("Random", "Reference", "Share", "Source", "Seconds", "Commit"),
    )
    for title, set_aside in (("## Tuning rows", False), ("## Set-aside rows", True)):
        lines = [
            _cells(row, results_of(row, results)) for row in rows if row.set_aside == set_aside
        ]
        sections += [title, _table(header, lines)]
    return "\n\n".join(sections)


def _summary(rows: Sequence[Row], results: Sequence[Result]) -> list[tuple[str, str]]:
    runs = {row.name: list(results_of(row, results).values()) for row in rows}

    def mean_share(row: Row) -> float:
        return statistics.fmean(share(row, each) for each in runs[row.name])

    def fraction(row: Row) -> float:
        return statistics.fmean(each.score for each in runs[row.name]) / row.reference.score

    def progress(group: Sequence[Row]) -> str:
        done, total = sum(len(runs[row.name]) for row in group), len(group) * len(SEEDS)
        return "" if done == total else f" (only {done} of {total} runs)"

    tuning, set_aside = ([row for row in rows if row.set_aside == x] for x in (False, True))
    sac = [row for row in rows if row.reference.source == FLASH_SAC]
    lines = []
    for label, group, measure, combine in (
        # One of these references is so low that its row would decide a mean.
        ("Median share of the tuning rows", tuning, mean_share, statistics.median),
        ("Mean share of the set-aside rows", set_aside, mean_share, statistics.fmean),
        ("SAC's mean fraction of FlashSAC's scores", sac, fraction, statistics.fmean),
        ("SAC's lowest fraction of FlashSAC's scores", sac, fraction, min),
    ):
        values = [measure(row) for row in group if runs[row.name]]
        lines.append((label, f"{combine(values):.0%}{progress(group)}" if values else "not run"))
    unlearned = [
        f"{row.name} seed {each.seed}"
        for row in rows
        for each in runs[row.name]
        if share(row, each) < RANDOM_PLAY
    ]
    verdict = (", ".join(unlearned) or "none") + progress(rows) if any(runs.values()) else "not run"
    return [*lines, ("Seeds that ended at random play", verdict)]


def _cells(row: Row, by_seed: dict[int, Result]) -> list[str]:
    reference, runs = row.reference, list(by_seed.values())
    task = [row.task, row.learner.upper(), _steps(row.steps)]
    target, source = "" if row.target is None else _number(row.target), reference.source
    if reference.steps:
        source += f", {_steps(reference.steps)}, {reference.version}"
    if not runs:
        return [*task, "not run", "", target, "", _number(reference.score), "", source, "", ""]
    mean = statistics.fmean(each.score for each in runs)
    if row.target is not None and len(runs) == len(SEEDS):
        target += ", met" if mean >= row.target else ", missed"
    return [
        *task,
        "; ".join(_number(by_seed[seed].score) if seed in by_seed else "not run" for seed in SEEDS),
        _number(mean),
        target,
        _number(statistics.fmean(each.random for each in runs)),
        _number(reference.score),
        f"{statistics.fmean(share(row, each) for each in runs):.0%}",
        source,
        f"{statistics.fmean(each.seconds for each in runs):,.0f}",
        ", ".join(dict.fromkeys(each.commit for each in runs)),
    ]


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(map(table_row, [header, ["---"] * len(header), *lines]))


def _number(score: float) -> str:
    decimals = 3 if abs(score) <= 1 else 1 if abs(score) < 1000 else 0
    return f"{score:,.{decimals}f}"


def _steps(steps: int) -> str:
    return f"{steps / 1e6:g}M" if steps >= 1e6 else f"{steps / 1e3:g}k"
