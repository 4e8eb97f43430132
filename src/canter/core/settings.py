"""The base class of settings sections, and helpers that parse, merge and validate settings.

Each section is defined beside the part that it configures.
"""

import functools
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from canter.core.errors import SettingError, canonical, nearest, suggest

# Nested dicts of plain data, as YAML and JSON give: unvalidated settings, or the body of a file.
Values: TypeAlias = dict[str, Any]

_COUNT = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)([km]?)")
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6}
_WORDING = {
    "model_type": "should be a section of `key: value` lines",
    "dict_type": "should be a section of `key: value` lines",
    "tuple_type": "should be a list, as in [a, b]",
    "missing": "is required",
}


class Section(BaseModel):
    """An immutable group of settings. Unknown keys are refused, and choices ignore letter case."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _with_canonical_choices(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        choices = _choices_by_field(cls)
        return values | {
            key: _respelt(values[key], choices[key]) for key in choices.keys() & values
        }


@functools.cache
def _choices_by_field(section: type[Section]) -> dict[str, list[str]]:
    found = {name: _choices(field.annotation) for name, field in section.model_fields.items()}
    return {name: choices for name, choices in found.items() if choices}


def _choices(annotation: object) -> list[str]:
    """The strings of every `Literal` in a type, such as `tuple[Literal["a", "b"], ...] | None`."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        return [word for word in arguments if isinstance(word, str)]
    return [word for argument in arguments for word in _choices(argument)]


def _respelt(value: object, choices: list[str]) -> object:
    if isinstance(value, list | tuple):
        return [_respelt(item, choices) for item in value]
    if isinstance(value, dict):
        return {_respelt(key, choices): _respelt(item, choices) for key, item in value.items()}
    return canonical(value, choices) if isinstance(value, str) else value


Tracing = bool | Literal["unless zero"]


def setting(
    default: object,
    description: str,
    *,
    fixed: bool = False,
    traced: Tracing = False,
    **limits: Any,
) -> Any:
    """Declare one field of a `Section`. `limits` are pydantic's constraints, such as `gt=0`.

    A `fixed` setting determines what a run stores, so `resume` cannot change it.

    A `traced` number is an argument of the compiled update, so changing it does not recompile. With
    `traced="unless zero"`, zero stays a Python constant, so that it can switch code off. See
    `core.hyperparameters`.
    """
    marks: Values = {"fixed": fixed} | ({"traced": traced} if traced else {})
    return Field(default, description=description, json_schema_extra=marks, **limits)


def tracing_of(field: FieldInfo) -> object:
    """The `traced` argument with which a setting was declared."""
    marks = field.json_schema_extra
    return isinstance(marks, dict) and marks.get("traced", False)


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], values: object, key: str) -> Model:
    """Return `values` as an instance of `model`, for a section that is not part of `Settings`.

    `key` is where the user wrote the values, such as `env.kwargs`. Raises a `SettingError` that
    names the first bad setting, as a dotted path below `key`.
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
    path = [str(part) for part in detail["loc"] if part != "[key]"]
    if detail["type"] != "extra_forbidden":
        raise SettingError(".".join([key, *path]), invalid(detail))
    owner: Any = model
    for name in path[:-1]:
        owner = owner.model_fields[name].annotation
    problem = f"no such setting. {suggest(path[-1], owner.model_fields)}"
    raise SettingError(".".join([key, *path]), problem)


def invalid(detail: ErrorDetails) -> str:
    """Format one pydantic validation error as the text that follows a setting's name.

    For example: "should be a number, not True." A misspelt choice also gets a suggestion.
    """
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    message = _WORDING.get(detail["type"], message)
    if detail["type"] == "missing":
        return f"{message}."
    match = None
    if detail["type"] == "literal_error":
        match = nearest(str(detail["input"]), detail["ctx"]["expected"].split("'")[1::2])
    return f"{message}, not {detail['input']!r:.60}." + (
        f" Did you mean '{match}'?" if match else ""
    )


def merge(*layers: Mapping[str, object]) -> Values:
    """Merge nested dicts key by key into a new dict. A later argument overrides an earlier one.

    None does not replace a dict, so a section left empty in a later argument changes nothing.
    """
    merged: Values = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            if isinstance(value, Mapping):
                merged[key] = merge(below if isinstance(below, dict) else {}, value)
            elif value is not None or not isinstance(below, dict):
                merged[key] = value
    return merged


def parse_count(value: object) -> int:
    """Read a whole number, also when it is written as `1e6`, `500k`, `2.5M` or `1_000_000`."""
    match = _COUNT.fullmatch(str(value).strip().replace("_", "").lower())
    if match:
        number = Decimal(match[1]) * _SUFFIXES[match[2]]
        if number == number.to_integral_value():
            return int(number)
    raise ValueError("should be a whole number, such as 1000, 500k or 1e6")


def parse_count_or_auto(value: object) -> int | str:
    """Read the word `auto`, or a whole number from zero up."""
    if value == "auto":
        return "auto"
    try:
        if (count := parse_count(value)) >= 0:
            return count
    except ValueError:
        pass
    raise ValueError("should be 'auto' or a whole number from 0 up")


def _refuse_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Count = Annotated[int, BeforeValidator(parse_count)]
Number = Annotated[float, BeforeValidator(_refuse_truth_value)]
