"""The JSON Schema of a settings file, from the models of the built-in kinds."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from canter.config.settings import Settings
from canter.core.settings import parse_count, parse_count_or_auto
from canter.curricula.settings import KINDS
from canter.learners.kinds import LEARNERS
from canter.rewards.kinds import REWARDS

WRITTEN_COUNT = {"type": "string", "pattern": r"^[0-9_.]+([eE][+-]?[0-9]+)?[kKmM]?$"}
SHORTHAND = ["string", "number", "boolean"]


class AsWritten(GenerateJsonSchema):
    """What a user may write, and not what it is parsed into."""

    def function_before_schema(self, schema: Any) -> Any:
        parsed, function = self.generate_inner(schema["schema"]), schema["function"]["function"]
        if function in (parse_count, parse_count_or_auto):
            return {"anyOf": [parsed, {"type": "number"}, WRITTEN_COUNT]}
        if parsed.get("type") == "number" or function.__name__ == "_with_canonical_choices":
            return parsed
        if parsed.get("type") == "object":
            return parsed | {"type": ["object", *SHORTHAND]}
        return {"anyOf": [parsed, {"type": SHORTHAND}]} if parsed.get("type") != "array" else {}

    def default_schema(self, schema: Any) -> Any:
        """Many depend on the learner and the environment."""
        return self.generate_inner(schema["schema"])

    def field_is_required(self, field: Any, total: bool) -> bool:
        """Flags may give what a file leaves out."""
        return False

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def settings_schema() -> str:
    kinds = {
        "learner": {name: LEARNERS[name].Settings for name in LEARNERS.built_in},
        "rewards": {name: REWARDS[name].Settings for name in REWARDS.built_in},
        "curriculum": dict(KINDS),
    }
    models = dict.fromkeys([Settings, *(x for each in kinds.values() for x in each.values())])
    references, shared = models_json_schema(
        [(model, "validation") for model in models], schema_generator=AsWritten
    )

    def by_kind(section: str) -> dict[str, Any]:
        cases = [
            {
                "if": {"properties": {"kind": {"const": name}}, "required": ["kind"]},
                "then": references[model, "validation"],
            }
            for name, model in kinds[section].items()
        ]
        kind = {"type": "string", "examples": list(kinds[section])}
        return {"type": ["object", "null"], "properties": {"kind": kind}, "allOf": cases}

    schema = shared["$defs"].pop("Settings")
    streams = {
        name: {"anyOf": [references[model, "validation"], {"type": "null"}]}
        for name, model in kinds["rewards"].items()
    }
    schema["properties"] |= {name: by_kind(name) for name in ("learner", "curriculum")}
    schema["properties"]["rewards"] = {
        "properties": streams,
        "additionalProperties": by_kind("rewards"),
    }
    header = {"$schema": GenerateJsonSchema.schema_dialect}
    return json.dumps(header | schema | shared, indent=1) + "\n"
