"""Reads an ML-Agents trainer file, applies the command-line flags, and validates the result."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from canter.core.errors import UsageError, suggest
from canter.core.settings import Values, invalid
from canter.mlagents.flags import Flags
from canter.mlagents.keys import Tree, key_at, located, overlaid, place_of, section
from canter.mlagents.schema import HYPERPARAMETERS, TrainerFile, TrainerSection
from canter.mlagents.sections import UnknownKeyError
from canter.mlagents.translation import idle_keys
from canter.mlagents.upgrade import lessons_of, samplers_of, upgraded
from canter.mlagents.yaml_tree import read_tree

log = logging.getLogger(__name__)

_MOST_PROBLEMS = 10
_LINK_FLAGS = ("max_message", "interleaved")


@dataclass(frozen=True)
class Config:
    """The validated ML-Agents configuration of one `canter unity` command."""

    file: TrainerFile
    tree: Tree
    """The nested dicts that `file` was validated from. Each `Key` records its line or flag."""
    path: Path | None
    link: Values
    """Canter's own flags for the link to the game, by their names in `env.kwargs`."""

    @classmethod
    def read(cls, flags: Flags) -> Self:
        """Read the files that `flags` name, upgrade older formats, and apply the flags."""
        others = flags.others
        tree, is_whole = upgraded(read_tree(others.file)) if others.file else ({}, False)
        tree = {key: value for key, value in tree.items() if value is not None}
        parameters = section(tree, "environment_parameters")
        for file, convert in ((others.sampler, samplers_of), (others.curriculum, lessons_of)):
            parameters |= convert(read_tree(file)) if file else {}
        tree["environment_parameters"] = {name: _as_lessons(x) for name, x in parameters.items()}
        if others.file is None:
            tree["default_settings"] = {}
        tree = _with_flags(_with_defaults(tree, is_whole=is_whole), flags)
        link = {name: x for name in _LINK_FLAGS if (x := getattr(others, name)) is not None}
        config = cls(_validated(tree), tree, others.file, link)
        config._warn_of_idle_keys()
        config._warn_of_idle_criteria()
        return config

    def trainer(self, behaviour: str) -> TrainerSection:
        """Return the section for `behaviour`, or else `default_settings`.

        Raises a `UsageError` if the file has neither.
        """
        if found := self.file.behaviors.get(behaviour, self.file.default_settings):
            return found
        names = list(self.file.behaviors)
        raise UsageError(
            f"the game has the behaviour '{behaviour}', and {self.path} has no settings for it. "
            "Add it under `behaviors`, or add `default_settings`."
            + (f" The file has: {', '.join(names)}." if names else "")
        )

    def origin(self, behaviour: str, key: str) -> str:
        """Format where a behaviour's dotted `key` was written, as `FILE, line N (key)`."""
        return f"{place_of(self._written_key(behaviour, key))} ({key})".lstrip()

    def _written_key(self, behaviour: str, key: str) -> str:
        """The `Key` in the file for a behaviour's dotted `key`, or the nearest one above it."""
        home = (
            ["behaviors", behaviour] if behaviour in self.file.behaviors else ["default_settings"]
        )
        return key_at(self.tree, [*home, *key.split(".")])

    def _warn_of_idle_keys(self) -> None:
        names = *self.file.behaviors, *[""] * bool(self.file.default_settings)
        keys = (self._written_key(name, x) for name in names for x in idle_keys(self.trainer(name)))
        for warning in dict.fromkeys(located(key, "it has no effect in Canter.") for key in keys):
            log.warning(warning)

    def _warn_of_idle_criteria(self) -> None:
        known = self.file.behaviors
        for name, parameter in self.file.environment_parameters.items():
            for number, lesson in enumerate(parameter.curriculum):
                path = "environment_parameters", name, "curriculum", number, "completion_criteria"
                if not (end := lesson.completion_criteria):
                    continue
                if number == len(parameter.curriculum) - 1:
                    key, problem = key_at(self.tree, path), "it has no effect in the last lesson."
                elif end.behavior not in known and not self.file.default_settings:
                    key = key_at(self.tree, [*path, "behavior"])
                    problem = f"there is no behaviour '{end.behavior}', so this lesson never ends. "
                    problem += suggest(end.behavior, known)
                else:
                    continue
                log.warning(located(key, problem))


def _as_lessons(parameter: object) -> object:
    has_lessons = isinstance(parameter, dict) and not parameter.keys() & {
        "sampler_type",
        "sampler_parameters",
    }
    return parameter if has_lessons else {"curriculum": [{"value": parameter}]}


def _with_defaults(tree: Tree, *, is_whole: bool) -> Tree:
    """Return `tree` with each behaviour's section merged over `default_settings`.

    If `default_settings` has no `reward_signals`, behaviours inherit the extrinsic signal. With
    `is_whole`, the behaviours already hold their defaults, and nothing is merged.
    """
    behaviours = section(tree, "behaviors")
    blocks = {name: _tidied(section(behaviours, name)) for name in behaviours}
    if "default_settings" not in tree:
        return tree | {"behaviors": blocks}
    default = _tidied(section(tree, "default_settings"))
    for name, block in () if is_whole else blocks.items():
        below: Tree = {"reward_signals": {"extrinsic": {}}} | default
        if block.get("trainer_type", kind := below.get("trainer_type", "ppo")) != kind:
            own = HYPERPARAMETERS.get(str(block["trainer_type"]), TrainerSection).model_fields
            inherited = section(below, "hyperparameters").items()
            below["hyperparameters"] = {key: value for key, value in inherited if key in own}
        blocks[name] = overlaid(below, block)
    return tree | {"behaviors": blocks, "default_settings": default}


def _tidied(block: Tree) -> Tree:
    if key := key_at(block, ["framework"]):
        log.warning(located(key, "it has no effect."))
        del block[key]
    for name in ("hyperparameters", "network_settings", "reward_signals"):
        if name in block and block[name] is None:  # All its lines are commented out.
            del block[name]
    if block.get("reward_signals"):  # A signal's bare name switches it on.
        signals = section(block, "reward_signals")
        block["reward_signals"] = {name: section(signals, name) for name in signals}
    return block


def _with_flags(tree: Tree, flags: Flags) -> Tree:
    for name in ("torch", "tensorflow", "train_model"):
        if getattr(flags.others, name):
            log.warning(f"--{name.removesuffix('_model')} has no effect.")
    tree = overlaid(tree, flags.keys)
    saving, asked = section(tree, "checkpoint_settings"), section(flags.keys, "checkpoint_settings")
    if asked.get("initialize_from") and not (asked.get("resume") or asked.get("load_model")):
        # --initialize-from overrides a `resume` in the file, but not the flag --resume.
        saving |= {"resume": False, "load_model": False}
    return tree | {"checkpoint_settings": saving}


def _validated(tree: Tree) -> TrainerFile:
    warnings: list[str] = []
    try:
        file = TrainerFile.model_validate(tree, context=warnings)
    except UnknownKeyError as error:
        raise UsageError(str(error)) from None
    except ValidationError as error:
        problems = []
        above = {x["loc"][:n] for x in error.errors() for n in range(len(x["loc"]))}
        for detail in (x for x in error.errors() if x["loc"] not in above):
            lacking = f"{detail['loc'][-1]} " if detail["type"] == "missing" else ""
            problems.append(located(key_at(tree, detail["loc"]), lacking + invalid(detail)))
        # A mistake in the defaults is one in every behaviour.
        raise UsageError("\n".join(list(dict.fromkeys(problems))[:_MOST_PROBLEMS])) from None
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    return file
