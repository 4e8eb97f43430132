"""Parses the flags of `mlagents-learn`. Nearly every flag stands for a key of the trainer file."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.mlagents.keys import Key, Tree
from canter.mlagents.schema import TrainerFile

_BLOCKS = ("env_settings", "engine_settings", "checkpoint_settings", "torch_settings")
_SPELT_OTHERWISE = {
    "env_path": "--env",
    "load_model": "--load",
    "train_model": "--train",
    "device": "--torch-device",
}


class Flags(NamedTuple):
    """The parsed command line of `canter unity`."""

    keys: Tree
    """The flags that stand for keys of the trainer file, nested as in that file."""
    others: argparse.Namespace
    """Every parsed argument, including those that stand for no key."""


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises a `UsageError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `canter unity --help`.")


def parse_flags(arguments: Sequence[str]) -> Flags:
    parser, places = flag_parser()
    parsed = parser.parse_args(arguments)
    keys: Tree = {Key("debug", "--debug"): True} if parsed.debug else {}
    for name, (block, flag) in places.items():
        if (value := getattr(parsed, name)) is not None:
            keys.setdefault(block, {})[Key(name, flag)] = value
    return Flags(keys, parsed)


def flag_parser() -> tuple[argparse.ArgumentParser, dict[str, tuple[str, str]]]:
    """Return the parser, and the section and flag for each trainer-file key that has a flag."""
    parser = _Parser("canter unity", description="Train a Unity game, as mlagents-learn does.")
    parser.add_argument("file", nargs="?", type=Path, metavar="CONFIG.yaml", help="A trainer file.")
    for flag, description in {
        "--debug": "Say more, and show what the players print.",
        "--deterministic": "Every behaviour takes its most likely action.",
        "--torch": "Accepted, and has no effect.",
        "--tensorflow": "Accepted, and has no effect.",
    }.items():
        parser.add_argument(flag, action="store_true", help=description)
    places = {}
    for block in _BLOCKS:
        group = parser.add_argument_group(block)
        kind: Any = TrainerFile.model_fields[block].annotation
        for name, field in kind.model_fields.items():
            flag = _SPELT_OTHERWISE.get(name, "--" + name.replace("_", "-"))
            form: Values = {"nargs": argparse.REMAINDER} if name == "env_args" else {"metavar": "X"}
            form = {"action": "store_true"} if field.annotation is bool else form
            usual = f" [{field.default}]" if field.default else ""
            group.add_argument(
                flag, dest=name, default=None, help=field.description + usual, **form
            )
            places[name] = block, flag
    _add_own(parser.add_argument_group("beyond mlagents-learn 1.1"))
    return parser, places


def _add_own(group: argparse._ArgumentGroup) -> None:
    files: Values = {"metavar": "FILE", "type": Path}
    group.add_argument("--curriculum", **files, help="Lessons in the format of release 0.16.")
    group.add_argument("--sampler", **files, help="Samplers in the format of release 0.16.")
    group.add_argument(
        "--plugin", **files, action="append", help="A Python file that registers side channels."
    )
    group.add_argument(
        "--max-message", metavar="MIB", help="The largest message from a player. [256]"
    )
    group.add_argument(
        "--interleaved",
        choices=("true", "false"),
        help="Uncompressed images come pixel by pixel. [from package 3.0.0 to 4.0.0]",
    )
