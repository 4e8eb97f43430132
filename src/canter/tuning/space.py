"""A search space: the values that each searched setting may take, and a user's file of them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, JsonValue, ValidationError

from canter.core.errors import UsageError, suggest
from canter.core.settings import parse_count
from canter.runs.yaml_files import KeyPath, read_yaml

LEARNER = "learner.kind"
_FORMS = "Give a list of choices, as in [64, 256], or a range, as in {low: 0.1, high: 0.3}."
_RANGE_KEYS = ("low", "high", "log")
_LISTS = (list, tuple, range, np.ndarray)
_NOT_SEARCHED = {
    "changes how trials are compared": ("steps", "seed", "evaluation", "env.id"),
    "does not change what is learned": (
        *("checkpoint", "metrics", "version", "plugins"),
        *("device", "threads", "act_on_cpu", "env.workers"),
    ),
}


class Range(BaseModel, frozen=True):
    """The numbers from `low` to `high`. The field names are stored, and must not change."""

    low: int | float
    high: int | float
    log: bool | Literal["complement"] = False
    """Whether to draw uniformly on a log scale. With `complement`, that of one minus the value."""
    is_whole: bool = False

    @property
    def extremes(self) -> list[JsonValue]:
        return [self.low, self.high]

    def __str__(self) -> str:
        return f"{'whole numbers ' * self.is_whole}from {self.low:g} to {self.high:g}"


class Choices(BaseModel, frozen=True):
    """A list of values of any type. The field name is stored, and must not change."""

    options: list[JsonValue]

    @property
    def extremes(self) -> list[JsonValue]:
        return self.options

    def __str__(self) -> str:
        return "one of " + ", ".join(map(str, self.options))


Space = dict[str, Range | Choices]
"""The values of each searched setting, by its dotted key."""


def read_space(source: object) -> tuple[Space, dict[str, str]]:
    """Return the space in a YAML file or a dict, and where each key was written, for messages.

    Keys may be dotted or nested. Whether they are settings is checked once the learner is known.
    """
    content, lines = read_yaml(source) if isinstance(source, Path) else (source, {})
    name = str(source) if isinstance(source, Path) else "space"
    if not (isinstance(content, Mapping) and content):
        example = "learner.learning_rate: {low: 1e-4, high: 1e-2, log: true}"
        raise UsageError(f"{name} should name the settings to search, as in `{example}`.")
    space: Space = {}
    places = {}
    for path, value in _entries(content, ()):
        key = ".".join(path)
        places[key] = f"{name}, line {lines[path]}" if path in lines else name
        try:
            _check_key(key, space)
            space[key] = _range(value) if isinstance(value, Mapping) else _choices(value)
        except UsageError as error:
            raise UsageError(f"{places[key]}: {key}: {error}") from None
    return space, places


def overlap(one: str, other: str) -> bool:
    """Whether two dotted keys are equal, or one is a section that holds the other."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _entries(section: Mapping[str, object], path: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    """Yield each searched key's path and value. A dict that holds no list or dict is a range."""
    for name, value in section.items():
        inner = value.values() if isinstance(value, Mapping) else ()
        if isinstance(value, Mapping) and any(isinstance(x, (Mapping, *_LISTS)) for x in inner):
            yield from _entries(value, (*path, str(name)))
        else:
            yield (*path, str(name)), value


def _check_key(key: str, earlier: Space) -> None:
    if key.endswith((".choices", ".values")):  # As other tools write it.
        raise UsageError(f"put the list right after the setting's name. {_FORMS}")
    for reason, keys in _NOT_SEARCHED.items():
        if any(f"{key}.".startswith(f"{other}.") for other in keys):
            raise UsageError(f"this {reason}, so it cannot be searched. Remove it from the space.")
    if other := next((other for other in earlier if overlap(key, other)), None):
        raise UsageError(f"{other} is in the space already. Keep only one of the two.")


def _choices(value: object) -> Choices:
    if not isinstance(value, _LISTS):
        raise UsageError(f"{value!r:.60} is a single value. {_FORMS}")
    try:
        choices = Choices(options=[_plain(option) for option in value])
    except ValidationError:
        raise UsageError("choices can hold only numbers, text, lists and dicts.") from None
    if len(choices.options) < 2 or len(set(map(repr, choices.options))) < len(choices.options):
        raise UsageError("there should be two or more choices, and no two alike.")
    return choices


def _plain(value: object) -> JsonValue:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return [_plain(x) for x in value] if isinstance(value, list | tuple) else value  # type: ignore[return-value]


def _range(value: Mapping[str, object]) -> Range:
    if unknown := [str(name) for name in value if name not in _RANGE_KEYS]:
        raise UsageError(f"a range has no '{unknown[0]}'. {suggest(unknown[0], _RANGE_KEYS)}")
    if missing := [name for name in ("low", "high") if name not in value]:
        raise UsageError(f"`{missing[0]}` is missing. {_FORMS}")
    low, high, log = _bound(value["low"]), _bound(value["high"]), value.get("log", False)
    if low >= high:
        raise UsageError(f"low should be less than high, but they are {low:g} and {high:g}.")
    if not (isinstance(log, bool) or log == "complement"):
        raise UsageError(f"log should be true, false or complement, not {log!r:.60}.")
    if log is True and low <= 0:
        raise UsageError("a log scale needs a low above 0. Raise it, or remove `log`.")
    if log == "complement" and high >= 1:
        raise UsageError("`log: complement` needs a high below 1, such as 0.9999.")
    return Range.model_validate({"low": low, "high": high, "log": log})


def _bound(value: object) -> float:
    value = _plain(value)
    if isinstance(value, str):
        with suppress(ValueError):
            return parse_count(value)
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise UsageError(f"low and high should be finite numbers, not {value!r:.60}.")
    return value
