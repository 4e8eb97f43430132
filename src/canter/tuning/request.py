"""What a user asks of a search, checked as far as that is possible without an environment."""

import copy
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from canter.config.file import layers_text
from canter.config.layers import SettingLayers
from canter.core.errors import UsageError, for_caller
from canter.core.settings import Values, parse_count
from canter.envs.kinds import is_env_object
from canter.runs.yaml_files import parse_yaml
from canter.tuning.records import Plan
from canter.tuning.schedule import MOST_SEEDS, Budget
from canter.tuning.space import Space, overlap
from canter.tuning.verdict import LEAST_SEEDS

DEFAULT_SECONDS = 30 * 60
_UNITS = {"h": 3600, "m": 60, "s": 1, "d": 24 * 3600}
_AMOUNT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(d|h|min|m|s)\s*")
_OF_THE_MACHINE = ("device", "act_on_cpu", "threads", "env.workers", "env.timeout")
"""Settings that may differ between the machines of one search."""


@dataclass(frozen=True)
class Request:
    """What to search. Unlike the `Budget`, this cannot change once a search has begun."""

    layers: SettingLayers
    """The user's settings, from which the search starts."""
    fixed: list[str]
    """The dotted keys that flags or arguments gave, which are not searched."""
    factory: object = None
    """A function or class from Python that builds the environment."""
    space: Space | None = None
    """The user's own space, if there is one."""
    places: Mapping[str, str] = field(default_factory=dict)
    """Where each key of `space` was written."""

    def __post_init__(self) -> None:
        if is_env_object(self.factory):
            raise UsageError(
                "every trial needs environments of its own, and this is a single one. Give its "
                "class, or a function that builds it, such as `lambda: MyEnv(...)`."
            )
        for key in self.space or ():
            if other := next((other for other in self.fixed if overlap(key, other)), None):
                raise UsageError(
                    f"{self.places[key]}: {key}: you have also given {other} one value, which is "
                    "not searched. Remove one of the two."
                )

    def with_changes(self, changes: Values) -> SettingLayers:
        """Return a copy of the user's settings with `changes`, by dotted key, on top."""
        layers = copy.deepcopy(self.layers)
        for key, value in changes.items():
            layers.add({key: value}, self.places.get(key, ""))
        return layers

    def command(self, folder: Path) -> Values:
        """Return all that another command must repeat to go on with this search, by name.

        Paths are relative to `folder`, so that machines may mount a shared disk where they like.
        """
        with self.layers.locating():
            values = parse_yaml(layers_text(self.layers.values, folder), "settings")
        settings = dict(flattened(values)) | {"learner.kind": self.layers.get("learner.kind")}
        command = {k: x for k, x in settings.items() if k not in (*_OF_THE_MACHINE, "version")}
        if steps := command.get("steps"):
            command["steps"] = whole_number(steps, "steps", 1)
        if self.factory is not None:
            named = getattr(self.factory, "func", self.factory)  # As in a `functools.partial`.
            command["the factory"] = getattr(named, "__name__", type(named).__name__)
        command["the fixed settings"] = sorted(command.keys() & self.fixed)
        space = {f"the space of {k}": x.model_dump() for k, x in (self.space or {}).items()}
        return json.loads(json.dumps(command | space))

    def check_continues(self, plan: Plan, folder: Path) -> None:
        """Raise a `UsageError` unless this request is the one that `plan` was made for."""
        before, now = plan.command, self.command(folder)
        changed = [key for key in before | now if before.get(key) != now.get(key)]
        if changed:
            was, is_now = (
                json.dumps(each[changed[0]]) if each.get(changed[0]) is not None else "not given"
                for each in (before, now)
            )
            budget = for_caller(command="--trials and --time", python="trials and time")
            raise UsageError(
                f"{folder} holds another search: {changed[0]} was {was}, and is now {is_now}. "
                f"Repeat that search's command, in which {budget} may change, or choose another "
                "folder."
            )


def flattened(section: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the dotted key and the value of everything in nested settings that is not a section."""
    for key, value in section.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def budget_of(trials: object, time: object, seeds: object) -> Budget:
    """Return the budget that the user's arguments stand for. With no limit, it is half an hour."""
    count = math.inf if trials is None else whole_number(trials, "trials", 1)
    usual = DEFAULT_SECONDS if trials is None else math.inf
    fresh = whole_number(seeds, "seeds", LEAST_SEEDS)
    if fresh > MOST_SEEDS:
        raise UsageError(f"{_named('seeds')} should be at most {MOST_SEEDS:,}, not {fresh:,}.")
    return Budget(count, usual if time is None else _seconds(time), fresh)


def whole_number(value: object, name: str, least: int) -> int:
    """Return the argument `name` as a whole number, or raise a `UsageError`."""
    try:
        if (count := parse_count(value)) >= least:
            return count
    except ValueError:
        pass
    raise UsageError(f"{_named(name)} should be a whole number from {least} up, not {value!r}.")


def as_duration(seconds: float) -> str:
    """Format seconds as `--time` takes them, such as `1h05m` or `2m30s`."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def _seconds(time: object) -> float:
    """Read a duration. A bare number on the command line is refused, as its unit is in doubt."""
    seconds = time.total_seconds() if isinstance(time, timedelta) else 0.0
    if isinstance(time, int | float) and not isinstance(time, bool):
        seconds = time
    elif isinstance(time, str) and not _AMOUNT.sub("", text := time.strip().lower()):
        seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in _AMOUNT.findall(text))
    if not 0 < seconds < math.inf:
        example = "such as 90s, 30m or 1h30m"
        raise UsageError(f"{_named('time')} should be a time above zero, {example}, not {time!r}.")
    return seconds


def _named(name: str) -> str:
    return for_caller(command=f"--{name}", python=f"`{name}`")
