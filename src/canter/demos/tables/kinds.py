"""Deciding, from what a table's columns hold, which are discrete and what their bounds are."""

import logging
from collections.abc import Sequence

import numpy as np

from canter.core.columns import Column, TableColumns, places_of, word_for
from canter.core.errors import SettingError
from canter.core.images import is_picture
from canter.core.settings import Values
from canter.core.spaces import FINITE_LIMIT
from canter.demos.tables.settings import DataSettings
from canter.demos.tables.survey import MOST_CHOICES, Survey

log = logging.getLogger(__name__)

FEW_VALUES = 20
"""An action with at most this many different values, all of them whole, is discrete."""
_NARROW_ACTION = 1e-3
"""An action whose range is below this share of its size is kept as float64."""


def columns_of(
    observation: Sequence[Survey], action: Sequence[Survey], data: DataSettings, mask_size: int
) -> TableColumns:
    """The columns of a table that has no environment. `mask_size` is 0 if it has no masks."""
    constant = [x for x in action if _is_constant(x)]
    if len(constant) == len(action) and not mask_size:
        raise SettingError(
            "data.action",
            f"'{constant[0].name}' is the same in every row, so the table shows no choice to "
            "learn. Name another column, or log other actions.",
        )
    for survey in constant:
        log.warning(
            f"The action '{survey.name}' is the same in every row, so none other is learnt."
        )
    is_discrete = {x.name: _is_discrete_action(x, data) for x in action}
    if not any(is_discrete[x.name] for x in action if x not in constant) and not mask_size:
        # A constant would otherwise split a vector of continuous actions into two kinds.
        is_discrete |= {x.name: is_listed(x.name, data.discrete) for x in constant}
    is_only_choice = sum(bool(is_discrete[x.name] or x.words) for x in action) == 1
    return TableColumns(
        observation=tuple(_observation(x, is_listed(x.name, data.discrete)) for x in observation),
        action=tuple(_action(x, is_discrete[x.name], mask_size * is_only_choice) for x in action),
    )


def is_listed(name: str, names: Sequence[str]) -> bool:
    return bool(places_of(name, names))


def _is_constant(survey: Survey) -> bool:
    return len(survey.words) == 1 if survey.words else bool((survey.low == survey.high).all())


def _is_discrete_action(survey: Survey, data: DataSettings) -> bool:
    if survey.words or is_listed(survey.name, data.discrete):
        return True
    if is_listed(survey.name, data.continuous) or not survey.is_whole or survey.values is None:
        return False
    if not survey.bounds:
        return len(survey.values) <= FEW_VALUES
    low, high = survey.bounds
    return high - low < FEW_VALUES and low % 1 == high % 1 == 0


def _observation(survey: Survey, is_discrete: bool) -> Column:
    if survey.words:
        return _of_words(survey.name, survey.words, survey.has_stated_words)
    low, high = survey.low.min(), survey.high.max()
    if is_discrete:
        if survey.bounds or survey.shape or (survey.is_whole and high - low < MOST_CHOICES):
            return _of_range(survey)
        return _of_words(survey.name, tuple(map(word_for, _values(survey))), is_stated=False)
    own: Values = {}
    is_image = is_picture(survey.shape) and low >= 0
    if (survey.shape and survey.holds_bytes) or (is_image and survey.is_whole and 1 < high < 256):
        own = {"dtype": "uint8", "low": (0,), "high": (255,)}
    elif is_image and high <= 255:
        own = {"low": (0.0,), "high": (1.0 if high <= 1 else 255.0,)}
    return Column(name=survey.name, shape=survey.shape, **own)


def _action(survey: Survey, is_discrete: bool, mask_size: int) -> Column:
    """`mask_size` is the number of flags in the masks, if this column's are the only ones."""
    if survey.words:
        return _of_words(survey.name, survey.words, survey.has_stated_words)
    if max(-survey.low.min(), survey.high.max()) >= FINITE_LIMIT:
        raise SettingError("data.action", f"'{survey.name}' reaches {FINITE_LIMIT:g}. Scale it.")
    if not is_discrete:
        return _continuous(survey)
    if survey.bounds:
        return _of_range(survey)
    values = _values(survey)
    if survey.is_whole and values[0] >= 0 and values[-1] < mask_size and survey.low.size == 1:
        return _of_range(survey, (0, mask_size - 1))
    if survey.is_whole and values[-1] - values[0] == len(values) - 1 and abs(values[0]) < 2**30:
        return _of_range(survey)
    levels = tuple(dict.fromkeys(float(word_for(value)) for value in values))
    own: Values = {"dtype": "int64" if survey.is_whole else "float32", "levels": levels}
    own |= {"low": (0,), "high": (len(levels) - 1,)}
    return Column(name=survey.name, shape=survey.shape, kind="discrete", **own)


def _continuous(survey: Survey) -> Column:
    low, high = (np.ravel(x) for x in survey.bounds or (survey.low, survey.high))
    is_narrow = ((low < high) & (high - low < _NARROW_ACTION * np.abs(high))).any()
    own: Values = {"dtype": "float64" if is_narrow else "float32", "is_stated": bool(survey.bounds)}
    # Rounded as the values will be, so that CSV and Parquet give the same bounds.
    own["low"], own["high"] = (x.astype(own["dtype"]).tolist() for x in (low, high))
    return Column(name=survey.name, shape=survey.shape, **own)


def _of_words(name: str, words: tuple[str, ...], is_stated: bool) -> Column:
    own: Values = {"low": (0,), "high": (len(words) - 1,), "words": words, "is_stated": is_stated}
    return Column(name=name, kind="discrete", dtype="int64", **own)


def _of_range(survey: Survey, bounds: tuple[float, float] | None = None) -> Column:
    """A discrete column with every whole number between its bounds."""
    bounds = bounds or survey.bounds
    low, high = (np.ravel(x) for x in bounds or (survey.low, survey.high))
    is_whole = survey.is_whole and not (np.hstack([low, high]) % 1).any()
    if not is_whole or (high - low).max() >= MOST_CHOICES or np.abs([low, high]).max() >= 2**31:
        raise SettingError(
            "data.discrete",
            f"'{survey.name}' goes from {low.min():g} to {high.max():g}, and should hold whole "
            f"numbers of 32 bits, less than {MOST_CHOICES:,} apart. Take it off this list.",
        )
    own: Values = {"is_stated": bool(bounds)}
    own["low"], own["high"] = (x.astype(int).tolist() for x in (low, high))
    return Column(name=survey.name, shape=survey.shape, kind="discrete", dtype="int64", **own)


def _values(survey: Survey) -> list[float]:
    if survey.values is None:
        problem = f"'{survey.name}' has over {MOST_CHOICES:,} values. Take it off this list."
        raise SettingError("data.discrete", problem)
    return survey.values.tolist()
