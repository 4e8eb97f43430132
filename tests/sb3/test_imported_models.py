"""Imported agents against SB3's own rules, worked in NumPy. benchmarks/ compares the real SB3."""

import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import rows
from numpy.lib.stride_tricks import sliding_window_view
from pytest import approx
from sb3_files import (
    PUSH,
    VECTOR,
    Call,
    Spaces,
    instance,
    layer,
    layers,
    moments,
    nature_cnn,
    normalizer_file,
    serialized,
    weights_of,
    write_model,
)

import canter
from canter.core.tensors import to_tensors
from canter.runs.yaml_files import read_yaml

SEEN = np.random.default_rng(0).uniform(-3, 9, (12, 3)).astype(np.float32)
MEAN, VARIANCE = np.array([1.0, -2, 3]), np.array([4.0, 9, 0.25])


def relu(x):
    return np.maximum(x, 0)


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def ppo_outputs(weights, x, activation=np.tanh):
    return linear(
        weights, "action_net", activation(linear(weights, "mlp_extractor.policy_net.0", x))
    )


def ppo_actions(weights, x, activation=np.tanh):
    return np.clip(ppo_outputs(weights, x, activation), PUSH.low, PUSH.high)


def ppo_values(weights, x):
    hidden = np.tanh(linear(weights, "mlp_extractor.value_net.0", x))
    return linear(weights, "value_net", hidden)[:, 0]


def stretched(x):
    return PUSH.low + (np.tanh(x) + 1) / 2 * (PUSH.high - PUSH.low)


def two_layers(weights, name, x):
    return linear(weights, f"{name}.2", relu(linear(weights, f"{name}.0", x)))


def cnn(weights, name, images):
    x = images / 255
    for index, stride in ((0, 4), (2, 2), (4, 1)):
        filters, bias = (weights[f"{name}cnn.{index}.{part}"] for part in ("weight", "bias"))
        patches = sliding_window_view(x, filters.shape[2:], (2, 3))[:, :, ::stride, ::stride]
        x = relu(
            np.einsum("bcyxij,ocij->boyx", patches, filters, optimize=True) + bias[:, None, None]
        )
    return relu(linear(weights, f"{name}linear.0", x.reshape(len(x), -1)))


def played(agent, observations, **arguments):
    memory, actions = None, []
    for observation in observations:
        action, memory = agent.act(observation, memory, **arguments)
        actions.append(action)
    return np.array(actions)


def close_to(expected):
    return approx(expected, abs=1e-4)


@pytest.fixture
def imported(tmp_path):
    """Write a model, import it to `tmp_path / "run"`, and load the run's agent."""

    def make(*arguments, statistics=None, env=None, **data):
        model, normalizer = write_model(tmp_path / "model.zip", *arguments, **data), None
        if statistics:
            (normalizer := tmp_path / "normalizer.pkl").write_bytes(statistics)
        canter.import_sb3(model, tmp_path / "run", normalizer=normalizer, env=env, force=True)
        return canter.load(tmp_path / "run")

    return make


@pytest.mark.parametrize(("algorithm", "legacy"), [("PPO", False), ("A2C", True)])
def test_a_gaussian_keeps_its_mean_and_deviation_in_the_actions_units(imported, algorithm, legacy):
    agent, weights = imported(algorithm, legacy=legacy), weights_of(algorithm)
    assert played(agent, SEEN) == close_to(ppo_actions(weights, SEEN))
    assert agent.provenance.imported_from == f"Stable-Baselines3 2.9.0, {algorithm}"
    errors = ([0.5, 1.0] - ppo_outputs(weights, SEEN)) / np.exp([-1, -0.5])
    expected = -(errors**2).sum(1) / 2 + 1.5 - math.log(2 * math.pi)
    assert agent.log_prob(SEEN, np.tile([0.5, 1.0], (len(SEEN), 1))) == approx(expected, rel=1e-4)


@pytest.mark.parametrize("algorithm", ["SAC", "TD3", "DDPG"])
def test_an_actor_and_its_critics(imported, tmp_path, algorithm):
    agent, weights = imported(algorithm), weights_of(algorithm)
    if algorithm == "SAC":
        means = linear(weights, "actor.mu", relu(linear(weights, "actor.latent_pi.0", SEEN)))
    else:
        means = two_layers(weights, "actor.mu", SEEN)
    assert played(agent, SEEN) == close_to(stretched(means))
    assert agent.provenance.learner == algorithm.lower()
    both = np.concatenate([SEEN, np.tanh(means)], axis=1)
    values = [two_layers(weights, f"critic.qf{n}", both) for n in range(1 + (algorithm != "DDPG"))]
    assert canter.load_critic(tmp_path / "run").values(SEEN) == close_to(np.min(values, 0)[:, 0])


def test_sac_with_gsde_clips_its_mean(imported, tmp_path):
    weights = {
        k: x for k, x in weights_of("SAC").items() if not k.startswith(("actor.mu", "actor.log"))
    }
    weights |= layer("actor.mu.0", 2, 8) | {"actor.log_std": np.full((8, 2), -3)}
    means = linear(weights, "actor.mu.0", relu(linear(weights, "actor.latent_pi.0", SEEN)))
    assert abs(means).max() > 2.5
    agent = imported("SAC", weights)
    assert played(agent, SEEN) == close_to(stretched(np.clip(means, -2, 2)))


def test_gsde_becomes_a_gaussian_of_its_size(imported):
    weights = weights_of("PPO") | {"log_std": np.full((8, 2), -2)}
    weights["mlp_extractor.policy_net.0.bias"] = np.full(8, 100)  # Each feature is then 1.
    head = imported("PPO", weights).policy.actor.head
    assert np.exp(head.log_std) * [2, 2.5] == approx([math.exp(-2) * math.sqrt(8)] * 2, rel=1e-3)


def test_discrete_actions(imported):
    weights = weights_of("DQN", outputs=5)
    expected = two_layers(weights, "q_net.q_net", SEEN - 3).argmax(1)
    agent = imported("DQN", weights, VECTOR, spaces.Discrete(5))
    assert len(set(expected)) > 1 and played(agent, SEEN - 3).tolist() == expected.tolist()
    logits = ppo_outputs(weights := weights_of("PPO", outputs=5), SEEN)
    agent = imported("PPO", weights, VECTOR, spaces.MultiBinary(5))
    assert (played(agent, SEEN) == (logits > 0)).all()
    agent = imported("MaskablePPO", weights, VECTOR, spaces.MultiDiscrete([3, 2]))
    expected = np.stack([1 + logits[:, 1:3].argmax(1), logits[:, 3:].argmax(1)], axis=1)
    assert (played(agent, SEEN, mask=[0, 1, 1, 1, 1]) == expected).all()
    with pytest.raises(canter.UsageError, match="trained with action masks"):
        agent.act(SEEN[0])


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("GELU", np.vectorize(lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2)),
        ("LeakyReLU", lambda x: np.maximum(x, x / 100)),
        ("SiLU", lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_activations(imported, name, activation):
    agent = imported(
        policy_kwargs={"activation_fn": f"<class 'torch.nn.modules.activation.{name}'>"}
    )
    assert played(agent, SEEN) == close_to(ppo_actions(weights_of("PPO"), SEEN, activation))


def test_layers_that_the_actor_and_the_critic_shared(imported, tmp_path):
    weights = weights_of("PPO", inputs=5) | layers("mlp_extractor.shared_net", 3, 5)
    shared = np.tanh(linear(weights, "mlp_extractor.shared_net.0", SEEN))
    assert played(imported("PPO", weights), SEEN) == close_to(ppo_actions(weights, shared))
    assert canter.load_critic(tmp_path / "run").values(SEEN) == close_to(
        ppo_values(weights, shared)
    )


@pytest.mark.parametrize("mean_return", [3, 200])
def test_vec_normalize(imported, tmp_path, mean_return):
    far, space = np.array([1e8, 0, 0]), spaces.Box(-np.inf, np.inf, (3,), np.float64)
    state = {"clip_obs": 1.5, "epsilon": 0.1, "ret_rms": moments(mean_return, 15.9)}
    statistics = normalizer_file(moments(MEAN + far, VARIANCE), **state)
    agent = imported("PPO", weights := weights_of("PPO"), space, statistics=statistics)
    inputs = np.clip((SEEN - MEAN) / np.sqrt(VARIANCE + 0.1), -1.5, 1.5)
    assert played(agent, SEEN + far) == close_to(ppo_actions(weights, inputs))
    values = canter.load_critic(tmp_path / "run").values(SEEN + far)
    assert values == close_to(4 * ppo_values(weights, inputs))


@pytest.mark.parametrize("stacks_first", [False, True])
def test_stacked_frames_are_found_from_the_environment(imported, stacks_first, tmp_path):
    """The newest frame's statistics would clip the zeros at the start, and the older's do not."""
    mean, variance = (
        np.r_[MEAN + stacks_first, MEAN],
        np.r_[VARIANCE * (1 + 99 * stacks_first), VARIANCE],
    )
    kept = slice(None if stacks_first else 3)
    statistics = normalizer_file(moments(mean[kept], variance[kept]), clip_obs=0.5)
    bounds = (np.repeat(x, 2) for x in (VECTOR.low, VECTOR.high))
    weights, stack = weights_of("PPO", inputs=6), spaces.Box(*bounds)
    agent = imported("PPO", weights, stack, statistics=statistics, env=Spaces())
    earlier = np.concatenate([[0 * MEAN if stacks_first else MEAN], SEEN[:-1]])
    inputs = (np.concatenate([earlier, SEEN], axis=1) - mean) / np.sqrt(variance)
    assert played(agent, SEEN) == close_to(ppo_actions(weights, inputs.clip(-0.5, 0.5)))
    agent.export(tmp_path / "model.onnx")  # It is checked against the agent.


def test_another_environment_or_normalizer_is_not_taken_for_a_stack(imported):
    weights = weights_of("PPO", inputs=6)
    with pytest.raises(canter.UsageError, match="trained for another observation space"):
        imported("PPO", weights, spaces.Box(-77, 77, (6,)), env=Spaces())
    wide, statistics = spaces.Box(-1, 1, (6,)), normalizer_file(moments(MEAN, VARIANCE))
    with pytest.raises(canter.UsageError, match="does not belong"):
        imported("PPO", weights, wide, statistics=statistics, env=Spaces(wide))


@pytest.mark.slow
@pytest.mark.parametrize("has_env", [False, True])
def test_a_dict_with_an_image_and_unshared_extractors(imported, tmp_path, has_env):
    def space(*image):
        camera, bits = spaces.Box(0, 255, image, np.uint8), spaces.MultiBinary(2)
        return [("z", VECTOR), ("camera", camera), ("k", spaces.Discrete(3)), ("bits", bits)]

    weights = weights_of("PPO", inputs=3 + 7 + 3 + 2)
    for half in ("pi", "vf"):
        weights |= nature_cnn(f"{half}_features_extractor.extractors.camera.", 3, 2 * 3, 7)
    given = spaces.Dict(space(44, 52, 3)[::-1], seed=0)  # In another order than the model's.
    statistics = normalizer_file({"z": moments(MEAN, VARIANCE)}, norm_reward=False)
    saved, env = spaces.Dict(space(3, 44, 52)), Spaces(given) if has_env else None
    agent = imported("PPO", weights, saved, statistics=statistics, env=env)
    samples = [given.sample() for _ in range(4)]
    seen = {key: np.array([x[key] for x in samples]) for key in given}

    def features(half):
        name = f"{half}_features_extractor.extractors.camera."
        camera = cnn(weights, name, seen["camera"].transpose(0, 3, 1, 2))
        z = np.clip((seen["z"] - MEAN) / np.sqrt(VARIANCE), -10, 10)
        return np.concatenate([z, camera, np.eye(3)[seen["k"]], seen["bits"]], axis=1)

    assert played(agent, samples) == close_to(ppo_actions(weights, features("pi")))
    if has_env:
        values = canter.load_critic(tmp_path / "run").values(seen)
        assert values == close_to(ppo_values(weights, features("vf")))
        agent.export(tmp_path / "model.onnx")  # It is checked against the agent.


@pytest.mark.slow
def test_an_atari_model_plays_the_preprocessed_screens(imported):
    weights = weights_of("DQN", 5, 6) | nature_cnn("q_net.features_extractor.", 4, 7 * 7, 5)
    stack = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    agent = imported("DQN", weights, stack, spaces.Discrete(6), env="PongNoFrameskip-v4")
    assert agent.behaviour.atari and agent.behaviour.frame_stack == 4
    rng = np.random.default_rng(0)
    screens = (rng.random((12, 84, 84)) < rng.random((12, 1, 1)) ** 4).astype(np.uint8) * 255
    padded = np.concatenate([0 * screens[:3], screens])
    stacks = np.stack([padded[n : n + 4] for n in range(12)])
    values = two_layers(weights, "q_net.q_net", cnn(weights, "q_net.features_extractor.", stacks))
    assert played(agent, screens).tolist() == values.argmax(1).tolist()


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (np.float64(2e-4), (2e-4, "constant")),
        (
            instance(
                "sb3.utils.FloatSchedule",
                value_schedule=instance("sb3.utils.ConstantSchedule", val=2e-4),
            ),
            (2e-4, "constant"),
        ),
        (
            instance("sb3.utils.LinearSchedule", start=5e-4, end=1e-5, end_fraction=1.0),
            (5e-4, "linear"),
        ),
        (Call("cloudpickle.function", "constant_fn.<locals>.func", 1e-4), (1e-4, "constant")),
        (Call("cloudpickle.function", "linear_schedule.<locals>.func", 1e-4), (1e-4, "linear")),
        (Call("cloudpickle.function", "steps", 1e-2, 1e-5), (3e-4, "constant")),
    ],
)
def test_the_learning_rate_is_read_from_a_schedule(imported, tmp_path, rate, expected):
    imported(learning_rate=serialized(rate))
    learner = read_yaml(tmp_path / "run/config.yaml")[0]["learner"]
    assert (learner["learning_rate"], learner["schedule"]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_the_run_evaluates_exports_and_is_fine_tuned_from_all_that_it_learned(
    cli, tmp_path, algorithm
):
    push, weights = spaces.Box(-2, 2, (1,)), weights_of(algorithm, outputs=1)
    own = (
        {"n_steps": 64, "n_epochs": 1}
        if algorithm == "PPO"
        else {"train_freq": 50, "buffer_size": 2000}
    )
    write_model(
        tmp_path / "m.zip", algorithm, weights, VECTOR, push, n_envs=2, batch_size=32, **own
    )
    (tmp_path / "n.pkl").write_bytes(normalizer_file(moments(MEAN, VARIANCE)))
    result = cli("import", "m.zip", "--normalizer", "n.pkl", "--env", "Pendulum-v1", "--out", "old")
    assert result.out == f"old: Stable-Baselines3 2.9.0, {algorithm}, 4,321 steps\n"
    assert cli("eval", "old", "--episodes", 1).out.startswith("return -")
    assert cli("export", "old", "--out", "old.onnx").code == 0
    assert "Stable-Baselines3 2.9.0" in cli("inspect", "old").out
    assert "canter train ENV --from old" in cli("resume", "old").err
    frozen = {"learner.learning_rate": 0, "evaluation.every": 0, "metrics.every": 100}
    canter.train("Pendulum-v1", None, 1200, 0, "new", frozen, warm_start="old")
    settings = read_yaml(tmp_path / "new/config.yaml")[0]
    assert (settings["learner"]["batch"], settings["env"]["count"]) == (32, 2)
    assert settings["rewards"]["extrinsic"]["gamma"] == 0.9
    old, new = (canter.load_critic(run)._pipeline for run in ("old", "new"))
    for part in (
        lambda x: x.policy.actor.head.mean,
        lambda x: getattr(x.learner, "critic", None) or x.learner.ensemble.critics[1],
    ):
        assert weights_in(part(old)) == weights_in(part(new))
    assert new.rewards.streams["extrinsic"].moments.count > 1e5
    assert new.policy.preprocessor.moments["observation"].mean == approx(MEAN, abs=0.1)
    if algorithm == "PPO":  # An object is not copied, however many environments the model had.
        canter.train(gymnasium.make("Pendulum-v1"), None, 1, 0, "one", frozen, warm_start="old")
        assert read_yaml(tmp_path / "one/config.yaml")[0]["env"]["count"] == 1
    else:
        assert not [row for row in rows(tmp_path / "new") if row["updates"] and row["step"] <= 1000]
        assert rows(tmp_path / "new")[-1]["policy/temperature"] == approx(math.exp(-3))


def test_a_mask_that_the_model_read_as_an_input_is_read_from_a_copy(imported):
    bits, choice, weights = spaces.MultiBinary(2), spaces.Discrete(2), weights_of("PPO", inputs=5)
    saved = spaces.Dict(action_mask=bits, z=VECTOR)
    with pytest.raises(canter.UsageError, match="a copy under any other key"):
        imported("PPO", weights, saved, choice, env=Open(saved, choice))
    env = Open(spaces.Dict(action_mask=bits, z=VECTOR, copy=bits), choice)
    agent = imported("PPO", weights, saved, choice, env=env)
    expected = ppo_outputs(weights, np.concatenate([np.tile([1, 0], (12, 1)), SEEN - 3], 1))
    actions = played(agent, [{"copy": [1, 0], "z": z} for z in SEEN - 3])
    assert actions.tolist() == expected.argmax(1).tolist()


class Open(Spaces):
    """Its masks allow every action."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0] | {"action_mask": np.ones(2, np.int8)}, {}

    def step(self, action):
        return self.reset()[0], 1.0, False, False, {}


def weights_in(tree):
    return {name: tensor.tobytes() for name, tensor in to_tensors(tree).items()}


def test_a_warm_start_refuses_entries_in_another_order(imported, tmp_path):
    entries = [("b", VECTOR), ("a", VECTOR)]
    imported("PPO", weights_of("PPO", inputs=6), spaces.Dict(entries))
    with pytest.raises(canter.UsageError, match=r"another order: observation\.b, observation\.a"):
        canter.train(Spaces(spaces.Dict(entries[::-1])), steps=1, warm_start=tmp_path / "run")
