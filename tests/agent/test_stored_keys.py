"""Names that agent files, result files and checkpoints hold. A failure here means a broken format.

If a Python field must be renamed, keep its stored name with an alias. Never edit a name below.
"""

import dataclasses
import importlib
import inspect
import pkgutil

import equinox as eqx
import numpy as np
import pytest
from gymnasium import spaces
from helpers import restless_agent

from canter import experience, maths, networks
from canter.agent.file import FORMAT, Provenance, write_agent
from canter.agent.result import Comparison, _ResultFile
from canter.networks.composed import ComposedPolicy

NETWORK_KEYS = """hidden activation layer_norm residual normalize normalizer inputs vision
    shared_encoder attention hypernetwork memory previous_action sequence burn_in deviation squash
    mean_scale log_std image_features subtract_background observation_clip mean_clip
    frame_padding"""


def keys(text):
    return set(text.split())


def test_the_json_keys_of_an_agent_file(tmp_path):
    vector = spaces.Box(-1, 1, (2,))
    parent = restless_agent(vector, vector, "sampler", inputs={"observation": "vector"}).policy
    policy = ComposedPolicy([parent], [1.0], np.random.default_rng(0))
    write_agent(tmp_path / "agent", policy, Provenance(learner="compose", step=0))
    _, body = FORMAT.read(tmp_path / "agent")
    assert body.keys() == keys("behaviour network head provenance parents")
    assert body["provenance"].keys() == keys(
        "learner step score rating cut faults trained_with_masks imported_from picked_by "
        "unity_package"
    )
    assert body["parents"][0].keys() == keys("network weight")
    assert body["network"].keys() == body["parents"][0]["network"].keys() == keys(NETWORK_KEYS)
    assert body["network"]["inputs"]["observation"].keys() == keys(
        "kind channels scale normalize per_frame goal critic_only relative_to options"
    )


def test_the_json_keys_of_a_result_file():
    assert _ResultFile.model_fields.keys() == keys("version comparison sha256")
    assert Comparison.model_fields.keys() == keys(
        "winner episodes best_return latest_return partial metric"
    )


@pytest.mark.parametrize("package", [networks, maths, experience], ids=lambda x: x.__name__)
def test_every_saved_array_has_a_declared_name(package):
    never_saved = keys("ActionDistribution Branches Gaussian RawLeaf Demonstrations")
    names_its_own_parts = {"Store"}
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    undeclared = [
        f"{name}.{field.name}"
        for module in modules
        for name, kind in inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
        if issubclass(kind, eqx.Module) and kind.__module__ == module.name
        if name not in never_saved | names_its_own_parts
        for field in dataclasses.fields(kind)
        if not (field.metadata.get("static") or field.metadata.get("stored_as"))
    ]
    assert not undeclared
