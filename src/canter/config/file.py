"""Writing a run's `config.yaml`: the resolved settings, from which the run can be repeated."""

from pathlib import Path

from canter.config.paths import map_paths, stored
from canter.config.settings import OPTIONAL_SECTIONS, VERSION, Settings
from canter.core.errors import SettingError
from canter.core.settings import Values
from canter.runs.yaml_files import format_yaml
from canter.tasks import names_humanoid


def plain_settings(settings: Settings, folder: Path) -> Values:
    """Return `settings` as lists, dicts, text and numbers, with paths relative to `folder`."""
    values = _storable_section(settings.model_dump())
    for section in OPTIONAL_SECTIONS:
        if values[section] is None:
            del values[section]
    if names_humanoid(settings.env.id):  # Without the key, it would get its default curriculum.
        values.setdefault("curriculum", None)
    return map_paths(values, stored, folder)


def config_text(settings: Settings, folder: Path) -> str:
    """Return the content of the `config.yaml` of a run in `folder`."""
    header = "# The resolved settings of a Canter run. Paths start from this file's folder.\n"
    return header + format_yaml(plain_settings(settings, folder))


def layers_text(values: Values, folder: Path) -> str:
    """Return the text of a `config.yaml` that holds only `values`, with no defaults added.

    It is for a run that has not yet opened its environment. Paths are made relative to `folder`.
    """
    return format_yaml(map_paths(_storable_section(values | {"version": VERSION}), stored, folder))


def _storable_section(section: Values, path: tuple[str, ...] = ()) -> Values:
    return {key: _storable(item, (*path, str(key))) for key, item in section.items()}


def _storable(value: object, path: tuple[str, ...]) -> object:
    """Return `value` with lists for tuples, or raise if it holds anything but plain data."""
    if isinstance(value, dict):
        return _storable_section(value, path)
    if isinstance(value, list | tuple):
        return [_storable(item, path) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise SettingError(
        ".".join(path),
        f"a run stores only numbers, text, lists and dicts, not a {type(value).__name__}. "
        "Put the code in a file of its own, and name a function there as in `file.py:make`.",
    )
