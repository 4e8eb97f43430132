"""pydantic's validation errors, reworded as one sentence for each setting."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from canter.core.errors import SettingError, nearest, suggest
from canter.curricula.settings import KINDS, Lesson, Sampler, Until
from canter.envs.settings import WrapperSettings
from canter.learners.kinds import LEARNERS
from canter.networks.settings import InputSettings
from canter.training.settings import default_settings, each_setting

_MOST_PROBLEMS = 10
_WORDING = {
    "model_type": "should be a section of `key: value` lines",
    "dict_type": "should be a section of `key: value` lines",
    "tuple_type": "should be a list, as in [a, b]",
    "missing": "is required",
}


def explain(error: ValidationError, kind: str, curriculum: Any) -> Iterator[SettingError]:
    """The kinds of the learner and the `curriculum` in use decide what keys there are."""
    for detail in error.errors()[:_MOST_PROBLEMS]:
        path = [str(part) for part in detail["loc"]]
        unknown = detail["type"] in ("extra_forbidden", "invalid_key")
        problem = _unknown(path, kind, curriculum) if unknown else _invalid(detail)
        yield SettingError(".".join(path), problem)


def _invalid(detail: Mapping[str, Any]) -> str:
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


def _unknown(path: list[str], kind: str, curriculum: Any) -> str:
    key, name, section = ".".join(path), path[-1], "".join(f"{part}." for part in path[:-1])
    if section.startswith("env.wrappers."):
        return f"no such setting. {suggest(name, WrapperSettings.model_fields)}"
    if section.startswith("network.inputs."):
        return (
            f"no such setting. {suggest(name, InputSettings.model_fields)} A nested entry's path "
            "is one key, as in `inputs: {arm.angle: {kind: vector}}`."
        )
    if section.startswith("curriculum.parameters."):
        part: Any = {"value": Sampler, "until": Until}.get(path[-2], Lesson)
        return f"no such setting. {suggest(name, part.model_fields)}"
    keys = _keys(kind, "reverse" if curriculum == "reverse" else "lessons")
    if key in keys:
        return "a file takes no dotted keys. Write each part on its own line, indented."
    if owners := [other for other in KINDS if key in _keys(kind, other)]:
        return f"this is a setting of the {owners[0]} curriculum."
    if owners := [other for other in LEARNERS if key in _keys(other)]:
        return f"this is a setting of {', '.join(owners)}, and the learner is {kind}."
    inside = (other.removeprefix(section) for other in keys if other.startswith(section))
    siblings = list(dict.fromkeys(other.partition(".")[0] for other in inside))
    # The right name in the wrong section is likelier than a loose match in this one.
    homes = [other for other in keys if other.rpartition(".")[2] == name]
    if homes and not difflib.get_close_matches(name, siblings, cutoff=0.85):
        return "no such setting. Did you mean " + " or ".join(f"'{home}'" for home in homes) + "?"
    if match := nearest(name, siblings):
        return f"no such setting. Did you mean '{section}{match}'?"
    return f"no such setting. {suggest(name, siblings)}"


def _keys(kind: str, curriculum: str = "lessons") -> list[str]:
    settings = default_settings(kind, hindsight={}, curriculum={"kind": curriculum})
    return [key for key, _, _ in each_setting(settings)]
