"""Models for Unity, and the statement of its loader's rules that they are checked by."""

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import restless_agent, shared
from onnx import TensorProto, helper, numpy_helper
from pytest import approx

from canter.unity import model_rules

EYE, DIAL = spaces.Box(0, 255, (6, 8, 3), np.uint8), spaces.Box(-1, 1, (2,))
HYBRID = spaces.Tuple([spaces.Box(0, 4, (2,)), spaces.MultiDiscrete([3, 2])])
ALLOWED = np.float32([1, 0, 1, 1, 1])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    agent = restless_agent(spaces.Tuple([EYE, DIAL]), HYBRID, memory=3)
    agent.export(path := tmp_path_factory.mktemp("unity") / "model.onnx", "unity")
    return agent, path


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    fed = {port.name: np.float32(inputs[port.name]) for port in session.get_inputs()}
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, fed), strict=True))


def test_a_model_has_unitys_names_types_and_channel_order(exported):
    agent, path = exported
    pixels, memory = np.random.default_rng(0).integers(256, size=(6, 8, 3)), np.linspace(0, 1, 6)
    planes = pixels.transpose(2, 0, 1) / 255
    outputs = run(
        path, obs_0=[planes], obs_1=[[1, 0]], action_masks=[ALLOWED], recurrent_in=[[memory]]
    )
    (continuous, discrete), memory = agent.act((pixels, [1, 0]), memory, ALLOWED)
    assert {name: (x.dtype.name, x.shape) for name, x in outputs.items() if "actions" in name} == {
        f"{prefix}{half}_actions": (dtype, (1, 2))
        for prefix in ("", "deterministic_")
        for half, dtype in (("continuous", "float32"), ("discrete", "int64"))
    }
    assert {name: x.tolist() for name, x in outputs.items() if "actions" not in name} == {
        "version_number": [3],
        "memory_size": [6],
        "continuous_action_output_shape": [2],
        "discrete_action_output_shape": [[3, 2]],
        "recurrent_out": [[approx(memory, abs=1e-5)]],
    }
    assert outputs["deterministic_continuous_actions"][0] == approx(continuous, abs=1e-4)
    assert outputs["deterministic_discrete_actions"][0].tolist() == discrete.tolist()
    assert [opset.version for opset in onnx.load(path).opset_import] == [9]


@pytest.mark.slow
@pytest.mark.parametrize(
    "network",
    [{}, {"deviation": "state", "squash": True}, {"head": "greedy"}, {"head": "sampler"}],
    ids=str,
)
def test_drawn_actions_are_spread_as_the_agents_are(network, tmp_path):
    has_choices, count = network.get("head") != "sampler", 20_000
    agent = restless_agent(DIAL, HYBRID if has_choices else spaces.Tuple(HYBRID[:1]), **network)
    agent.export(tmp_path / "model.onnx", "unity")
    seen, masks = np.full((count, 2), 0.3), np.tile(ALLOWED, (count, 1))
    onnxruntime.set_seed(0)
    agent.seed(0)
    outputs = run(tmp_path / "model.onnx", obs_0=seen, action_masks=masks)
    drawn, _ = agent.act_batch(seen, mask=masks if has_choices else None, deterministic=False)
    for ours, half in zip(drawn, ("continuous", "discrete"), strict=False):
        theirs = outputs[f"{half}_actions"]
        assert ours.std(0).max() > 0.1
        assert [theirs.mean(0), theirs.std(0)] == [
            approx(x, abs=0.05) for x in (ours.mean(0), ours.std(0))
        ]
    assert not has_choices or 1 not in outputs["discrete_actions"][:, 0]


def test_a_policy_that_remembers_its_action_gives_one_action(tmp_path, caplog):
    restless_agent(DIAL, DIAL, previous_action=True).export(tmp_path / "model.onnx", "unity")
    outputs = run(tmp_path / "model.onnx", obs_0=[[0, 0]], recurrent_in=[[[0, 0]]])
    assert np.array_equal(
        outputs["continuous_actions"], outputs["deterministic_continuous_actions"]
    )
    assert "both give the most likely action" in caplog.text


@pytest.mark.parametrize(
    "name", ["3DBall", "Hallway", "Sorter", "GridWorldColab", "hybrid0vis8vec_2c_2_3d_v2_0"]
)
def test_the_rules_accept_unitys_own_models(name):
    assert model_rules.problems(onnx.load(shared(f"mlagents/onnx/{name}.onnx"))) == []


def named(items, name):
    return next(item for item in items if item.name == name)


def drop_output(name):
    return lambda model: model.graph.output.remove(named(model.graph.output, name))


def set_constant(name, values, dtype=np.float32):
    def change(model):
        source = named(model.graph.node, f"node_{name}").input[0]
        tensor = numpy_helper.from_array(np.array(values, dtype), source)
        named(model.graph.initializer, source).CopyFrom(tensor)
        port = helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        named(model.graph.output, name).CopyFrom(port)

    return change


def first(model, operator):
    return next(node for node in model.graph.node if node.op_type == operator)


def tensor_type(ports, name):
    return named(ports, name).type.tensor_type


def choices_as_floats(model):
    node = named(model.graph.node, "node_discrete_actions")
    node.CopyFrom(helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT))
    tensor_type(model.graph.output, "discrete_actions").elem_type = TensorProto.FLOAT


BREAKS = {
    "opset is 17": lambda m: setattr(m.opset_import[0], "version", 17),
    "operator GRU": lambda m: setattr(first(m, "Tanh"), "op_type", "GRU"),
    "Softmax does not state": lambda m: first(m, "Softmax").ClearField("attribute"),
    "no ceil_mode": lambda m: first(m, "Conv").attribute.append(
        helper.make_attribute("ceil_mode", 1)
    ),
    "outside the file": lambda m: m.graph.initializer[0].external_data.add(key="location"),
    "no input called observation": lambda m: setattr(m.graph.input[0], "name", "observation"),
    "obs_0 is not float32": lambda m: setattr(tensor_type(m.graph.input, "obs_0"), "elem_type", 2),
    "more than its batch": lambda m: setattr(
        tensor_type(m.graph.input, "obs_1").shape.dim[1], "dim_param", "n"
    ),
    "inputs of zeros": lambda m: setattr(
        tensor_type(m.graph.input, "obs_0").shape.dim[2], "dim_value", 7
    ),
    "version_number is 4": set_constant("version_number", [4]),
    "version_number is not float32": set_constant("version_number", [3], np.int64),
    "memory_size is not among": drop_output("memory_size"),
    "recurrent_in does not match": set_constant("memory_size", [8]),
    "recurrent_out does not match": drop_output("recurrent_out"),
    "no output continuous_actions": drop_output("continuous_actions"),
    "should be float32[batch, 3]": set_constant("continuous_action_output_shape", [3]),
    "should be int64[batch, 2]": choices_as_floats,
    "action_masks does not match": set_constant("discrete_action_output_shape", [[3, 3]]),
    "agent's (2, (3, 2))": set_constant("discrete_action_output_shape", [[2, 3]]),
}


@pytest.mark.parametrize("problem", BREAKS)
def test_the_rules_reject_a_model_that_breaks_one(problem, exported):
    model, agent = (
        onnx.load(exported[1]),
        model_rules.AgentSpec({"obs_0": (3, 6, 8), "obs_1": (2,)}, 2, (3, 2)),
    )
    assert model_rules.problems(model, agent) == []
    BREAKS[problem](model)
    assert problem in "; ".join(model_rules.problems(model, agent))


def test_the_rules_compare_sensors(exported):
    agent = model_rules.AgentSpec({"obs_0": (6, 8, 3)}, 2, (3, 2))
    assert len(model_rules.problems(onnx.load(exported[1]), agent)) == 2
