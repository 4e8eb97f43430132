"""ONNX models act as their agents do. Here they are called as a user would, with nothing else."""

import json
import sys

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import RIDDLE, WALK, restless_agent, tiny
from pytest import approx
from riddle import Riddle

import canter
from canter import extend
from canter.agent.file import Provenance
from canter.networks.composed import ComposedPolicy

VECTOR = spaces.Box(-3, 3, (3,))
MIXED = spaces.Dict(
    aim=spaces.Box(np.float32([0, -3]), np.float32([5, -1])),
    gear=spaces.Discrete(3, start=-1),
    keys=spaces.MultiDiscrete([[2, 3]], start=[[4, -5]]),
    count=spaces.Box(0, 3, (), np.int32),
    free=spaces.Box(-np.inf, np.inf, (1,)),
)
NESTED = spaces.Dict(
    deep=spaces.Dict(level=spaces.Box(990, 1010, ()), lit=spaces.Box(0, 1, (2,), bool)),
    pair=spaces.Tuple([spaces.Discrete(3, start=-3), spaces.MultiBinary(2)]),
    here=VECTOR,
    there=VECTOR,
    secret=VECTOR,
)
ROLES = {"there": {"relative_to": "here", "goal": True}, "secret": {"critic_only": True}}
ENTITIES = spaces.Dict(some=spaces.Sequence(VECTOR), rows=spaces.Box(-1, 1, (3, 2)))


def picture(*shape, dtype=np.uint8):
    return spaces.Box(0, 255 if dtype is np.uint8 else 1, shape, dtype)


CASES = {
    "residual blocks": (spaces.Box(-1, 1, (3,)), MIXED, {"residual": True}),
    "every leaf and action": (NESTED, MIXED, {"inputs": ROLES, "layer_norm": True}),
    "all memory": (NESTED, MIXED, {"memory": 5, "previous_action": True, "frames": 3}),
    "state deviation": (
        VECTOR,
        VECTOR,
        {"deviation": "state", "squash": True, "activation": "elu"},
    ),
    "no layers": (VECTOR, spaces.Discrete(3), {"hidden": (), "normalize": False}),
    "greedy": (VECTOR, spaces.Tuple([VECTOR, spaces.MultiBinary(2)]), {"head": "greedy"}),
    "sampler": (NESTED, VECTOR, {"head": "sampler", "inputs": {"here": {"goal": True}}}),
    "entities": (ENTITIES, VECTOR, {"inputs": {"rows": "entities"}, "frames": 2}),
    "gelu": (VECTOR, VECTOR, {"activation": "gelu", "mean_clip": 0.3, "observation_clip": 0.5}),
    "leaky": (VECTOR, VECTOR, {"activation": "leaky_relu", "frames": 3, "frame_padding": "zeros"}),
    "nature": (picture(36, 40, 3), VECTOR, {"vision": "nature", "activation": "swish"}),
    "resnet": (picture(2, 17, 16), VECTOR, {"vision": "resnet", "frames": 2}),
    "grey floats": (picture(20, 21, dtype=np.float32), VECTOR, {"shared_encoder": False}),
    "background": (
        picture(20, 23, 3),
        VECTOR,
        {"subtract_background": True, "image_features": 6, "frames": 2},
    ),
    "own frames": (picture(2, 6, 7, 3), VECTOR, {"frames": 2}),
    "own frames, channels first": (picture(2, 3, 6, 7), VECTOR, {"vision": "flat"}),
}


def by_name(space, value):
    return {name: np.asarray(part) for name, part in space.split(value).items()}


def as_inputs(session, batch):
    """From one dict for each lane, padding a Sequence with NaN."""
    types = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64}
    inputs = {}
    for port in session.get_inputs():
        values = [lane[port.name] for lane in batch]
        if isinstance(port.shape[1:2] and port.shape[1], str):
            most, width = max(map(len, values)), port.shape[2]
            values = [[*rows, *[[np.nan] * width] * (most - len(rows))] for rows in values]
            values = np.reshape(values, (len(batch), most, width))
        inputs[port.name] = np.array(values, types[port.type])
    return inputs


def sample(space, rng):
    """Gymnasium's Sequences have no limit."""
    if isinstance(space, spaces.Dict):
        return {key: sample(part, rng) for key, part in space.items()}
    space.seed(int(rng.integers(2**31)))
    return (
        space.sample(mask=(int(rng.integers(4)), None))
        if isinstance(space, spaces.Sequence)
        else space.sample()
    )


def assert_acts_alike(agent, observation_space, path, lanes=3):
    session, behaviour = onnxruntime.InferenceSession(path), agent.behaviour
    rng, size, branches = (
        np.random.default_rng(0),
        agent.policy.memory.size,
        behaviour.codec.branches,
    )
    memories, memory = [None] * lanes, np.zeros((lanes, size), np.float32)
    for _ in range(5):
        seen = [sample(observation_space, rng) for _ in range(lanes)]
        masks = [[x for n in branches for x in rng.permutation(n) > 0] for _ in range(lanes)]
        batch = [
            by_name(behaviour.observation, each) | {"action_mask": mask, "memory": own}
            for each, mask, own in zip(seen, masks, memory, strict=True)
        ]
        names = [port.name for port in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, as_inputs(session, batch)), strict=True))
        memory = outputs.pop("next_memory", memory)
        for lane in range(lanes):
            action, memories[lane] = agent.act(seen[lane], memories[lane], masks[lane] or None)
            expected = by_name(behaviour.action, action)
            assert outputs.keys() == expected.keys()
            for name, value in expected.items():
                assert outputs[name].dtype == (np.float32 if value.dtype.kind == "f" else np.int64)
                assert outputs[name][lane] == approx(value, abs=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_model_acts_as_its_agent_does(case, tmp_path):
    observation, action, network = CASES[case]
    agent = restless_agent(observation, action, **network)
    for target, package in (("unity", "2"), ("unity", "3"), ("any", None)):
        agreement = agent.export(tmp_path / "model.onnx", target, package=package)
        assert max(agreement.action, agreement.memory) < 5e-5
        assert agreement.ties < 3
        onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert_acts_alike(agent, observation, tmp_path / "model.onnx")


def test_a_composed_agent_is_exported(tmp_path):
    parents = [
        restless_agent(VECTOR, VECTOR, head="sampler", seed=n, frames=2).policy for n in (1, 2)
    ]
    policy = ComposedPolicy(parents, [1.0, -2.0], np.random.default_rng(0))
    agent = canter.Agent(policy, Provenance(learner="compose", step=0))
    agent.export(tmp_path / "model.onnx")
    assert_acts_alike(agent, VECTOR, tmp_path / "model.onnx")


def test_the_metadata_describes_each_input_and_output(cli):
    agent = restless_agent(NESTED, spaces.Discrete(3), inputs=ROLES, memory=2)
    agent.save("agent.safetensors")
    assert (
        "largest difference from the agent is 0 of"
        in cli("export", "agent.safetensors", "--out=m.onnx").out
    )
    described, session = (
        json.loads(cli("inspect", "m.onnx", "--json").out),
        onnxruntime.InferenceSession("m.onnx"),
    )
    for side, ports in (("inputs", session.get_inputs()), ("outputs", session.get_outputs())):
        assert {k: x["shape"] for k, x in described[side].items()} == {
            x.name: x.shape for x in ports
        }
    assert "observation.secret" not in described["inputs"]
    assert described["inputs"]["observation.pair.0"]["dtype"] == "int64"
    assert "from -3 to -1" in described["inputs"]["observation.pair.0"]["meaning"]


@pytest.mark.slow
def test_a_trained_recurrent_masked_agent_scores_the_same_without_canter(tmp_path):
    riddle = {"delay": 2, "mask": True}
    settings = tiny(env={"kwargs": riddle}, network={"memory": 16, "sequence": 4})
    agent = canter.train(RIDDLE, steps=3000, settings=settings)
    agent.export(tmp_path / "model.onnx")
    session, env, returns = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        Riddle(**riddle),
        [],
    )
    for seed in range(40):
        (seen, info), memory, done = env.reset(seed=seed), np.zeros((1, 32), np.float32), False
        while not done:
            fed = {
                "observation": np.float32([seen]),
                "action_mask": np.float32([info["action_mask"]]),
            }
            action, memory = session.run(None, fed | {"memory": memory})
            seen, reward, done, _, info = env.step(action[0])
        returns.append(reward)
    assert returns == canter.evaluate(agent, RIDDLE, 40, settings={"env.kwargs": riddle}).returns


@extend.register("doubling")
class Doubling(extend.Encoder):
    def __init__(self, shape, rng):
        pass

    def __call__(self, values):
        return 2 * values.reshape(len(values), -1)


@pytest.mark.parametrize(
    ("rule", "code", "problem"),
    [
        (None, 2, "Doubling has no export rule. Beside it, write a function"),
        (lambda _, values: values * 2.01, 1, "was not written: it differs from the agent by"),
        (lambda _, values: values.op("Log"), 1, "differs from the agent by"),
        (lambda _, values: values.op("Sqrt") * 0 + values * 2, 1, "differs from the agent by inf"),
        (lambda _, values: values.op("Twice"), 1, "ONNX Runtime cannot run it"),
    ],
)
def test_a_missing_or_wrong_rule_leaves_the_old_file(
    rule, code, problem, cli, monkeypatch, tmp_path
):
    from canter.export.rules import _RULES

    monkeypatch.setattr("canter.export.rules._RULES", _RULES | ({Doubling: rule} if rule else {}))
    restless_agent(VECTOR, VECTOR, inputs={"observation": "doubling"}).save("agent.safetensors")
    (tmp_path / "m.onnx").write_text("old")
    result = cli("export", "agent.safetensors", "--out", "m.onnx")
    assert (result.code, result.out, problem in result.err) == (code, "", True), result.err
    assert (tmp_path / "m.onnx").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_rounding_excuses_only_the_value_that_was_rounded(monkeypatch, tmp_path):
    from canter.export import rules

    half, whole = spaces.Box(-1, 1, (64,), np.float16), spaces.Box(0, 10**6, (1,), np.int32)
    action = spaces.Dict(half=half, whole=whole)
    agent = restless_agent(VECTOR, action, inputs={"observation": "doubling"})
    monkeypatch.setitem(rules._RULES, Doubling, lambda _, values: values * 2)
    assert agent.export(tmp_path / "right.onnx").ties == 0
    monkeypatch.setitem(rules._RULES, Doubling, lambda _, values: values * -2)
    with pytest.raises(canter.RunError, match="differs from the agent"):
        agent.export(tmp_path / "wrong.onnx")


def test_the_check_sees_a_wrong_choice_and_a_memory_that_goes_wrong_later(monkeypatch, tmp_path):
    from canter.export import rules

    agent = restless_agent(VECTOR, spaces.Discrete(4), memory=3)
    forgetful = {
        type(agent.policy.actor.trunk.lstm): lambda x, y, state: rules._lstm(x, y, state * 0)
    }
    with monkeypatch.context() as patch, pytest.raises(canter.RunError, match="differs"):
        patch.setattr(rules, "_RULES", rules._RULES | forgetful)
        agent.export(tmp_path / "model.onnx")
    monkeypatch.setattr("canter.export.heads.FORBIDDEN", 0)
    with pytest.raises(canter.RunError, match="by 1 of the action range"):
        agent.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_ties_are_broken_as_the_agent_breaks_them(tmp_path):
    action = spaces.Tuple([spaces.Box(0, np.array([1, 3]), dtype=int), spaces.Discrete(3)])
    agent = restless_agent(VECTOR, action)
    blank = canter.Agent(jax.tree.map(np.zeros_like, agent.policy), agent.provenance)
    assert blank.export(tmp_path / "model.onnx").ties == 0


def test_bad_input_is_refused_with_the_fix(cli, monkeypatch, tmp_path):
    canter.train(WALK, steps=1, out="run", settings=tiny())
    (tmp_path / "cut.safetensors").write_bytes(
        (tmp_path / "run/agent.safetensors").read_bytes()[:-9]
    )
    (tmp_path / "cut.onnx").write_bytes(b"\x08\x04\x3a\x7f")
    for command, problem in {
        "export cut.safetensors --out m.onnx": "cut short",
        "export run --out run/agent.safetensors": "not the name of an .onnx file",
        "export run --out m.onnx --for unitty": "Did you mean 'unity'",
        "export run --out m.onnx --best": "has not been evaluated",
        "inspect cut.onnx": "is not an ONNX model",
    }.items():
        result = cli(*command.split())
        assert (result.code, problem in result.err) == (2, True), result.err
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install "canter[export]"' in cli("export", "run", "--out", "m.onnx").err
