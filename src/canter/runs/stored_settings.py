"""Migrates a settings file if it is a run's stored `config.yaml`, and not a user's own file."""

from pathlib import Path

from canter.core.settings import Values, merge
from canter.runs.migrations import migrated_settings
from canter.runs.yaml_files import read_yaml

_FILES_OF_A_RUN = (".canter-run.json", "agent.safetensors", "checkpoints")


def stored_settings(path: Path, content: Values) -> Values:
    """The `content` of the settings file at `path`, migrated if an earlier release stored it."""
    is_stored = any(path.with_name(name).exists() for name in _FILES_OF_A_RUN)
    if not (path.name == "config.yaml" and is_stored):
        return content
    if "version" not in content and path.parent.name.startswith("seed-"):
        content = _like_started_seeds(path, content)
    return migrated_settings(content)


def _like_started_seeds(path: Path, content: Values) -> Values:
    """Fill in the defaults of a seed that had not started when settings version 1 stored it.

    Version 1 wrote out a seed's defaults only once that seed had started. All seeds of a run must
    have the same defaults, so they are taken from a started seed. If there is none, `content` is
    returned as it is.
    """
    for other in sorted(path.parent.parent.glob("seed-*/config.yaml")):
        settings = read_yaml(other)[0]
        if isinstance(settings, dict) and settings.get("version") == 1:
            return merge(settings, content)
    return content
