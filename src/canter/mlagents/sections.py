"""The base class of a trainer file's sections, which reads values as `mlagents-learn` does.

ML-Agents passes each value to `int`, `float`, `bool` or `str`, checks few ranges, and ignores
unknown keys in some sections. Canter accepts the same files, and warns of each such surprise.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, get_args, get_origin

from pydantic import ValidationInfo, model_validator

from canter.core.errors import suggest
from canter.core.settings import Section
from canter.mlagents.keys import located

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Nearest:
    """Marks a number with which ML-Agents also trains outside the range that Canter can use.

    A value outside that range is replaced by the nearest within it, with a warning.
    """

    least: float
    most: float = math.inf


class UnknownKeyError(Exception):
    """A trainer file has an unknown key. It is no `ValueError`, since pydantic would wrap that."""


class ConfigSection(Section):
    """A section of a trainer file. Validate it with a list as the context, to collect warnings."""

    ignores_unknown_keys: ClassVar[bool] = False
    """True where ML-Agents does. An unknown key is then a warning, and otherwise an error."""

    @model_validator(mode="before")
    @classmethod
    def _as_mlagents_reads_it(cls, values: object, info: ValidationInfo) -> object:
        if not isinstance(values, dict):
            return values
        warnings, read = [] if info.context is None else info.context, {}
        for key, value in values.items():
            problems: list[str] = []
            if key in cls.model_fields:
                read[key] = cls._read(key, value, problems.append)
            elif cls.ignores_unknown_keys:
                problems.append(f"no such setting here, so it has no effect. {cls.hint(key)}")
            else:
                raise UnknownKeyError(located(key, f"no such setting. {cls.hint(key)}"))
            warnings += [located(key, problem) for problem in problems]
        return read

    @classmethod
    def hint(cls, key: str) -> str:
        """A sentence of advice for the unknown `key`."""
        return suggest(key, cls.model_fields)

    @classmethod
    def _read(cls, key: str, value: object, warn: Warn) -> object:
        """Convert `value` for the field `key`. What cannot be converted is left to pydantic."""
        field = cls.model_fields[key]
        types = [*field.metadata, *_parts_of(field.annotation)]
        if value is None and type(None) in types:
            return None
        if bool in types:
            return _as_truth(value, warn, can_be_text=key != "force")
        if str in types:
            return _as_text(value, warn)
        if int in types or float in types:
            limits = next((x for x in types if isinstance(x, Nearest)), Nearest(-math.inf))
            return _as_number(value, int in types, limits, warn)
        return value


def _parts_of(annotation: Any) -> Iterator[object]:
    """The types and marks in an annotation such as `Annotated[int, Nearest(0)] | None`."""
    members = get_args(annotation)
    if get_origin(annotation) is Annotated or type(None) in members:
        for member in members:
            yield from _parts_of(member)
    else:
        yield annotation


def _as_truth(value: object, warn: Warn, *, can_be_text: bool) -> bool:
    if isinstance(value, bool) or value in (0, 1):
        return bool(value)
    if str(value).lower() in ("true", "yes", "y", "on"):
        return True
    # ML-Agents takes any text for true, even "false" in quotes. That must not replace a run.
    truth = bool(value) and can_be_text
    found = "it has no value" if value is None else f"{value!r:.60} is not true or false"
    reason = ", as in ML-Agents" * (truth == bool(value))
    warn(f"{found}, and counts as {str(truth).lower()}{reason}.")
    return truth


def _as_text(value: object, warn: Warn) -> str:
    if value is None or isinstance(value, bool | list | dict):
        warn(f"its value counts as the text '{value!s:.60}', as in ML-Agents.")
    return str(value)


def _as_number(value: object, is_whole: bool, limits: Nearest, warn: Warn) -> object:
    try:
        number = value if type(value) is int else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return value
    if math.isnan(number) or (is_whole and math.isinf(number)):
        return value
    if isinstance(value, bool) or (is_whole and number % 1):
        warn(f"{str(value).lower()} counts as {int(number)}, as in ML-Agents.")
    number = int(number) if is_whole else number
    if (nearest := min(max(number, limits.least), limits.most)) != number:
        side = "least" if nearest > number else "most"
        warn(f"Canter takes at {side} {nearest:,}, and uses that in place of {value}.")
    return nearest
