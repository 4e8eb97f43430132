"""Assembles the report's HTML page."""

from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib as mpl
import numpy as np

from canter.agent.agent import Agent
from canter.report.charts import STYLE, ReportFigure, chart
from canter.report.curves import estimate
from canter.report.document import ReportDocument, check_page_name
from canter.report.groups import SeedGroup, differences, grouped
from canter.report.histories import RunHistory, read_histories
from canter.report.pictures import pictures
from canter.report.search import read_searches, search_html
from canter.runs.metrics import CUT_SHORT_METRICS
from canter.training.counters import PHASES
from canter.training.diagnosis.checks import findings, time_shares

_SCORES = (
    *("eval/mean_return", "eval/success_rate", "episode/return", "episode/success_rate"),
    *("eval/estimated_return", "eval/logged_return"),
)
_TOTALS = ("step", "seconds", "updates", "episodes", "faults")
_UNCHARTED = (*_TOTALS, "eval/faults", "eval/cut", "eval/reward_threshold")
_INFO = "From the environment's info"
_MOST_CHARTS = 60
"""The most charts in one section, since a game may report any number of statistics."""


class ChartSection(NamedTuple):
    """A titled group of charts, with the names of any metrics that it had no room for."""

    title: str
    charts: list[ReportFigure]
    left_out: Sequence[str] = ()


def write_report(runs: Sequence[Path], out: Path) -> None:
    """Write the report on `runs` to the HTML file `out`."""
    check_page_name(out)
    ReportDocument(page_html(runs)).save(out)


def page_html(runs: Sequence[Path | Agent]) -> str:
    """The report on `runs`, as the text of an HTML page."""
    if searches := read_searches(runs):
        return search_html(searches)
    groups = grouped(read_histories(runs))
    with mpl.rc_context(STYLE):
        sections = {x.title: x for x in _sections(groups) if x.charts}
        galleries = [(run, pictures(run)) for run in (group.runs[0] for group in groups)]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        groups=groups,
        scores={name: [_score(group, name) for group in groups] for name in _scores(groups)},
        findings=[
            (run, found) for group in groups for run in group.runs if (found := findings(run))
        ],
        sections=sections,
        galleries=[(run, shown) for run, shown in galleries if shown],
        phases=PHASES,
        time_shares=time_shares,
        differences=differences(groups),
    )


def _present(groups: Sequence[SeedGroup], names: Sequence[str] = ()) -> list[str]:
    found = {name for group in groups for run in group.runs for name in run.metrics}
    return [name for name in names or sorted(found) if name in found]


def _scores(groups: Sequence[SeedGroup]) -> list[str]:
    """The metrics that the runs are judged by: any that they chose, and the usual ones."""
    chosen = (str(run.settings.get("evaluation.metric")) for x in groups for run in x.runs)
    return _present(groups, list(dict.fromkeys([*chosen, *_SCORES])))


def _sections(groups: Sequence[SeedGroup]) -> Iterator[ChartSection]:
    learning = _present(groups, (*_scores(groups), "self_play/rating"))
    curves = [chart(groups, name, x) for name in learning for x in ("steps", "seconds")]
    yield ChartSection("Learning", curves)
    rest: dict[str, list[str]] = {x: [] for x in (_INFO, "Curriculum", "Losses", "Other metrics")}
    for name in _present(groups):
        if name not in (*learning, *_UNCHARTED, *(f"time/{phase}" for phase in PHASES)):
            rest[_section_of(name)].append(name)
    rest[_INFO].sort(key=lambda name: name.removeprefix("eval/"))  # Side by side with training's.
    for title, names in rest.items():
        yield ChartSection(
            title, [chart(groups, x) for x in names[:_MOST_CHARTS]], names[_MOST_CHARTS:]
        )


def _section_of(name: str) -> str:
    if name.startswith(("info/", "eval/info/")):
        return _INFO
    if name.startswith("curriculum/"):
        return "Curriculum"
    return "Losses" if "loss" in name else "Other metrics"


def _score(group: SeedGroup, name: str) -> str:
    """Format the metric `name` for a group of seeds, as a cell of the score table.

    A run's value is its last evaluation, or for a training metric the mean of the last tenth. For
    several seeds, the text has the interquartile mean and its 95% interval.
    """
    each = [run.metrics[name] for run in group.runs if name in run.metrics]
    values = np.array([x.values[-1] if name.startswith("eval/") else x.recent_mean for x in each])
    note = " (cut short)" if any(_is_cut_short(run, name) for run in group.runs) else ""
    if len(values) < 2:
        return f"{values[0]:.4g}{note}" if len(values) else "-"
    return "{:.4g} ({:.4g} to {:.4g})".format(*estimate(values)) + note


def _is_cut_short(run: RunHistory, name: str) -> bool:
    """Whether the latest value of the score `name` counts episodes that were cut or had a fault."""
    marks = CUT_SHORT_METRICS.get(name.partition("/")[0], ())
    if name not in run.metrics:
        return False
    step = run.metrics[name].steps[-1]
    found = (run.metrics[mark] for mark in marks if mark in run.metrics)
    return any(each.steps[-1] == step and each.values[-1] > 0 for each in found)
