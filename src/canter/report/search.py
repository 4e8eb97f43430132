"""The report on searches: who won, how the trials went, and how each setting fared."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from canter.core.errors import UsageError
from canter.report.charts import STYLE, ReportFigure, as_svg
from canter.tuning import text
from canter.tuning.records import DEFAULTS, RunRecord, SearchRecord, Verdict, read_search
from canter.tuning.space import LEARNER, Choices, Range

_COLOURS = {"complete": "#0072b2", "pruned": "#aaaaaa", DEFAULTS: "#d55e00", "best": "#009e73"}
_LONGEST_LABEL = 14


def read_searches(paths: Sequence[object]) -> dict[Path, SearchRecord]:
    """Return the searches that `paths` name. Raises a `UsageError` if only some are searches."""
    searches = {x: search for x in paths if isinstance(x, Path) and (search := read_search(x))}
    if searches and (other := next((path for path in paths if path not in searches), None)):
        raise UsageError(
            f"{next(iter(searches))} is a search, and {other} is not. Make a report of each."
        )
    return searches


def search_html(searches: Mapping[Path, SearchRecord]) -> str:
    """The report on `searches`, by their folders, as the text of an HTML page."""
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    with mpl.rc_context(STYLE | {"text.parse_math": False}):
        shown = [
            (folder, search, _ranked(search), list(_overview(search)), list(_by_setting(search)))
            for folder, search in searches.items()
        ]
    return environment.get_template("search.html").render(shown=shown, text=text, colours=_COLOURS)


def _ranked(search: SearchRecord) -> list[RunRecord]:
    """The complete trials from best to worst, and then the others in their order."""
    sign = search.plan.sign
    return sorted(search.trials, key=lambda x: np.inf if x.score is None else -sign * x.score)


def _overview(search: SearchRecord) -> Iterator[ReportFigure]:
    if search.verdict and search.verdict.winner.scores:
        yield _finalists(search.verdict)
    if trials := [trial for trial in search.trials if _is_drawn(trial)]:
        yield _history(trials, search.plan.sign)
        yield _curves(trials)


def _finalists(verdict: Verdict) -> ReportFigure:
    figure, axes = _axes("")
    for place, each in enumerate(verdict.finalists):
        look = DEFAULTS if place == 0 else "best" if each == verdict.winner else "complete"
        spread = np.linspace(-0.15, 0.15, len(each.scores))
        axes.plot(place + spread, each.scores, "o", color=_COLOURS[look], markersize=4)
        axes.hlines(np.mean(each.scores), place - 0.3, place + 0.3, color=_COLOURS[look])
    axes.set_xticks(range(len(verdict.finalists)), [each.name for each in verdict.finalists])
    return ReportFigure("Finalists", as_svg(figure), "a dot for each fresh seed, and their mean")


def _history(trials: list[RunRecord], sign: int) -> ReportFigure:
    figure, axes = _axes("trial")
    _scatter(axes, [trial.number for trial in trials], trials)
    if complete := {x.number: x.score for x in trials if x.score is not None}:
        best = sign * np.maximum.accumulate(sign * np.array(list(complete.values())))
        axes.step(list(complete), best, where="post", color=_COLOURS["best"], linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return ReportFigure("Scores", as_svg(figure), "one seed each, and the best so far")


def _curves(trials: list[RunRecord]) -> ReportFigure:
    figure, axes = _axes("steps")
    for trial in trials:
        look: Any = {"linewidth": 1.6, "zorder": 3} if _is_defaults(trial) else {"linewidth": 0.6}
        axes.plot(*zip(*trial.curve, strict=True), ".-", color=_colour(trial), markersize=2, **look)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return ReportFigure("Evaluations", as_svg(figure), "a line for each trial")


def _by_setting(search: SearchRecord) -> Iterator[ReportFigure]:
    """A chart of the trials' scores against each searched setting."""
    drawn, learners = list(filter(_is_drawn, search.trials)), search.plan.learners
    if drawn and len(learners) > 1:
        kinds = [trial.changes[LEARNER] for trial in drawn]
        yield ReportFigure(LEARNER, _against(Choices(options=[*learners]), kinds, drawn))
    for kind, learner in learners.items():
        for key, values in learner.space.items():
            # A trial of the defaults changes nothing, so its place is in the plan, if anywhere.
            own = ((x, learner.starts[DEFAULTS] | x.changes) for x in drawn)
            points = [(x, at[key]) for x, at in own if at[LEARNER] == kind and key in at]
            if points:
                trials, places = zip(*points, strict=True)
                yield ReportFigure(key, _against(values, places, trials), kind)


def _against(values: Range | Choices, places: Sequence[Any], trials: Sequence[RunRecord]) -> str:
    figure, axes = _axes("")
    if isinstance(values, Choices):
        _scatter(axes, list(map(values.options.index, places)), trials)
        labels = [str(option)[:_LONGEST_LABEL] for option in values.options]
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    elif values.log:
        is_complement = values.log == "complement"
        _scatter(axes, [1 - place if is_complement else place for place in places], trials)
        axes.set_xscale("log")
        axes.xaxis.set_inverted(is_complement)
        label = FuncFormatter(lambda x, _: f"{1 - x if is_complement else x:g}")
        low, high = sorted(axes.get_xlim())
        axes.set_xticks(sorted({float(f"{x:.1g}") for x in np.geomspace(low, high, 9)[1::2]}))
        axes.xaxis.set_major_formatter(label)
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        _scatter(axes, places, trials)
    return as_svg(figure)


def _axes(label: str) -> tuple[Figure, Axes]:
    figure = Figure((4.4, 2.7))
    axes = figure.add_axes((0.15, 0.17, 0.82, 0.79), xlabel=label, axisbelow=True)
    axes.grid()
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return figure, axes


def _scatter(axes: Axes, places: Sequence[float], trials: Sequence[RunRecord]) -> None:
    """Draw each trial's score, or for a pruned one its last evaluation."""
    scores = np.array([trial.last_score for trial in trials])
    axes.scatter(places, scores, s=16, c=list(map(_colour, trials)), linewidths=0)


def _is_drawn(trial: RunRecord) -> bool:
    return trial.state in ("complete", "pruned")


def _is_defaults(trial: RunRecord) -> bool:
    return trial.name == DEFAULTS


def _colour(trial: RunRecord) -> str:
    return _COLOURS[DEFAULTS if _is_defaults(trial) else trial.state]
