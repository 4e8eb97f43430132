"""Migrates the settings and the JSON that earlier releases stored to the current formats.

A resumed run must work as it did when it was started. Its files list every setting, so a changed
default needs nothing here. A setting that did not exist yet gets the value that reproduces what the
earlier release did.
"""

from collections.abc import Collection

from canter.core.settings import Values, merge

SETTINGS_VERSION = 2

ADDED_IN_VERSION_2: Values = {
    "env.check_goal_rewards": False,
    "env.check_instances": False,
    "env.image_size": None,
    "env.keep_normalizers": True,
    "env.late_rewards": False,
    "env.masks": "reset",
    "env.offsets": {},
    "env.parameter_seed": "episode",
    "env.scored_reward": "wrapped",
    "evaluation.result": "latest",
    "network.image_features": 0,
    "network.normalizer": "plain",
    "network.residual": False,
    "network.subtract_background": False,
    "preset": None,
    "rewards.extrinsic.normalizer": "plain",
    "rewards.extrinsic.unit": "return",
}
"""The settings that version 1 lacks, by dotted key, each with the value that version 1 implies."""

ADDED_TO_LEARNERS_IN_VERSION_2: dict[str, Values] = {
    "gae_lambda": {"hold": 1, "hold_until": None, "hold_share": None},
    "value_clip": {"adaptive_kl": None, "final_gae_lambda": None, "wait_for_reward": False},
    "held_out": {"held_out_part": "last"},
    "schedule": {"final_rate_share": 0.0},
    "updates_per_step": {"hold": 1, "hold_until": None, "hold_share": None},
    "initial_temperature": {"critic_optimiser": "adam", "atoms": None},
    "critics": {"critic_optimiser": "adam", "atoms": None},
}
"""The same for the `learner` section, whose settings depend on the learner.

A learner gets each group that is listed under a setting that it has. Going by its settings, and not
by its kind, also covers a plugin that subclasses a learner.
"""


def migrated_settings(values: Values) -> Values:
    """Migrate the content of a run's `config.yaml` to the current version."""
    if values.get("version") != 1:
        return values
    changed: Values = {"version": SETTINGS_VERSION}
    if _ignored_workers(env := values.get("env") or {}) and env.get("workers"):
        changed["env"] = {"workers": "auto"}
    added: Values = {"learner": _added_to_learner(values.get("learner") or {})}
    added |= {"replay": {"shift": 0}} if values.get("replay") else {}
    if any(name in str(env.get("id")) for name in ("canter/Torcs", "canter.torcs.env:")):
        added["env"] = {"kwargs": {"aids": False, "shaping": False}}
    if any(name in str(env.get("id")) for name in ("canter/Mimic", "canter.motion.env:")):
        kwargs: Values = {"action_limit": 1.0, "reward": {"preset": "mimickit"}}
        added |= {"env": {"kwargs": kwargs}, "curriculum": None}
    return merge(_nested(ADDED_IN_VERSION_2), added, values, changed)


def _added_to_learner(names: Collection[str]) -> Values:
    """Return the settings that a version 1 learner lacks, given the `names` of those it has."""
    return merge(*(x for name, x in ADDED_TO_LEARNERS_IN_VERSION_2.items() if name in names))


def _ignored_workers(env: Values) -> bool:
    """Whether version 1 ignored a numeric `env.workers` for `env`. Today that is an error."""
    name = str(env.get("id"))
    if name.startswith("unity:"):
        return True
    is_built_in = name.startswith("canter/") and not name.startswith("canter/Torcs")
    return env.get("backend", "gymnasium") != "gymnasium" or (
        is_built_in and not env.get("wrappers")
    )


def migrated_body(format_name: str, version: int, body: Values) -> Values:
    """Migrate the JSON body of an `agent` or `checkpoint` file that has this `version`."""
    if version != 1:
        return body
    if format_name == "agent":
        return _migrated_agent(body)
    if "agent" not in body:  # The files of ranks other than 0 hold only tensors.
        return body
    own = [key.removeprefix("learner.") for key in body["fixed"]]
    added = {f"learner.{name}": value for name, value in _added_to_learner(own).items()}
    fixed = ADDED_IN_VERSION_2 | added | body["fixed"]
    if inputs := fixed.get("network.inputs"):
        fixed["network.inputs"] = {key: {"per_frame": False} | x for key, x in inputs.items()}
    return body | {"agent": _migrated_agent(body["agent"]), "fixed": fixed}


def _migrated_agent(body: Values) -> Values:
    added = {"network": _nested(ADDED_IN_VERSION_2).get("network", {})}
    parents = [merge(added, parent) for parent in body.get("parents", ())]
    return merge(added, body) | {"parents": parents}


def _nested(dotted: Values) -> Values:
    layers = []
    for key, value in dotted.items():
        for name in reversed(key.split(".")):
            value = {name: value}
        layers.append(value)
    return merge(*layers)
