"""What a `TARGET` stands for: a settings file, an environment's name, a factory or an object."""

import os
from pathlib import Path
from typing import Any

from canter.core.errors import UsageError
from canter.envs.references import reference_to
from canter.envs.source import is_env_object
from canter.training.draft import Draft

YAML_SUFFIXES = (".yaml", ".yml")


def add_target(draft: Draft, target: Any) -> Any:
    """Put `target` into the draft. Returns it if it is a Python factory or object, else None."""
    if isinstance(target, str | os.PathLike):
        path = Path(target)
        if path.suffix.lower() in YAML_SUFFIXES:
            draft.add_file(path)
        elif (path / "config.yaml").is_file():
            raise UsageError(
                f"{path} is a run. Continue it with `canter resume {path}`, "
                f"or give {path / 'config.yaml'} to use its settings."
            )
        else:
            draft.add({"env.id": os.fspath(target)}, "")
        return None
    if not (is_env_object(target) or callable(target)):
        raise UsageError(
            f"cannot make an environment from {type(target).__name__}. Give an id, "
            "`file.py:make`, a settings file, a function that builds one, or an environment."
        )
    draft.add({"env.id": None if is_env_object(target) else reference_to(target)}, "")
    return target
