"""Upgrades the trainer files of ML-Agents releases up to 0.18 to the current format."""

import logging

from pydantic import TypeAdapter

from canter.core.errors import UsageError, suggest
from canter.core.settings import parse_count
from canter.mlagents.keys import Tree, key_at, located, overlaid, renamed, section
from canter.mlagents.schema import (
    HYPERPARAMETERS,
    MemorySection,
    PPOSection,
    SACSection,
    TrainerFile,
    TrainerSection,
)

log = logging.getLogger(__name__)

_OLD_TOP = ("parameter_randomization", "curriculum")
_NETWORK = ("normalize", "hidden_units", "num_layers", "vis_encode_type")
_RENAMED = {
    "trainer": "trainer_type",
    "pretraining": "behavioral_cloning",
    "play_against_current_self_ratio": "play_against_latest_model_ratio",
    "sampler-type": "sampler_type",
}
_CURIOSITY = {"curiosity_strength": "strength", "curiosity_enc_size": "encoding_size"}
_GONE = ("train_interval", "num_update", "reward_signal_num_update", "summary_path", "model_path")
_HYPERPARAMETERS = (*PPOSection.model_fields, *SACSection.model_fields)
_FLAT = (
    *("trainer", "gamma", "use_recurrent", "use_curiosity", "pretraining"),
    *(*_CURIOSITY, *_GONE, *_NETWORK, *MemorySection.model_fields, *_HYPERPARAMETERS),
)
_LESSON_KEYS = ("measure", "thresholds", "min_lesson_length", "signal_smoothing", "parameters")


def form_of(tree: Tree) -> str | None:
    """The file's format: `current`, `flat`, `curriculum` or `sampler`. None if not ML-Agents'."""
    if tree.keys() & {*TrainerFile.model_fields, _OLD_TOP[0]}:
        return "current"
    inner = {key for block in tree.values() if isinstance(block, dict) for key in block}
    marks = {"thresholds": "curriculum", "sampler-type": "sampler"}
    marks |= dict.fromkeys(("trainer", "batch_size", "hidden_units", "time_horizon"), "flat")
    return "flat" if "default" in tree else next((marks[x] for x in marks if x in inner), None)


def upgraded(tree: Tree) -> tuple[Tree, bool]:
    """Return `tree` in the current format, and whether its behaviours already hold the defaults."""
    form = form_of(tree)
    if form == "curriculum":
        return {"environment_parameters": lessons_of(tree), "default_settings": {}}, False
    if form == "sampler":
        return {"environment_parameters": samplers_of(tree), "default_settings": {}}, False
    if form == "flat":
        default = section(tree, "default")
        blocks = {name: overlaid(default, section(tree, name), deep=False) for name in tree}
        behaviours = {name: _nested(block) for name, block in blocks.items()}
        return {"default_settings": behaviours.pop("default", None), "behaviors": behaviours}, True
    behaviours, curricula = section(tree, "behaviors"), section(tree, "curriculum")
    for name in behaviours:
        behaviours[name] = block = section(behaviours, name)
        if "curriculum" in block:
            curricula[name] = block.pop("curriculum")
        if "trainer" in block:
            behaviours[name] = _nested(block)
    parameters = samplers_of(section(tree, _OLD_TOP[0])) | lessons_of(curricula)
    parameters |= section(tree, "environment_parameters")
    rest = {key: value for key, value in tree.items() if key not in _OLD_TOP}
    return rest | {"behaviors": behaviours, "environment_parameters": parameters}, False


def samplers_of(tree: Tree) -> Tree:
    """Convert an old sampler file to `environment_parameters`."""
    parameters = {}
    for name in tree:
        if name == "resampling-interval":
            log.warning(located(name, "it has no effect, since Unity draws anew at each read."))
            continue
        own = _with_new_names(section(tree, name))
        kind = {key: own.pop(key) for key in list(own) if key == "sampler_type"}
        kind = {
            k: str(x).replace("multirange_uniform", "multirangeuniform") for k, x in kind.items()
        }
        parameters[name] = kind | {"sampler_parameters": own.pop("sampler_parameters", own)}
    return parameters


def lessons_of(tree: Tree) -> Tree:
    """Convert old curricula, which are by behaviour, to `environment_parameters` with lessons."""
    parameters = {}
    for behaviour in tree:
        own = section(tree, behaviour)
        for key in (key for key in own if key not in _LESSON_KEYS):
            raise UsageError(located(key, f"no such setting. {suggest(key, _LESSON_KEYS)}"))
        values, thresholds = section(own, "parameters"), own.get("thresholds")
        threshold = renamed(key_at(own, ["thresholds"]), "threshold")
        shared = {key: x for key, x in own.items() if key not in ("parameters", "thresholds")}
        usual = {"behavior": behaviour, "min_lesson_length": 1, "signal_smoothing": False}
        for name, steps in values.items():
            are_lists = isinstance(steps, list) and isinstance(thresholds, list)
            if not are_lists or len(steps) != len(thresholds) + 1:  # type: ignore[arg-type]
                problem = "should be a list with one value more than `thresholds` has."
                raise UsageError(located(name, problem))
            ends = [overlaid(usual, shared | {threshold: x}) for x in thresholds or ()]
            lessons = [
                {"name": f"Lesson{number}", "value": value, "completion_criteria": end}
                for number, (value, end) in enumerate(zip(steps, [*ends, None], strict=True))
            ]
            parameters[name] = {"curriculum": lessons}
    return parameters


def _nested(flat: Tree) -> Tree:
    """Convert a behaviour from the old flat format to nested sections."""
    known = (*_FLAT, *TrainerSection.model_fields)
    if (kind := flat.get("trainer_type", flat.get("trainer", "ppo"))) == "offline_bc":
        problem = "offline_bc needs no game. Run `canter train` on the .demo file."
        raise UsageError(located(key_at(flat, ["trainer"]), problem))
    for key in (key for key in flat if key not in known):
        raise UsageError(located(key, f"no such setting. {suggest(key, known)}"))
    block = _with_new_names(flat)

    def taken(*names: str) -> Tree:
        return {key: block.pop(key) for key in list(block) if key in names}

    network, memory = taken(*_NETWORK), taken(*MemorySection.model_fields)
    if _is_true(taken("use_recurrent")):
        network["memory"] = memory
    own = HYPERPARAMETERS.get(str(kind), PPOSection).model_fields
    hyperparameters = _update_ratio(block) if kind == "sac" else {}
    hyperparameters = overlaid(hyperparameters, taken(*own))
    for key in taken(*_HYPERPARAMETERS, *_GONE):
        log.warning(located(key, f"it has no effect on {kind}."))
    signals = section(block, "reward_signals") or {"extrinsic": {}}
    if gamma := taken("gamma"):
        signals = signals | {"extrinsic": overlaid(gamma, section(signals, "extrinsic"))}
    curiosity: Tree = {renamed(key, _CURIOSITY[key]): x for key, x in taken(*_CURIOSITY).items()}
    if _is_true(taken("use_curiosity")):
        signals["curiosity"] = overlaid({"strength": 0.01}, curiosity)
    if block.get("self_play"):
        block["self_play"] = _with_new_names(section(block, "self_play"))
    sections = {"hyperparameters": hyperparameters, "network_settings": network}
    sections = {name: overlaid(x, section(block, name)) for name, x in sections.items()}
    return block | sections | {"reward_signals": signals}


def _update_ratio(block: Tree) -> Tree:
    """Convert old SAC's `train_interval` and `num_update` to `steps_per_update`.

    Both keys are removed from `block`.
    """
    if not (key := key_at(block, ["train_interval"]) or key_at(block, ["num_update"])):
        return {}
    try:
        steps, updates = (parse_count(block.pop(name, 1)) for name in _GONE[:2])
        return {renamed(key, "steps_per_update"): steps / updates}
    except (ValueError, ZeroDivisionError):
        raise UsageError(
            located(key, "it and its partner should be whole numbers from 1.")
        ) from None


def _with_new_names(tree: Tree) -> Tree:
    return {renamed(key, _RENAMED.get(key, key)): value for key, value in tree.items()}


def _is_true(entry: Tree) -> bool:
    """Parse the only value in `entry` as a boolean. An empty dict is false.

    Old files are YAML 1.1, in which `yes` and `on` are true as well.
    """
    for key, value in entry.items():
        try:
            return TypeAdapter(bool).validate_python(value)
        except ValueError:
            raise UsageError(located(key, f"should be true or false, not {value!r:.60}.")) from None
    return False
