"""Describing a run, an agent or a settings file, without running anything that it names."""

from pathlib import Path
from typing import Any

import jax

from canter.agent.file import read_agent
from canter.core.errors import UsageError
from canter.runs.folder import RunFolder
from canter.runs.metrics import read_rows
from canter.training.archive import read_config
from canter.training.config_file import plain_settings
from canter.training.draft import Draft
from canter.training.targets import YAML_SUFFIXES


def inspect_path(path: Path) -> dict[str, Any]:
    """Plain data, whose `kind` is `run`, `agent` or `settings`."""
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if path.is_dir():
        return _run(RunFolder.existing(path))
    if path.suffix.lower() in YAML_SUFFIXES:
        draft = Draft()
        draft.add_file(path)
        return {"kind": "settings", "settings": _settings(draft, path.parent)}
    if path.suffix.lower() == ".safetensors":
        return {"kind": "agent", **_agent(path)}
    raise UsageError(f"{path} is not a run folder, a .safetensors agent or a .yaml settings file.")


def _run(folder: RunFolder) -> dict[str, Any]:
    latest: dict[str, Any] = {}
    for row in read_rows(folder.path):
        latest |= row
    return {
        "kind": "run",
        "step": latest.get("step", 0),
        "checkpoints": folder.checkpoints.steps(),
        "agent": _agent(folder.agent) if folder.agent.exists() else None,
        "best": read_agent(folder.best)[1].model_dump() if folder.best.exists() else None,
        "metrics": latest,
        "settings": _settings(read_config(folder), folder.path),
    }


def _agent(path: Path) -> dict[str, Any]:
    policy, provenance = read_agent(path)
    behaviour = policy.behaviour
    leaves = behaviour.observation.leaves | behaviour.action.leaves
    return {
        **provenance.model_dump(),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(policy.weights)),
        "spaces": {name: str(leaf) for name, leaf in leaves.items()},
        "masked": behaviour.masked,
        "action_repeat": behaviour.action_repeat,
        "frame_stack": behaviour.frame_stack,
        "inputs": [str(each) for each in policy.preprocessor.plan],
        "memory_size": policy.memory.size,
        "network": policy.settings.model_dump(mode="json"),
    }


def _settings(draft: Draft, folder: Path) -> dict[str, Any]:
    with draft.locating():
        return plain_settings(draft.resolve(), folder)
