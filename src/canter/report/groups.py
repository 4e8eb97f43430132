"""Groups the runs that differ only in their seeds, and compares the groups' settings."""

import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from canter.core.settings import Values
from canter.report.histories import RunHistory
from canter.training.run_writer import COMPOSED

_INCIDENTAL = ("seed", "device", "act_on_cpu", "env.workers", "checkpoint.", "metrics.")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#8c564b")
"""Mostly Okabe and Ito's palette, which people who are colour-blind can tell apart."""
_ABSENT = "-"


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seeds, and are drawn in one colour."""

    runs: list[RunHistory]
    colour: str

    @property
    def name(self) -> str:
        first, *others = (run.name for run in self.runs)
        if not others:
            return first
        return f"{posixpath.commonpath([first, *others]) or first} ({len(self.runs)} seeds)"

    @property
    def steps(self) -> str:
        """The steps that the runs reached, as text: one number, or a range."""
        reached = sorted(run.last("step") or 0 for run in self.runs)
        return " to ".join(f"{steps:,.0f}" for steps in sorted({reached[0], reached[-1]}))


def grouped(histories: Sequence[RunHistory]) -> list[SeedGroup]:
    """Sort runs into groups of seeds, and give each group a colour."""
    groups: list[list[RunHistory]] = []
    for history in histories:
        fitting = (runs for runs in groups if all(_are_seeds(history, run) for run in runs))
        if (runs := next(fitting, None)) is None:
            groups.append(runs := [])
        runs.append(history)
    return list(map(SeedGroup, groups, _colours(len(groups))))


def differences(groups: Sequence[SeedGroup]) -> dict[str, list[str]]:
    """Each setting other than the seed that differs between groups, with every group's value."""

    def cell(group: SeedGroup, key: str) -> str:
        each = (_shown(run.settings[key]) if key in run.settings else _ABSENT for run in group.runs)
        return " or ".join(sorted(set(each)))

    keys = {key for group in groups for run in group.runs for key in run.settings} - {"seed"}
    table = {key: [cell(group, key) for group in groups] for key in sorted(keys)}
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def _are_seeds(one: RunHistory, other: RunHistory) -> bool:
    """Whether two runs are different seeds of one experiment.

    An environment given as a Python object has no id, so the spaces are compared too.
    """
    behaviours = {run.behaviour for run in (one, other) if run.behaviour}
    return (
        one.settings.get("seed") != other.settings.get("seed")
        and one.settings.get("learner.kind") != COMPOSED
        and _essential_settings(one) == _essential_settings(other)
        and len(behaviours) <= 1
    )


def _essential_settings(history: RunHistory) -> Values:
    return {k: x for k, x in history.settings.items() if not k.startswith(_INCIDENTAL)}


def _colours(count: int) -> Sequence[str]:
    if count <= len(_COLOURS):
        return _COLOURS
    return [to_hex(colormaps["turbo"](place)) for place in np.linspace(0.03, 0.97, count)]


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
