"""The names, parameters, flags and settings keys that a program may rely on."""

import inspect
import json
from pathlib import Path

import typer

import canter
from canter import extend, motion
from canter.cli.commands import app
from canter.commands.load_critic import RunCritic
from canter.mlagents.flags import flag_parser
from canter.motion.settings import MimicSettings
from canter.torcs.settings import TorcsSettings
from canter.unity.settings import PlayerSettings

SCHEMA = Path(__file__).parents[3] / "docs/settings.schema.json"
BUILT_BY_USERS = (
    motion.Clip,
    extend.Adam,
    extend.Convolution,
    extend.Critic,
    extend.Dense,
    extend.QCritic,
)

DOCUMENTED_MEMBERS = {
    "Adam": "__init__ count step",
    "Agent": "act act_batch export log_prob save",
    "Batch": "",
    "Clip": "__init__ towards",
    "Context": "",
    "Convolution": "__call__ __init__",
    "Critic": "__init__ over trunk",
    "Dense": "__call__ __init__",
    "Encoder": "__call__",
    "ImageEncoder": "__call__",
    "Policy": "actor read weights with_weights",
    "Problem": "streams",
    "QCritic": "",
    "Report": "agent log metrics step stop",
    "Reward": "__call__ create including settings trained",
    "Rollout": "of whole",
    "Score": (
        "by_team cut draws episodes faults info losses mean_return returns std_return success_rate "
        "wins"
    ),
    "SideChannel": "id receive send",
    "Steps": "",
    "Transitions": "of",
    "Update": "errors learner metrics",
    "Value": "clip concat mean op reshape slice split sum transpose",
    "Window": "rows",
}
"""The members that the user docs show, of each public class that also has undocumented ones."""


def is_promised(name):
    """Whether a name of `interface` must be kept: any but an undocumented member of a class.

    A release's `program.py` also holds later versions to each member that the program uses.
    """
    owner, _, member = name.partition(".")
    return owner not in DOCUMENTED_MEMBERS or member in DOCUMENTED_MEMBERS[owner].split()


def interface():
    """Each callable's parameters, and every other name that a program may use."""
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (canter, extend, motion)
        for name in module.__all__
    }
    for kind in (*filter(inspect.isclass, public.values()), RunCritic):
        public |= {f"{kind.__name__}.{name}": x for name, x in members(kind).items()}
    calls = {name: parameters(x) for name, x in public.items() if inspect.isfunction(x)}
    names = set(public)
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
        names |= {f"canter {name}", *(f"canter {name} {flag}" for flag in flags)}
    names |= {
        f"canter unity {flag}" for x in flag_parser()[0]._actions for flag in x.option_strings
    }
    schema = json.loads(SCHEMA.read_text())
    names |= set(keys(schema, schema["$defs"], "settings"))
    for model in (MimicSettings, TorcsSettings, PlayerSettings):
        schema = model.model_json_schema()
        names |= set(keys(schema, schema.get("$defs"), model.__name__.removesuffix("Settings")))
    return {"calls": calls, "names": sorted(names)}


def members(kind):
    """Its fields and methods, with those that it inherits from other classes of Canter's."""
    found = {}
    for base in (x for x in reversed(kind.__mro__) if x.__module__.startswith("canter.")):
        found |= inspect.get_annotations(base) | vars(base)
    special = ("__call__", "__init__") if kind in BUILT_BY_USERS else ("__call__",)
    return {
        name: getattr(member, "__func__", member)
        for name, member in found.items()
        if name in special or not name.startswith(("_", "model_"))
    }


def parameters(function):
    """As in `target algo= * force=`, where `=` marks those that may be left out."""
    found = inspect.signature(function).parameters.values()
    words = [x.name + "=" * (x.default is not x.empty or x.kind == x.VAR_KEYWORD) for x in found]
    positional = sum(x.kind < x.KEYWORD_ONLY for x in found)
    return " ".join([*words[:positional], "*", *words[positional:]])


def still_takes(old, new):
    """Whether every call that fits the `parameters` `old` fits those `new`."""
    places, new_places = (x.split("*")[0].replace("=", "").split() for x in (old, new))
    before, now = set(old.split()), set(new.split())
    is_kept = all(word in now or f"{word}=" in now for word in before)
    is_optional = all(word.endswith("=") for word in now - before)
    return is_kept and is_optional and new_places[: len(places)] == places


def keys(schema, shared, prefix):
    """The dotted keys of a JSON Schema, with each kind's under its own name, and their choices."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        schema = shared[schema["$ref"].rpartition("/")[2]]
    yield from (f"{prefix}={value}" for value in schema.get("enum", ()))
    if "if" in schema:
        kind = schema["if"]["properties"]["kind"]["const"]
        yield from keys(schema["then"], shared, f"{prefix}[{kind}]")
    for name, inner in schema.get("properties", {}).items():
        yield f"{prefix}.{name}"
        yield from keys(inner, shared, f"{prefix}.{name}")
    for inner in (*schema.get("anyOf", ()), *schema.get("allOf", ()), schema.get("items")):
        yield from keys(inner, shared, prefix)
    yield from keys(schema.get("additionalProperties"), shared, f"{prefix}.*")
