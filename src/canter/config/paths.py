"""The settings that name files: absolute while in use, and relative where they are stored."""

import os
from collections.abc import Callable
from pathlib import Path

from canter.core.settings import Values
from canter.demos.finding import is_dataset_id
from canter.envs.building.references import reference_to, split_file_reference
from canter.runs.table_copies import is_copy
from canter.tasks import file_argument
from canter.unity.settings import EDITOR, PREFIX


def map_paths(
    values: Values, convert: Callable[[Path, Path], str], folder: Path, env_id: object = None
) -> Values:
    """Return `values` with `convert(path, folder)` applied to every setting that names a file.

    Some built-in environments take a file as an argument. `env_id` identifies the environment if
    `values` has no `env.id` of its own.
    """

    def with_id(section: Values) -> Values:
        return section | ({"id": reference(section["id"])} if "id" in section else {})

    def reference(value: object) -> object:
        if isinstance(value, dict):
            return with_id(value)
        if isinstance(value, str) and value.startswith(PREFIX) and value != PREFIX + EDITOR:
            return PREFIX + convert(Path(value.removeprefix(PREFIX)), folder)
        parts = split_file_reference(value) if isinstance(value, str) else None
        return f"{convert(parts[0], folder)}:{parts[1]}" if parts else value

    def demos(section: object) -> object:
        if not (isinstance(section, dict) and isinstance(name := section.get("demos"), str)):
            return section
        is_path = not is_dataset_id(name, folder)
        return section | {"demos": convert(Path(name), folder)} if is_path else section

    def files(value: object, key: str) -> object:
        if isinstance(value, list | tuple):
            return [files(each, key) for each in value]
        if isinstance(value, dict) and "path" in value:
            return value | {"path": files(value["path"], key)}
        # A program's bare name is for the system to find.
        if not isinstance(value, str) or (key == "executable" and Path(value).name == value):
            return value
        converted = convert(Path(value), folder)
        return f"./{converted}" if Path(converted).name == converted else converted

    def environment(section: Values, name: object) -> Values:
        env = with_id(section)
        if isinstance(env.get("wrappers"), list | tuple):
            env["wrappers"] = [reference(wrapper) for wrapper in env["wrappers"]]
        key, kwargs = file_argument(section.get("id", name)), env.get("kwargs")
        if key and isinstance(kwargs, dict) and key in kwargs:
            env["kwargs"] = kwargs | {key: files(kwargs[key], key)}
        return env

    values = {key: demos(x) if key in ("cloning", "replay") else x for key, x in values.items()}
    if isinstance(rewards := values.get("rewards"), dict):
        values["rewards"] = {name: demos(section) for name, section in rewards.items()}
    if isinstance(env := values.get("env"), dict):
        values["env"], env_id = environment(env, env_id), env.get("id", env_id)
    evaluation = values.get("evaluation")
    if isinstance(evaluation, dict) and isinstance(held_out := evaluation.get("env"), dict):
        values["evaluation"] = evaluation | {"env": environment(held_out, env_id)}
    if isinstance(curriculum := values.get("curriculum"), dict) and "function" in curriculum:
        function = curriculum["function"]
        function = (reference_to(function) if callable(function) else None) or function
        values["curriculum"] = curriculum | {"function": reference(function)}
    if isinstance(values.get("warm_start"), str):
        values["warm_start"] = convert(Path(values["warm_start"]), folder)
    if isinstance(plugins := values.get("plugins"), list | tuple):
        values["plugins"] = [convert(Path(x), folder) if isinstance(x, str) else x for x in plugins]
    return values


def table_copies(values: Values) -> list[Path]:
    """The copies of Python tables that `values` names, which a folder keeps with those settings."""
    paths: list[Path] = []

    def note(path: Path, folder: Path) -> str:
        paths.append(path)
        return str(path)

    map_paths(values, note, Path())
    return list(filter(is_copy, paths))


def stored(path: Path, folder: Path) -> str:
    """Like `relative`, for a settings file in a folder that keeps its `table_copies`."""
    return path.name if is_copy(path) else relative(path, folder)


def absolute(path: Path, folder: Path) -> str:
    """Return `path` as an absolute path. A relative one starts from `folder`."""
    return str((folder / path.expanduser()).resolve())


def relative(path: Path, folder: Path) -> str:
    """Return `path` relative to `folder`, so that a moved project still finds its files."""
    try:
        return Path(os.path.relpath(path, folder.resolve())).as_posix()
    except ValueError:  # Windows has no relative path between drives.
        return str(path)
