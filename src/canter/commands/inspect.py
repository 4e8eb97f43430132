"""`canter inspect`: describing a run, agent, model or other file, without running its code."""

import json
from pathlib import Path

import jax

from canter.agent.file import read_agent
from canter.agent.result import read_comparison, run_outcome
from canter.config.file import plain_settings
from canter.config.layers import SettingLayers
from canter.config.resolve import resolve
from canter.config.targets import YAML_SUFFIXES
from canter.core.errors import UsageError, import_extra
from canter.core.recording import Recording, refuse_lfs_pointer
from canter.core.settings import Values, validated
from canter.demos.finding import holds_demonstrations, locate, read_recording
from canter.demos.minari_files import data_folder
from canter.demos.tables.settings import DataSettings
from canter.experience.demonstrations import DemoSettings
from canter.runs.folder import RunFolder
from canter.runs.metrics import read_rows
from canter.runs.seed_folder import SeedFolder
from canter.training.run_writer import read_config
from canter.unity import model_rules
from canter.unity.model_formats import FORMATS, NEWEST


def inspect_path(path: Path) -> Values:
    """Return a description of what `path` holds, as data that JSON can store.

    Its `kind` is `run`, `seeds`, `agent`, `model`, `settings` or `demonstrations`.
    """
    if (parent := SeedFolder(path)).exists:
        return {"kind": "seeds", **parent.content()}
    is_other_folder = path.is_dir() and not RunFolder(path).config.exists()
    if is_other_folder or holds_demonstrations(path.as_posix()):
        return _demonstrations(path.as_posix())
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    if path.is_dir():
        return _run(RunFolder.existing(path))
    if path.suffix.lower() in YAML_SUFFIXES:
        layers = SettingLayers()
        layers.add_file(path)
        return {"kind": "settings", "settings": _settings(layers, path.parent)}
    if path.suffix.lower() == ".safetensors":
        return {"kind": "agent", **_agent(path)}
    if path.suffix.lower() == ".onnx":
        return _model(path)
    raise UsageError(
        f"{path} is no run or dataset, and no .safetensors, .onnx, .yaml, .csv, .parquet, "
        ".demo, .bvh, .glb, .gltf, .fbx or .txt file."
    )


def inspect_table(path: Path, layers: SettingLayers) -> Values:
    """Describe a table: as the `data` section of `layers` says, or without one column by column."""
    inspection = import_extra("canter.demos.tables.inspection", "demos")
    for key in layers.values.keys() - {"data"}:
        raise UsageError(f"--set {key}: only the keys of `data` say how a table is read.")
    with layers.locating():
        data = validated(DataSettings, layers.get("data") or {}, "data")
        try:
            if data.roles():
                return inspection.describe_table(path, data)
            return inspection.list_columns(path, data.decimal)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _model(path: Path) -> Values:
    onnx = import_extra("onnx", "export")
    from google.protobuf.message import DecodeError  # It comes with onnx.

    refuse_lfs_pointer(path)
    try:
        model = onnx.load(path, load_external_data=False)
        notes = json.loads(next((x.value for x in model.metadata_props if x.key == "canter"), "{}"))
        if not model.graph.output:
            raise ValueError
    except (DecodeError, ValueError):
        raise UsageError(f"{path} is cut short, or is not an ONNX model.") from None
    described = {"kind": "model", "opset": max((x.version for x in model.opset_import), default=0)}
    if notes.get("for", "unity") != "unity":
        return described | notes
    format = next((each for each in FORMATS if each.packages == notes.get("packages")), NEWEST)
    problems = model_rules.problems(model, format=format)
    return described | notes | {"packages": format.packages, "unity_problems": problems}


def _demonstrations(name: str) -> Values:
    recording = read_recording(DemoSettings(demos=name, interleaved=False))  # No pixel is shown.
    assert isinstance(recording, Recording)
    rows, episodes = len(recording.first), int(recording.first.sum())
    leaves = recording.observation_space.leaves | recording.action_space.leaves
    is_dataset = data_folder(locate(name)) is not None
    return {
        "kind": "demonstrations",
        "format": "minari" if is_dataset else "demo",
        # Each format's own count: a .demo file counts final observations as steps too.
        "steps": rows - episodes if is_dataset else rows,
        "transitions": rows - episodes,
        "episodes": episodes,
        "mean_return": float(recording.returns.mean()),
        "spaces": {name: str(leaf) for name, leaf in leaves.items()},
        "masked": recording.mask is not None,
    }


def _run(folder: RunFolder) -> Values:
    latest: Values = {}
    for row in read_rows(folder.path):
        latest |= row
    return {
        "kind": "run",
        "step": latest.get("step", 0),
        "checkpoints": folder.checkpoints.steps(),
        "agent": _agent(folder.agent) if folder.agent.exists() else None,
        "best": read_agent(folder.best)[1].model_dump() if folder.best.exists() else None,
        "result": _result(folder) if folder.agent.exists() else None,
        **({"other_behaviours": list(folder.others)} if folder.others else {}),
        "metrics": latest,
        "settings": _settings(read_config(folder), folder.path),
    }


def _result(folder: RunFolder) -> Values:
    outcome, comparison = run_outcome(folder), read_comparison(folder)
    return {
        "agent": outcome["result"],
        "step": outcome["result_step"],
        "comparison": comparison and comparison.model_dump(exclude={"winner"}),
    }


def _agent(path: Path) -> Values:
    policy, provenance = read_agent(path)
    behaviour = policy.behaviour
    leaves = behaviour.observation.leaves | behaviour.action.leaves
    return {
        **provenance.model_dump(),
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(policy.weights)),
        "spaces": {name: str(leaf) for name, leaf in leaves.items()},
        **behaviour.column_places,
        "masked": behaviour.masked,
        "action_repeat": behaviour.action_repeat,
        "frame_stack": behaviour.frame_stack,
        "inputs": [str(each) for each in policy.preprocessor.plan],
        "memory_size": policy.memory.size,
        "network": policy.settings.model_dump(mode="json", exclude={"critic"}),
    }


def _settings(layers: SettingLayers, folder: Path) -> Values:
    with layers.locating():
        return plain_settings(resolve(layers), folder)
