"""Reading a command's target: a settings file, demonstrations, or an environment in any form."""

import os
import re
from pathlib import Path

import gymnasium

from canter.config.layers import SettingLayers
from canter.core.errors import UsageError, resume_hint
from canter.demos.finding import holds_demonstrations
from canter.demos.tables.sources import is_table_object
from canter.envs.building.references import reference_to
from canter.envs.kinds import is_env_object
from canter.unity.settings import PLAYER_SUFFIXES, PREFIX

YAML_SUFFIXES = (".yaml", ".yml")


def add_target(layers: SettingLayers, target: object) -> object:
    """Add to `layers` the settings that `target` stands for.

    Returns `target` if it is a function, class or environment, which settings cannot hold. For a
    name, a path or a table it returns None.
    """
    if is_table_object(target):
        _add_data(layers, target)
        return None
    if isinstance(target, str | os.PathLike):
        path = Path(target)
        if path.suffix.lower() in YAML_SUFFIXES:
            layers.add_file(path)
            if isinstance(env := layers.values.get("env"), dict):
                env.pop("columns", None)  # They are true only of the run that wrote the file.
        elif (path / "config.yaml").is_file():
            raise UsageError(
                f"{path} is a run. Continue it with `{resume_hint(path)}`, "
                f"or give {path / 'config.yaml'} to use its settings."
            )
        elif re.fullmatch(r"pettingzoo(\.\w+)+", os.fspath(target)):
            layers.add({"env.id": f"{target}:env"}, "")
        elif _is_player(os.fspath(target)):
            layers.add({"env.id": PREFIX + os.fspath(target)}, "")
        elif _is_demonstrations(os.fspath(target)):
            _add_data(layers, os.fspath(target))
        else:
            layers.add({"env.id": os.fspath(target)}, "")
        return None
    if not (is_env_object(target) or callable(target)):
        raise UsageError(
            f"cannot make an environment from {type(target).__name__}. Give an id, "
            "`file.py:make`, a settings file, a function that builds one, an environment, or a "
            "table."
        )
    layers.add({"env.id": None if is_env_object(target) else reference_to(target)}, "")
    return target


def _add_data(layers: SettingLayers, data: object) -> None:
    layers.add({"cloning.demos": data}, "")
    layers.has_data_target = True


def _is_player(name: str) -> bool:
    return name.rstrip("/").lower().endswith(PLAYER_SUFFIXES) and not name.startswith(PREFIX)


def _is_demonstrations(name: str) -> bool:
    """Whether `name` is to be read as demonstrations, and not as an environment's id.

    Any folder counts, so that the error for a wrong folder says that it holds no demonstrations.
    """
    is_folder = os.path.isdir(name)  # noqa: PTH112 - Path's own raises on what is no path at all.
    return name not in gymnasium.registry and (is_folder or holds_demonstrations(name))
