"""A run's `config.yaml`: its resolved settings, from which `canter train` repeats it."""

from pathlib import Path
from typing import Any

from canter.config.paths import map_paths, relative
from canter.config.settings import OPTIONAL_SECTIONS, VERSION, Settings
from canter.core.errors import SettingError
from canter.runs.yaml_files import format_yaml


def plain_settings(settings: Settings, folder: Path) -> dict[str, Any]:
    """As lists, dicts, text and numbers, with paths relative to `folder`."""
    values = _storable(settings.model_dump(), ())
    for section in OPTIONAL_SECTIONS:
        if values[section] is None:
            del values[section]
    return map_paths(values, relative, folder)


def config_text(settings: Settings, folder: Path) -> str:
    header = "# The resolved settings of a Canter run. Paths start from this file's folder.\n"
    return header + format_yaml(plain_settings(settings, folder))


def layers_text(values: dict[str, Any], folder: Path) -> str:
    """For a run that is yet to begin."""
    return format_yaml(map_paths(_storable(values | {"version": VERSION}, ()), relative, folder))


def _storable(value: Any, path: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        return {key: _storable(item, (*path, str(key))) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item, path) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise SettingError(
        ".".join(path),
        f"a run stores only numbers, text, lists and dicts, not a {type(value).__name__}. "
        "Put the code in a file of its own, and name a function there as in `file.py:make`.",
    )
