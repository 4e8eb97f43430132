"""`canter inspect` for ML-Agents trainer files."""

from pathlib import Path

from canter.config.file import plain_settings
from canter.config.resolve import resolve
from canter.config.settings import Settings
from canter.config.targets import YAML_SUFFIXES
from canter.core.settings import Values
from canter.mlagents.config import Config
from canter.mlagents.flags import parse_flags
from canter.mlagents.layers import behaviour_layers
from canter.mlagents.translation import idle_keys
from canter.mlagents.upgrade import form_of
from canter.mlagents.yaml_tree import read_tree


def inspect_trainer_file(path: Path) -> Values | None:
    """Describe the Canter settings that a trainer file translates to. None for any other path."""
    if path.suffix.lower() not in YAML_SUFFIXES or not path.is_file():
        return None
    tree = read_tree(path, warns=False)
    is_canters = tree.keys() & (Settings.model_fields.keys() - {"curriculum"})
    if is_canters or form_of(tree) is None:
        return None
    config = Config.read(parse_flags(["--", str(path)]))
    names = [*config.file.behaviors, *["default_settings"] * bool(config.file.default_settings)]
    settings = {name: resolve(behaviour_layers(config, name, None)) for name in names}
    parameters = config.file.model_dump(mode="json", exclude_none=True)["environment_parameters"]
    return {
        "kind": "settings",
        "format": "mlagents",
        "settings": {str(name): plain_settings(x, Path.cwd()) for name, x in settings.items()},
        "environment_parameters": parameters,
        "without_effect": [
            f"{name}.{x}" for name in names for x in idle_keys(config.trainer(name))
        ],
    }
