"""Saves SB3's models, with their actions on some observations, for `sb3_import.py`.

The arguments are a folder to write in, and optionally a folder of RL Zoo's trained agents to use.
Each case becomes a `case.pkl` in a folder of its own.
"""

import pickle
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import stable_baselines3 as sb3
import torch
from sb3_tasks import IS_GYM, MaskedNoise, Noise
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

Case = tuple[str, str, str, str, dict]

STEPS = 64
APART = {"share_features_extractor": False}


def cases() -> Iterator[Case]:
    """Yield the algorithm, the policy, the observation, the action and further options."""
    for name in ("PPO", "A2C", "SAC", "TD3", "DDPG", "DQN", *["MaskablePPO"] * (not IS_GYM)):
        action = {"DQN": "discrete", "MaskablePPO": "choices"}.get(name, "box")
        yield name, "Mlp", "vector", action, {}
        yield name, "Mlp", "vector", action, {"wrappers": ["normalize"]}
        yield name, "Cnn", "channels last", action, {}
        # SB3's own replay fails on a Dict with an image under VecNormalize.
        wrappers = ["normalize"] * ("PPO" in name or name == "A2C")
        yield name, "MultiInput", "dict", action, {"wrappers": wrappers, "keys": ["z"]}
    if IS_GYM and sb3.__version__ < "1.8":  # Until then, actor and critic could share layers.
        yield "PPO", "Mlp", "vector", "box", {"policy": {"net_arch": [9, {"pi": [8], "vf": [7]}]}}
    for observation in ("table", "bytes", "discrete", "choices", "bits", "channels last"):
        yield "PPO", "Mlp", observation, "box", {}
    for action in ("discrete", "choices", "bits"):
        yield "PPO", "Mlp", "vector", action, {}
        if not IS_GYM and action != "choices":
            yield "MaskablePPO", "Mlp", "vector", action, {}
    for activation in (nn.ReLU, nn.ELU, nn.SiLU, nn.GELU, nn.LeakyReLU):
        yield "PPO", "Mlp", "vector", "box", {"policy": {"activation_fn": activation}}
    for wrappers in (["stack"], ["normalize", "stack"], ["stack", "normalize"]):
        yield "PPO", "Mlp", "vector", "box", {"wrappers": wrappers}
    yield "PPO", "Mlp", "vector", "box", {"wrappers": ["normalize"], "clip": 1.0}
    yield "PPO", "Mlp", "far", "box", {"wrappers": ["normalize"]}
    yield "PPO", "Mlp", "vector", "box", {"policy": {"net_arch": {"pi": [9], "vf": [7, 8]}}}
    yield "SAC", "Mlp", "vector", "box", {"policy": {"net_arch": {"pi": [], "qf": [7, 8]}}}
    yield "PPO", "Mlp", "vector", "box", {"sde": True}
    yield "PPO", "Mlp", "vector", "box", {"sde": True, "policy": {"squash_output": True}}
    yield "SAC", "Mlp", "vector", "box", {"sde": True}
    yield "PPO", "Cnn", "channels first", "box", {"policy": APART, "wrappers": ["stack"]}
    yield "PPO", "Cnn", "channels last", "box", {"wrappers": ["stack"]}
    yield "PPO", "Cnn", "floats", "box", {"policy": {"normalize_images": False}}
    yield "SAC", "Cnn", "channels last", "box", {"policy": {"share_features_extractor": True}}
    yield "TD3", "MultiInput", "boxes", "box", {"wrappers": ["stack"]}


def trained(name: str, policy: str, observation: str, action: str, options: dict) -> tuple:
    task = (MaskedNoise if name == "MaskablePPO" else Noise)(observation, action)
    env = DummyVecEnv([lambda: task])
    for wrapper in options.get("wrappers", ()):
        if wrapper == "stack":
            env = VecFrameStack(env, 3)
        else:
            env = VecNormalize(
                env, clip_obs=options.get("clip", 10.0), norm_obs_keys=options.get("keys")
            )
    arguments = {"n_steps": 32} if "PPO" in name or name == "A2C" else {
        "buffer_size": 99, "learning_starts": 60, "batch_size": 8, "train_freq": 1,
    }  # fmt: skip
    arguments |= {"use_sde": True} if options.get("sde") else {}
    arguments |= {"n_epochs": 1, "batch_size": 32} if "PPO" in name else {}
    arguments |= {"learning_rate": 1e-5}  # At the usual rates, some outputs saturate at once.
    algorithm = getattr(__import__("sb3_contrib") if name == "MaskablePPO" else sb3, name)
    kwargs = dict(options.get("policy", {}))
    model = algorithm(
        f"{policy}Policy", env, policy_kwargs=kwargs, seed=0, device="cpu", **arguments
    )
    model.learn(64)
    with torch.no_grad():  # A new policy's outputs are near zero, which would hide mistakes.
        for weight in model.policy.parameters():
            weight += torch.randn_like(weight) * (
                0.1 if weight.ndim == 1 else 0.7 / weight[0].numel() ** 0.5
            )
    return model, env, task


def critic_value(model: BaseAlgorithm, seen: object, actions: np.ndarray) -> float:
    seen = model.policy.obs_to_tensor(seen)[0]
    with torch.no_grad():
        if hasattr(model.policy, "predict_values"):
            return model.policy.predict_values(seen).item()
        if hasattr(model, "q_net"):
            return model.q_net(seen).max().item()
        return min(
            model.critic(seen, torch.tensor(model.policy.scale_action(actions)).float())
        ).item()


def save_case(folder: Path, case: Case) -> dict:
    name, _, observation, action, _ = case
    model, env, task = trained(*case)
    model.save(folder / "model.zip")
    unit = 1.0
    if normalizer := model.get_vec_normalize_env():
        normalizer.training = False
        normalizer.save(folder / "normalizer.pkl")
        unit = float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))
    seen, steps = env.reset(), []
    for _ in range(STEPS):
        masks = {"action_masks": task.action_masks()} if name == "MaskablePPO" else {}
        actions = model.predict(seen, deterministic=True, **masks)[0]
        value = unit * critic_value(model, seen, actions)
        steps.append((task.seen, masks.get("action_masks"), actions[0], value))
        seen = env.step(actions)[0]
    return {
        "label": " ".join(map(str, case)).replace("torch.nn.modules.activation.", ""),
        "model": folder / "model.zip",
        "normalizer": normalizer and folder / "normalizer.pkl",
        "env": (type(task).__name__, {"observation": observation, "action": action}),
        "steps": steps,
    }


def zoo_case(file: Path) -> dict:
    """A trained agent's actions on random observations, which spread like those it saw."""
    unused = dict.fromkeys(("learning_rate", "lr_schedule", "clip_range"), lambda _: 0.0)
    algorithm = getattr(sb3, file.parents[1].name.upper())
    model = algorithm.load(file, device="cpu", custom_objects=unused | {"buffer_size": 1})
    space, statistics = model.observation_space, file.with_suffix("") / "vecnormalize.pkl"
    seen = raw = np.random.default_rng(0).standard_normal((STEPS, *space.shape)).astype(space.dtype)
    if statistics.exists():
        normalizer = pickle.loads(statistics.read_bytes())
        normalizer.__dict__.setdefault("norm_obs_keys", None)
        raw = normalizer.unnormalize_obs(seen).astype(space.dtype)
        seen = normalizer.normalize_obs(raw)
    actions = model.predict(seen, deterministic=True)[0]
    return {
        "label": f"{file.parents[1].name} {file.stem}",
        "model": file,
        "normalizer": None,
        "env": None,
        "steps": [(x, None, action, None) for x, action in zip(raw, actions, strict=True)],
    }


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    out, *zoo = map(Path, sys.argv[1:])
    names = ("ppo", "a2c", "sac", "td3", "ddpg", "dqn")
    files = [file for x in zoo for name in names for file in sorted(x.glob(f"{name}/*/*-v?.zip"))]
    for index, source in enumerate(files or cases()):
        (folder := out / f"{index:03}").mkdir(parents=True)
        try:
            case = zoo_case(source) if files else save_case(folder, source)
        except Exception as error:  # No one release of SB3 loads all of the Zoo's files.
            if not files:
                raise
            print(f"SB3 {sb3.__version__} fails on {source}: {error!r:.150}")
            continue
        (folder / "case.pkl").write_bytes(pickle.dumps(case))


if __name__ == "__main__":
    main()
