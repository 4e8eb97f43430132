"""pydantic's validation errors, reworded as one sentence for each setting."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from canter.config.settings import default_settings, each_setting
from canter.core.errors import SettingError, nearest, suggest
from canter.core.settings import invalid
from canter.curricula.settings import KINDS, Lesson, Until
from canter.envs.settings import AgentSettings, WrapperSettings
from canter.envs.starts.samplers import Sampler
from canter.learners.kinds import LEARNERS
from canter.networks.settings import InputSettings
from canter.rewards.kinds import REWARDS

_MOST_PROBLEMS = 10


def explain(
    error: ValidationError, kind: str, curriculum: Any, rewards: Mapping[str, Any]
) -> Iterator[SettingError]:
    """The kinds of the learner, the `curriculum` and the `rewards` decide what keys there are."""
    for detail in error.errors()[:_MOST_PROBLEMS]:
        path = [str(part) for part in detail["loc"]]
        unknown = detail["type"] in ("extra_forbidden", "invalid_key")
        if unknown and path[0] == "rewards" and len(path) == 3:
            own = REWARDS[rewards[path[1]]["kind"]].Settings.model_fields
            problem = f"no such setting. {suggest(path[-1], own)}"
        else:
            problem = _unknown(path, kind, curriculum) if unknown else invalid(detail)
        yield SettingError(".".join(path), problem)


def _unknown(path: list[str], kind: str, curriculum: Any) -> str:
    key, name, section = ".".join(path), path[-1], "".join(f"{part}." for part in path[:-1])
    if section.startswith("env.wrappers."):
        return f"no such setting. {suggest(name, WrapperSettings.model_fields)}"
    if section.startswith("env.agents."):
        return f"no such setting. {suggest(name, AgentSettings.model_fields)}"
    if section.startswith("network.inputs."):
        return (
            f"no such setting. {suggest(name, InputSettings.model_fields)} A nested entry's path "
            "is one key, as in `inputs: {arm.angle: {kind: vector}}`."
        )
    if section.startswith("curriculum.parameters."):
        part: Any = {"value": Sampler, "until": Until}.get(path[-2], Lesson)
        return f"no such setting. {suggest(name, part.model_fields)}"
    keys = _keys(kind, curriculum if curriculum in tuple(KINDS) else "lessons")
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
    settings = default_settings(
        kind, hindsight={}, cloning={}, self_play={}, curriculum={"kind": curriculum}
    )
    return [key for key, _, _ in each_setting(settings)]
