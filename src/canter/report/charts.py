"""Draws metrics as SVG charts. Titles are left to the page, so no chart holds a user's text."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from canter.report.curves import Band, band, thinned
from canter.report.groups import SeedGroup

STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "canter",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999",
    "grid.color": "#eee",
}


class ReportFigure(NamedTuple):
    """A chart, image or video on the page, with its caption."""

    title: str
    source: str
    """The content, as a `data:` URL."""
    note: str = ""
    is_wide: bool = False


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def as_svg(figure: Figure) -> str:
    """`figure` as the `data:` URL of an SVG image."""
    with io.BytesIO() as file, mpl.rc_context(STYLE):
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        return data_url("image/svg+xml", file.getvalue())


def chart(groups: Sequence[SeedGroup], metric: str, against: str = "steps") -> ReportFigure:
    """Plot `metric` for each group of seeds. `against` is the x axis: `steps` or `seconds`.

    A group with several seeds gets a faint line for each seed, and a line for their interquartile
    mean with its 95% interval.
    """
    figure = Figure((4.4, 2.7))
    axes = figure.add_axes((0.15, 0.17, 0.82, 0.79), xlabel=against, axisbelow=True)
    is_count = metric.startswith("curriculum/lesson/")
    for group in groups:
        each = [run.metrics[metric] for run in group.runs if metric in run.metrics]
        curves = [thinned(getattr(series, against), series.values) for series in each]
        together = band(curves) if curves else None
        for curve in curves:
            look: Any = {"alpha": 0.3, "linewidth": 0.6} if together else {"linewidth": 1.4}
            look |= {"drawstyle": "steps-post"} if is_count else {}
            axes.plot(*curve, color=group.colour, marker="." * (len(curve.x) < 12), **look)
        if together:
            _draw_band(axes, together, group.colour)
    axes.grid()
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=is_count, min_n_ticks=1))
    if against == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return ReportFigure(metric, as_svg(figure))


def _draw_band(axes: Axes, together: Band, colour: str) -> None:
    x, middle, low, high = together
    if len(x) == 1:
        axes.vlines(x, low, high, color=colour, alpha=0.18, linewidth=10)
        axes.plot(x, middle, color=colour, marker="o")
    else:
        axes.fill_between(x, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.plot(x, middle, color=colour, linewidth=1.6)
