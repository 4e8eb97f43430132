"""Settings as the user wrote them, and the file line or flag that each one came from."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from canter.config.evaluation import with_changes
from canter.config.paths import absolute, map_paths
from canter.config.settings import (
    OPTIONAL_SECTIONS,
)
from canter.config.spelling import with_canonical_kinds
from canter.core.errors import SettingError, UsageError, import_extra
from canter.core.settings import Values, merge
from canter.demos.tables.sources import is_table_object
from canter.envs.building.references import load_file
from canter.envs.errors import blamed_on
from canter.runs.stored_settings import stored_settings
from canter.runs.yaml_files import MAX_DEPTH, KeyPath, parse_yaml, read_yaml

_PLUGIN_FLAG = "--plugin"


class SettingLayers:
    """Unvalidated settings. Each file, flag or argument is a layer that overrides earlier ones.

    Each key remembers its place, such as "run.yaml, line 3" or "--set", for error messages. A path
    is made absolute as it is added. `config.resolve` turns the layers into `Settings`.

    Attributes:
        values: All layers merged, as nested dicts.
        file: The settings file that was added, if any.
        has_data_target: Whether the command's target is the data in `cloning.demos`.
    """

    def __init__(self) -> None:
        self.values: Values = {}
        self._places: dict[KeyPath, str] = {}
        self.file: Path | None = None
        self.has_data_target = False
        self._additions: list[tuple[Values, str]] = []

    def over(self, base: Path | Values) -> "SettingLayers":
        """Return new `SettingLayers`: `base` first, then this object's flags and arguments.

        `base` is a file, or a run's whole settings. This object's own such base is left out.
        """
        layers = SettingLayers()
        if isinstance(base, Path):
            layers.add_file(base)
        else:
            layers.values = merge(base)
        for values, place in self._additions:
            if place == _PLUGIN_FLAG:
                layers.add_plugins(map(Path, values["plugins"]))
            else:
                layers.add(values, place)
        return layers

    def for_evaluation(self) -> "SettingLayers":
        """Return a copy in which `env` has the changes of `evaluation.env`, which is then unset.

        A key of `env` that a flag or an argument sets still overrides a file's `evaluation.env`.
        """
        if not isinstance(changes := self.get("evaluation.env"), dict):
            return self
        asked, layers = SettingLayers(), copy.copy(self)
        for values, place in self._additions:
            asked.add(values, place)
        changes = merge(changes, asked.get("env") or {}, asked.get("evaluation.env") or {})
        env = with_changes(self.get("env") or {}, changes)
        evaluation = self.values["evaluation"] | {"env": None}
        layers.values = self.values | {"env": env, "evaluation": evaluation}
        return layers

    def add_file(self, path: Path) -> None:
        """Add a YAML file. A run's `config.yaml` from an earlier release is migrated."""
        (content, lines), self.file = read_yaml(path), path
        if not isinstance(content, dict):
            found = "is empty" if content is None else f"holds a {type(content).__name__}"
            raise UsageError(
                f"{path} {found}. It should hold settings, such as `env: {{id: ...}}`."
            )
        content = stored_settings(path, content)
        self.values = merge(self.values, self._anchored(content, path.parent))
        self._places |= {key: f"{path}, line {line}" for key, line in lines.items()}

    def add(self, values: Mapping[str, object], place: str) -> None:
        """Add nested values, whose outermost keys may be dotted, as in `{"learner.batch": 64}`.

        An error about one of these keys begins with `place`, unless that is empty.
        """
        if not isinstance(values, Mapping):
            raise UsageError(f"{place} should be a dict, not {type(values).__name__}.")
        values = {key: _native(x, tuple(str(key).split("."))) for key, x in values.items()}
        self._additions.append((values, place))
        for key, value in values.items():
            path = tuple(str(key).split("."))
            nested: Values = {path[-1]: value}
            for name in reversed(path[:-1]):
                nested = {name: nested}
            self.values = merge(self.values, self._anchored(nested, Path.cwd()))
            if value is None and key in OPTIONAL_SECTIONS:
                self.values[key] = None
            if clears_critic(nested):
                self.values["network"]["critic"] = None
            if _is_null(nested, "evaluation", "env"):
                self.values["evaluation"]["env"] = None
            self._places |= dict.fromkeys(_key_paths(nested, ()), place)

    def add_given(self, values: Mapping[str, object], place: str = "") -> None:
        """Like `add`, but skip each None, which stands for an omitted argument or flag."""
        self.add({key: value for key, value in values.items() if value is not None}, place)

    def add_assignment(self, text: str) -> None:
        """Add one `--set KEY=VALUE`, whose value is YAML."""
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"--set {text}: write KEY=VALUE, as in --set learner.batch=64")
        self.add({key.strip(): parse_yaml(value, f"--set {key}")}, "--set")

    def get(self, key: str) -> Any:
        """Return the unvalidated value of a dotted key, or None if it is not set.

        The name of a kind is returned in its registered letter case, such as `sac` for `SAC`.
        """
        # Respelling waits until now, since a plugin may have added the kind after it was written.
        path = key.split(".")
        value: object = with_canonical_kinds({path[0]: self.values.get(path[0])})
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def is_from_caller(self, key: str) -> bool:
        """Whether a dotted key's value comes from `--set` or `settings=`, and not from a file."""
        return self._places.get(tuple(key.split("."))) in ("--set", "settings")

    def add_plugins(self, files: Iterable[Path]) -> None:
        """Append `files` to the `plugins` setting, keeping the plugins that it names already."""
        named = self.get("plugins") or []
        if isinstance(named, list | tuple):
            more = [absolute(file, Path.cwd()) for file in files]
            self.add({"plugins": list(dict.fromkeys([*map(str, named), *more]))}, _PLUGIN_FLAG)

    def load_plugins(self) -> None:
        """Run the Python files that `plugins` names, so that they register their kinds."""
        plugins = self.get("plugins")
        for file in plugins if isinstance(plugins, list | tuple) else ():
            with self.locating(), blamed_on(f"the plugin {file}"):
                load_file(Path(str(file)), "plugins")

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Re-raise a `SettingError` as a `UsageError` that says where the setting was written."""
        try:
            yield
        except SettingError as error:
            raise UsageError(self.located(error)) from None

    def located(self, error: SettingError) -> str:
        """Return the error's message, led by the place where its setting was written."""
        path = tuple(error.key.split("."))
        # The key's own place, or else that of the nearest section around it.
        candidates = [(error.key,), *(path[:length] for length in range(len(path), 0, -1))]
        place = next((self._places[key] for key in candidates if key in self._places), None)
        return f"{place}: {error}" if place else str(error)

    def _anchored(self, values: Values, folder: Path) -> Values:
        """Return `values` with shorthand expanded, and paths made absolute from `folder`."""
        return map_paths(_spelt_out(values), absolute, folder, self.get("env.id"))


def clears_critic(values: Values) -> bool:
    """Whether `values` sets `network.critic` to null.

    Callers need to ask, because `merge` treats a null as an empty section and keeps the old keys.
    """
    return _is_null(values, "network", "critic")


def _is_null(values: Values, name: str, key: str) -> bool:
    return isinstance(section := values.get(name), dict) and section.get(key, {}) is None


def _spelt_out(values: Values) -> Values:
    """Expand `inputs: {x: image}` to `{x: {kind: image}}`, so that a later layer can add keys."""
    network = values.get("network")
    if not (isinstance(network, dict) and isinstance(inputs := network.get("inputs"), dict)):
        return values
    inputs = {key: {"kind": x} if isinstance(x, str) else x for key, x in inputs.items()}
    return values | {"network": network | {"inputs": inputs}}


def _native(value: object, path: KeyPath) -> object:
    """Return the `value` at `path` with NumPy scalars as Python scalars, and paths as strings.

    A table that is given as demonstrations is written to a file, whose path takes its place.
    """
    if len(path) > MAX_DEPTH:
        raise UsageError(f"the settings are nested deeper than the limit of {MAX_DEPTH} levels.")
    is_demos = path[-1] == "demos" and path[0] in ("cloning", "replay", "rewards")
    if is_demos and path != ("rewards", "demos") and is_table_object(value):
        value = import_extra("canter.demos.tables.objects", "demos").write_copy(value)
    if isinstance(value, Mapping):
        return {key: _native(item, (*path, str(key))) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(_native(item, (*path, "")) for item in value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _key_paths(value: object, path: KeyPath) -> Iterator[KeyPath]:
    for key, item in value.items() if isinstance(value, dict) else ():
        yield (*path, str(key))
        yield from _key_paths(item, (*path, str(key)))
