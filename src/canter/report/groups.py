"""Runs that differ only in their seeds, and the settings in which groups differ."""

import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

from canter.report.histories import History
from canter.training.run_writer import COMPOSED

_INCIDENTAL = ("seed", "device", "act_on_cpu", "env.workers", "checkpoint.", "metrics.")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#8c564b")
"""Mostly Okabe and Ito's, which people who are colour-blind can tell apart."""
_ABSENT = "-"


@dataclass(frozen=True)
class Group:
    runs: list[History]
    colour: str

    @property
    def name(self) -> str:
        first, *others = (run.name for run in self.runs)
        if not others:
            return first
        return f"{posixpath.commonpath([first, *others]) or first} ({len(self.runs)} seeds)"

    @property
    def steps(self) -> str:
        reached = sorted(run.last("step") or 0 for run in self.runs)
        return " to ".join(f"{steps:,.0f}" for steps in sorted({reached[0], reached[-1]}))


def grouped(histories: Sequence[History]) -> list[Group]:
    groups: list[list[History]] = []
    for history in histories:
        fitting = (runs for runs in groups if all(_are_seeds(history, run) for run in runs))
        if (runs := next(fitting, None)) is None:
            groups.append(runs := [])
        runs.append(history)
    return list(map(Group, groups, _colours(len(groups))))


def differences(groups: Sequence[Group]) -> dict[str, list[str]]:
    """For each setting but the seed that is not the same throughout, every group's values."""

    def cell(group: Group, key: str) -> str:
        each = (_shown(run.settings[key]) if key in run.settings else _ABSENT for run in group.runs)
        return " or ".join(sorted(set(each)))

    keys = {key for group in groups for run in group.runs for key in run.settings} - {"seed"}
    table = {key: [cell(group, key) for group in groups] for key in sorted(keys)}
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def _are_seeds(one: History, other: History) -> bool:
    """Of one setting. An environment from Python has no id, so its spaces must tell it apart."""
    behaviours = {run.behaviour for run in (one, other) if run.behaviour}
    return (
        one.settings.get("seed") != other.settings.get("seed")
        and one.settings.get("learner.kind") != COMPOSED
        and _telling(one) == _telling(other)
        and len(behaviours) <= 1
    )


def _telling(history: History) -> dict[str, Any]:
    return {k: x for k, x in history.settings.items() if not k.startswith(_INCIDENTAL)}


def _colours(count: int) -> Sequence[str]:
    if count <= len(_COLOURS):
        return _COLOURS
    return [to_hex(colormaps["turbo"](place)) for place in np.linspace(0.03, 0.97, count)]


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
