"""The numbers in the `info` of an episode's last step, which become the metrics `info/KEY`.

Anything else in `info`, such as text or an array, is passed over.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

MOST_KEYS = 100
"""The most keys of `info` that become metrics."""
TOO_MANY_KEYS = (
    f"info holds more than {MOST_KEYS} different numbers, and only the first {MOST_KEYS} become "
    "metrics. Put those that matter first, or give the others as an array, which is not logged."
)

LEFT_OUT = "canter.left_out"
"""A key that is added in place of those beyond `MOST_KEYS`, so that the user can be told."""

_NOT_METRICS = frozenset(
    {"final_info", "final_obs", "final_observation", "terminal_observation", "TimeLimit.truncated"}
)
_MOST_NESTING = 3

Numbers = dict[str, Any]
"""One episode's numbers by key. A key inside a nested dict is `OUTER/INNER`."""


def numbers_in(info: object) -> Numbers:
    """The single numbers and flags in `info`, unconverted, so they may be traced JAX values."""
    return _limited(_entries(info, "", None))


def floats_in(info: object, lane: int | None = None) -> Numbers:
    """Like `numbers_in`, as floats. With a `lane`, `info` is that of a vector environment."""
    entries = _limited(_entries(info, "", lane)).items()
    return {key: float(x.item() if hasattr(x, "item") else x) for key, x in entries}


def as_columns(ends: np.ndarray, episodes: Iterable[Numbers]) -> dict[str, np.ndarray]:
    """Spread episodes' numbers over `float64[time, lane]` arrays, which are NaN everywhere else.

    `ends` is `bool[time, lane]`, and `episodes` has an item for each true flag, in row order.
    """
    columns: dict[str, np.ndarray] = {}
    for place, numbers in zip(zip(*ends.nonzero(), strict=True), episodes, strict=True):
        for key, value in numbers.items():
            name = key if key in columns or len(columns) < MOST_KEYS else LEFT_OUT
            if name not in columns:
                columns[name] = np.full(ends.shape, np.nan)
            columns[name][place] = value
    return columns


def _limited(entries: Iterator[tuple[str, Any]]) -> Numbers:
    first = dict(itertools.islice(entries, MOST_KEYS))
    return first | {LEFT_OUT: 1.0} if next(entries, None) else first


def _entries(info: object, prefix: str, lane: int | None) -> Iterator[tuple[str, Any]]:
    if not isinstance(info, Mapping) or prefix.count("/") > _MOST_NESTING:
        return
    for key, value in info.items():
        if not _is_metric(name := str(key), value):
            continue
        # In a vector's `info`, `_KEY` says which lanes have `KEY`.
        if lane is not None and _of_lane(info.get(f"_{name}"), lane) in (False, 0):
            continue
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{name}/", lane)
        elif _is_number(value := value if lane is None else _of_lane(value, lane)):
            yield prefix + name, value


def _is_metric(name: str, value: object) -> bool:
    # `Monitor` and `RecordEpisodeStatistics` repeat the return and the length, with a wall time.
    is_statistics = name == "episode" and isinstance(value, Mapping) and "t" in value
    return not (is_statistics or name in _NOT_METRICS or name.startswith(("_", "canter.")))


def _of_lane(batch: Any, lane: int) -> object:
    has_lanes = isinstance(batch, list | tuple) or getattr(batch, "ndim", 0) > 0
    return batch[lane] if has_lanes and lane < len(batch) else None


def _is_number(value: Any) -> bool:
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024):
        return True
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    return kind in ("f", "i", "u", "b") and value.size == 1
