"""A trained policy in a user's hands, and the file that holds it."""

import functools
import json
import math
import pickle
import struct

import numpy as np
import pytest
from gymnasium import spaces
from helpers import JAX_TASKS, WALK, new_policy, opened, tiny, weights
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from players import base_port, build_player
from safetensors.numpy import load_file, save_file
from tasks import UNIT, Doors, Quiz, Walk

import canter
from canter.agent.file import FORMAT, Provenance
from canter.runs.tensor_files import TensorFormat

FAR = {"kwargs": {"offset": 1000}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    canter.train(WALK, steps=2048, out=folder, settings=tiny(env=FAR))
    return folder


def untrained(make):
    with opened(make) as envs:
        return canter.Agent(new_policy(envs.env_info.behaviour), Provenance(learner="ppo", step=0))


@pytest.mark.slow
def test_the_normaliser_is_saved_and_evaluation_leaves_it_alone(run, python):
    agent = canter.load(run)
    before = weights(agent)
    assert canter.evaluate(agent, run / "config.yaml").success_rate > 0.7
    assert weights(agent) == before
    script = f"import canter; print(canter.load({str(run)!r}).act([1000.5, 999.5])[0].tolist())"
    assert json.loads(python("-c", script).out) == agent.act([1000.5, 999.5])[0].tolist()


def test_evaluation_is_what_a_plain_loop_over_seeds_gives(run):
    agent, env, expected = canter.load(run), Walk(offset=1000), []
    for seed in range(7, 12):
        observation, _ = env.reset(seed=seed)
        total, done = 0.0, False
        while not done:
            observation, reward, *ends, _ = env.step(agent.act(observation)[0])
            total, done = total + reward, any(ends)
        expected.append(total)
    for count in (1, 2, 16):
        score = canter.evaluate(agent, WALK, 5, 7, settings={"env": FAR | {"count": count}})
        assert score.returns == pytest.approx(expected, abs=1e-3)
    assert (score.mean_return, score.std_return) == pytest.approx(
        (np.mean(expected), np.std(expected)), abs=1e-3
    )


def test_an_agent_refuses_an_environment_with_other_spaces(run):
    with pytest.raises(canter.UsageError, match=r"(?s)agent: .*\[2\].*environment: .*\[3\]"):
        canter.evaluate(canter.load(run), "Pendulum-v1")


def test_more_episodes_than_fit_in_memory_are_refused():
    agent = untrained(f"{JAX_TASKS}:JaxWalk")
    with pytest.raises(canter.UsageError, match="GB of memory"):
        canter.evaluate(agent, f"{JAX_TASKS}:JaxWalk", episodes=10**12)


def test_sampling_draws_anew_unless_seeded(run):
    agent = canter.load(run)

    def draw():
        return agent.act([1000, 1000], deterministic=False)[0].tolist()

    assert draw() != draw()
    assert (agent.seed(3), draw(), draw()) == (agent.seed(3), draw(), draw())


def test_a_batch_acts_as_its_members_do(run):
    agent, observations = canter.load(run), np.array([[1000.5, 999.9], [999.8, 1000.1]])
    actions, memory = pickle.loads(pickle.dumps(agent)).act_batch(observations)
    np.testing.assert_allclose(actions, [agent.act(o)[0] for o in observations], atol=1e-6)
    assert memory is None


def test_log_probabilities_are_in_the_environments_units():
    action = spaces.Tuple([spaces.Box(0, 10, (1,)), spaces.Discrete(4, start=1)])
    agent = untrained(lambda: Quiz(UNIT, action, lambda rng: (0.0, None), None))
    deviation = 5 * math.exp(-0.5)
    peak = -math.log(deviation * math.sqrt(2 * math.pi)) + math.log(1 / 4)
    found = agent.log_prob(np.zeros((2, 1)), ([[5], [5 + deviation]], [1, 4]))
    assert found == pytest.approx([peak, peak - 0.5])
    with pytest.raises(canter.UsageError, match=r"action\.1 holds a value outside"):
        agent.log_prob(np.zeros((1, 1)), ([[5]], [0]))


def test_act_obeys_a_mask_from_its_argument_or_from_the_observation():
    agent = untrained(lambda: Doors("observation"))
    observation = {"view": [0.0], "action_mask": [0, 0, 1, 0]}
    assert {agent.act(observation, deterministic=False)[0] for _ in range(20)} == {4}
    assert agent.act(observation, mask=[False, False, False, True])[0] == 5
    for mask, problem in (([1, 1], "2 entries, but should have 4"), ([0] * 4, "forbids every")):
        with pytest.raises(canter.UsageError, match=problem):
            agent.act(observation, mask=mask)


@pytest.mark.slow
def test_an_agent_that_was_trained_with_masks_does_not_act_without_one(tmp_path):
    trained = canter.train(lambda: Doors("method"), steps=128, out=tmp_path, settings=tiny())
    for agent in (trained, canter.load(tmp_path), pickle.loads(pickle.dumps(trained))):
        for call in (agent.act, agent.act_batch, functools.partial(agent.log_prob, actions=[2])):
            with pytest.raises(canter.UsageError, match="mask="):
                call([[0.0]])
    assert trained.act([0.0], mask=[0, 1, 0, 0])[0] == 3


@pytest.mark.slow
@pytest.mark.parametrize(("scene", "masks"), [("grid", True), ("recall", False)])
def test_a_unity_agent_needs_a_mask_only_if_its_game_forbade_an_action(scene, masks, tmp_path):
    player = build_player(tmp_path, f"--scene={scene}")
    env = {"count": 1, "kwargs": {"port": base_port()}}
    agent = canter.train(f"unity:{player}", steps=64, settings=tiny(env=env))
    assert agent.behaviour.masked
    assert agent.provenance.trained_with_masks == masks


@pytest.mark.parametrize(
    ("observation", "problem"),
    [([1, 2, 3], r"shape \(3,\)"), ([1, np.nan], "NaN"), ((np.zeros(2), {}), "ragged")],
)
def test_act_refuses_an_observation_that_does_not_fit(observation, problem, run):
    with pytest.raises(canter.UsageError, match=problem):
        canter.load(run).act(observation)


@pytest.mark.slow
def test_tensor_names_are_stable(run, tmp_path):
    layers = ["body.dense.0", "head.logits", "head.mean"]
    actor = {f"actor.{layer}.{part}" for layer in layers for part in ("weight", "bias")}
    parts = ("count", "mean", "variance", "limit.largest")
    moments = {f"normaliser.moments.observation.{part}" for part in parts}
    assert set(load_file(run / "agent.safetensors")) == actor | moments | {"actor.head.log_std"}

    canter.train(WALK, steps=32, out=tmp_path, settings=tiny("sac"))
    names = set(load_file(tmp_path / "checkpoints/32/state.safetensors"))
    assert names >= {
        "agent.learner.policy.actor.head.log_std.weight",
        "agent.learner.critics.online.1.body.dense.0.bias",
        "agent.learner.critics.target.0.head.weight",
        "agent.learner.log_temperature",
        "agent.learner.optimiser.temperature.second_moment",
        "agent.rewards.streams.extrinsic.running_return",
        "agent.tape.rows.situation.observation.observation",
        "agent.tape.rows.action.continuous",
        "agent.tape.ring.cursor",
        "lanes.actions",
    }


def rewrite(run, path, change, file_format=FORMAT):
    tensors, body = FORMAT.read(run / "agent.safetensors")
    change(body)
    file_format.write(path, tensors, body)


def nest(body):
    for _ in range(200):
        body["network"] = [body["network"]]


BAD_FILES = {
    "cut short": lambda run, path: path.write_bytes((run / "agent.safetensors").read_bytes()[:-1]),
    "not a safetensors file": lambda run, path: path.write_bytes(pickle.dumps([1] * 99)),
    "another program": lambda run, path: save_file({"w": np.zeros(1)}, path),
    "Upgrade Canter": lambda run, path: rewrite(run, path, len, TensorFormat("agent", 99)),
    "format is 'checkpoint'": lambda run, path: rewrite(
        run, path, len, TensorFormat("checkpoint", 1)
    ),
    "limit of 100 levels": lambda run, path: rewrite(run, path, nest),
    "16 MB limit": lambda run, path: path.write_bytes(struct.pack("<Q", 2**25) + bytes(2**25 + 9)),
    "should be float32": lambda run, path: rewrite(
        run, path, lambda body: body["network"].update(hidden=[65536] * 64)
    ),
    "16,777,216 values": lambda run, path: rewrite(
        run, path, lambda body: body["behaviour"]["action"]["root"].update(shape=[10**12])
    ),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_agent_file_is_refused_with_the_reason(problem, run, tmp_path):
    BAD_FILES[problem](run, tmp_path / "bad.safetensors")
    with pytest.raises(canter.UsageError, match=problem):
        canter.load(tmp_path / "bad.safetensors")


def test_an_oversized_agent_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.safetensors").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(canter.UsageError, match="2,048 MB limit"):
        canter.load(tmp_path / "huge.safetensors")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(place=st.floats(0, 1, exclude_max=True), value=st.integers(0, 255))
def test_an_altered_agent_file_is_refused_or_unchanged(place, value, run, tmp_path):
    data = bytearray((run / "agent.safetensors").read_bytes())
    data[int(place * len(data))] = value
    (tmp_path / "altered.safetensors").write_bytes(data)
    try:
        loaded = canter.load(tmp_path / "altered.safetensors")
    except canter.UsageError as error:
        assert "altered.safetensors" in str(error)
    else:
        assert weights(loaded) == weights(canter.load(run))
