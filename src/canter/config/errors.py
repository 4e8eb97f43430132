"""Turning pydantic's validation errors into one sentence for each wrong setting."""

import difflib
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from canter.config.settings import default_settings, each_setting
from canter.core.errors import SettingError, nearest, suggest
from canter.core.settings import Values, invalid
from canter.curricula.settings import KINDS, Lesson, Until
from canter.envs.settings import AgentSettings, WrapperSettings
from canter.envs.starts.samplers import Sampler
from canter.learners.kinds import LEARNERS
from canter.networks.settings import CriticSettings, InputSettings
from canter.rewards.kinds import REWARDS

_MOST_PROBLEMS = 10


def explain(
    error: ValidationError, kind: str, curriculum: object, rewards: Values
) -> Iterator[SettingError]:
    """Yield a `SettingError` for each of the first few problems in `error`.

    The other arguments decide which keys exist, so that an error can suggest the key that was
    meant. `kind` is the learner's kind, `curriculum` is `curriculum.kind` as the user wrote it, and
    `rewards` is the `rewards` section.
    """
    for detail in error.errors()[:_MOST_PROBLEMS]:
        path = [str(part) for part in detail["loc"]]
        unknown = detail["type"] in ("extra_forbidden", "invalid_key")
        if unknown and path[0] == "rewards" and len(path) == 3:
            own = REWARDS[rewards[path[1]]["kind"]].Settings.model_fields
            problem = f"no such setting. {suggest(path[-1], own)}"
        else:
            problem = _unknown(path, kind, curriculum) if unknown else invalid(detail)
        yield SettingError(".".join(path), problem)


def _unknown(path: list[str], kind: str, curriculum: object) -> str:
    """Return the message for a key that the schema lacks, with the key probably meant."""
    key, name, section = ".".join(path), path[-1], "".join(f"{part}." for part in path[:-1])
    if section.startswith("env.wrappers."):
        return f"no such setting. {suggest(name, WrapperSettings.model_fields)}"
    if section.startswith("env.agents."):
        return f"no such setting. {suggest(name, AgentSettings.model_fields)}"
    if section == "network.critic.":
        return f"no such setting. {suggest(name, CriticSettings.model_fields)}"
    if section.startswith("network.inputs."):
        return (
            f"no such setting. {suggest(name, InputSettings.model_fields)} A nested entry's path "
            "is one key, as in `inputs: {arm.angle: {kind: vector}}`."
        )
    if section.startswith("curriculum.parameters."):
        parts: dict[str, type[BaseModel]] = {"value": Sampler, "until": Until}
        return f"no such setting. {suggest(name, parts.get(path[-2], Lesson).model_fields)}"
    keys = _keys(kind, str(curriculum) if curriculum in tuple(KINDS) else "lessons")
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
    """Every dotted key that exists with these kinds of learner and curriculum."""
    settings = default_settings(
        kind, hindsight={}, cloning={}, data={}, self_play={}, curriculum={"kind": curriculum}
    )
    return [key for key, _, _ in each_setting(settings)]
