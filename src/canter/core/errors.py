"""The errors that Canter raises on purpose, and helpers that format their messages."""

import difflib
import importlib.util
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

_in_command = False


class CanterError(Exception):
    """Base of every error whose message is meant for the user."""


class UsageError(CanterError, ValueError):
    """The request cannot work as given. The command line exits with 2."""


class RunError(CanterError, RuntimeError):
    """Something failed while the work was under way. The command line exits with 1."""


class EnvError(RunError):
    """An environment raised, died, hung, or returned values that do not fit its spaces."""


class SettingError(UsageError):
    """The setting `key` has a bad value. The resolver adds where the user wrote that value."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


@contextmanager
def as_command() -> Iterator[None]:
    """Inside this block, messages name the `canter` command's flags and not Python's arguments."""
    global _in_command
    before, _in_command = _in_command, True
    try:
        yield
    finally:
        _in_command = before


def for_caller(*, command: str, python: str) -> str:
    """Return `command` when Canter runs from the command line, and `python` otherwise.

    Messages use this to name a flag or an argument that the user can really type.
    """
    return command if _in_command else python


def resume_hint(run: str | os.PathLike[str]) -> str:
    """The command or the Python call that resumes the run in the folder `run`."""
    path = os.fspath(run)
    word = f'"{path}"' if " " in path else path  # Every system's shells take double quotes.
    return for_caller(command=f"canter resume {word}", python=f"canter.resume({path!r})")


def setting_hint(key: str, value: object) -> str:
    """The `--set` flag or the Python argument that gives the setting `key` this `value`."""
    text = value if isinstance(value, str) else json.dumps(value)
    return for_caller(command=f"--set {key}={text}", python=f"settings={{{key!r}: {value!r}}}")


def canonical(name: str, options: Iterable[str]) -> str:
    """The one option that equals `name` when letter case is ignored, or else `name` itself."""
    matches = {option for option in options if option.lower() == name.lower()}
    return matches.pop() if len(matches) == 1 else name


def nearest(name: str, options: Iterable[str]) -> str | None:
    """The option that `name` most likely misspells, if any is close."""
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, options: Iterable[str]) -> str:
    """A sentence that offers the nearest option, or lists them all when none is near."""
    options = list(options)
    if match := nearest(name, options):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(options)}."


def install_hint(extra: str) -> str:
    """A sentence that says how to install one of Canter's optional extras with pip."""
    return f'Install it with: pip install "canter[{extra}]"'


def require_extra(module: str, extra: str) -> None:
    """Raise a `UsageError` if an optional `module` is missing, without importing the module."""
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{module} is not installed. {install_hint(extra)}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional `module`. If it is missing, a `UsageError` says to install `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"{error.name} is not installed. {install_hint(extra)}") from None


def exit_code(error: BaseException) -> int:
    """The exit status for `error`: 2 for a usage error, 130 for Ctrl-C, and 1 for a failure.

    A `SystemExit` keeps its own status.
    """
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    return (
        130 if isinstance(error, KeyboardInterrupt) else 2 if isinstance(error, UsageError) else 1
    )
