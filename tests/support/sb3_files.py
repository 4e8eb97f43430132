"""Writes small files in the formats of Stable-Baselines3 and PyTorch, with neither installed."""

import base64
import io
import itertools
import json
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from unittest import mock

import gymnasium
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-3, 9, (3,))
PUSH = spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))
MODULES = {
    "PPO": "stable_baselines3.common.policies",
    "A2C": "stable_baselines3.common.policies",
    "MaskablePPO": "sb3_contrib.common.maskable.policies",
    "SAC": "stable_baselines3.sac.policies",
    "TD3": "stable_baselines3.td3.policies",
    "DDPG": "stable_baselines3.td3.policies",
    "DQN": "stable_baselines3.dqn.policies",
}
_STAND_INS = {}


class Spaces(gymnasium.Env):
    """An environment that has the given spaces, and does nothing of interest."""

    def __init__(self, observation=VECTOR, action=PUSH):
        self.observation_space, self.action_space = observation, action

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def named(dotted):
    """A class that `dumps` writes under this name."""
    module, _, name = dotted.rpartition(".")
    parts = module.split(".")
    for parent in (".".join(parts[: n + 1]) for n in range(len(parts))):
        _STAND_INS.setdefault(parent, types.ModuleType(parent))
    return vars(_STAND_INS[module]).setdefault(name, type(name, (), {"__module__": module}))


def instance(dotted, **state):
    made = named(dotted)()
    vars(made).update(state)
    return made


class Call:
    """Is pickled as a call of the function with a dotted name."""

    def __init__(self, dotted, *arguments):
        self.function, self.arguments = named(dotted), arguments

    def __reduce__(self):
        return self.function, self.arguments


class Storage(tuple):
    """Is pickled as a persistent id."""


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        return tuple(value) if isinstance(value, Storage) else None


def dumps(value, protocol=5):
    with mock.patch.dict(sys.modules, _STAND_INS):
        _Pickler(stream := io.BytesIO(), protocol).dump(value)
    return stream.getvalue()


def serialized(value):
    return {":type:": "", ":serialized:": base64.b64encode(dumps(value)).decode()}


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return stream.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tensor(key, shape, strides, offset=0):
    storage = Storage(("storage", named("torch.FloatStorage"), key, "cpu", 0))
    return Call("torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, False, {})


def torch_file(weights, legacy=False):
    """What `torch.save` writes. Each tensor is stored transposed, after one unused value."""
    saved, storages = OrderedDict(), {}
    for key, (name, weight) in enumerate(weights.items()):
        weight = np.array(weight, np.float32, order="F")
        saved[name] = tensor(str(key), weight.shape, tuple(x // 4 for x in weight.strides), 1)
        storages[str(key)] = bytes(4) + weight.tobytes("F")
    if legacy:
        head = b"".join(dumps(x, 2) for x in (2**70, 1001, {}, saved, list(storages)))
        return head + b"".join((len(x) // 4).to_bytes(8, "little") + x for x in storages.values())
    members = {f"archive/data/{key}": content for key, content in storages.items()}
    return zipped({"archive/data.pkl": dumps(saved, 2)} | members)


def layers(name, *sizes):
    """Random weights of an `nn.Sequential` of linear layers and activations."""
    pairs = enumerate(itertools.pairwise(sizes))
    return {k: x for n, (a, b) in pairs for k, x in layer(f"{name}.{2 * n}", b, a).items()}


def layer(name, *shape):
    rng = np.random.default_rng(list(name.encode()))
    weight = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
    return {f"{name}.weight": weight, f"{name}.bias": 0.2 * rng.standard_normal(shape[0])}


def nature_cnn(name, channels, cells, features):
    shapes = {"cnn.0": (32, channels, 8, 8), "cnn.2": (64, 32, 4, 4), "cnn.4": (64, 64, 3, 3)}
    shapes["linear.0"] = features, 64 * cells
    return {k: x for part, shape in shapes.items() for k, x in layer(name + part, *shape).items()}


def weights_of(algorithm, inputs=3, outputs=2):
    """The dense layers of an algorithm's policy. The critics have other sizes than the actor."""
    if algorithm == "DQN":
        return layers("q_net.q_net", inputs, 8, outputs)
    if algorithm in ("PPO", "A2C", "MaskablePPO"):
        actor = layers("mlp_extractor.policy_net", inputs, 8) | layer("action_net", outputs, 8)
        return actor | layers("mlp_extractor.value_net", inputs, 6) | layer("value_net", 1, 6)
    weights = {}
    for owner in ("critic", "critic_target"):
        for index in range(1 if algorithm == "DDPG" else 2):
            weights |= layers(f"{owner}.qf{index}", inputs + outputs, 6, 1)
    if algorithm != "SAC":
        return weights | layers("actor.mu", inputs, 8, outputs)
    heads = layer("actor.mu", outputs, 8) | layer("actor.log_std", outputs, 8)
    return weights | layers("actor.latent_pi", inputs, 8) | heads


def model_members(algorithm, weights, observation=VECTOR, action=PUSH, legacy=False, **data):
    """The members of a model's archive. `data` adds to the algorithm's attributes."""
    usual = {
        "policy_class": {"__module__": MODULES[algorithm]},
        "policy_kwargs": {},
        "observation_space": serialized(observation),
        "action_space": serialized(action),
        "num_timesteps": 4321,
        "gamma": 0.9,
    }
    usual |= {"clip_range": 0.2} if "PPO" in algorithm else {}
    usual |= {"exploration_final_eps": 0.02} if algorithm == "DQN" else {}
    if algorithm in ("TD3", "DDPG"):
        usual |= {
            "policy_delay": 1 + (algorithm == "TD3"),
            "target_noise_clip": 0.5 * (algorithm == "TD3"),
        }
    if algorithm in ("PPO", "A2C") and isinstance(action, spaces.Box):
        weights = {"log_std": np.linspace(-1, -0.5, action.shape[0])} | weights
    return {
        "data": json.dumps(usual | data).encode(),
        "policy.pth": torch_file(weights, legacy),
        "pytorch_variables.pth": torch_file({"log_ent_coef": [-3.0]} if algorithm == "SAC" else {}),
        "_stable_baselines3_version": b"2.9.0",
    }


def write_model(path, algorithm="PPO", weights=None, *arguments, **data):
    weights = weights_of(algorithm) if weights is None else weights
    path.write_bytes(zipped(model_members(algorithm, weights, *arguments, **data)))
    return path


def moments(mean, variance):
    name = "stable_baselines3.common.running_mean_std.RunningMeanStd"
    return instance(name, mean=np.float64(mean), var=np.float64(variance), count=np.float64(1e5))


def normalizer_file(statistics, **state):
    usual = {"norm_obs": True, "norm_reward": True, "clip_obs": 10.0, "epsilon": 1e-8}
    state = usual | {"obs_rms": statistics, "ret_rms": moments(3, 16)} | state
    return dumps(instance("stable_baselines3.common.vec_env.VecNormalize", **state), 4)
