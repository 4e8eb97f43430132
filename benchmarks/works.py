"""The pieces of work that `equal_work.py` times, each stated for Canter and for its peers."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Work:
    env: str
    envs: int
    canter: dict[str, Any]
    peer: dict[str, Any]
    """Part of a job for `peer.py`. What it leaves out is at the peer's default."""
    after: int
    """Steps that are left out of the rate, as they hold compilation and warm-up."""
    steps: dict[str, int]
    """For each contender, enough for some seconds of steady state."""


def ppo(rollout: int, batch: int, epochs: int) -> dict[str, Any]:
    sizes = {"rollout": rollout, "batch": batch, "epochs": epochs}
    return {"kind": "ppo", "learning_rate": 3e-4, **sizes}


def plain_ppo(env: str, canter_steps: int) -> Work:
    network = {"net_arch": {"pi": [64, 64], "vf": [64, 64]}}
    arguments = {"n_steps": 256, "batch_size": 64, "n_epochs": 10, "policy_kwargs": network}
    return Work(
        env,
        envs=8,
        canter={"learner": ppo(256, 64, 10), "network": {"hidden": [64, 64], "activation": "tanh"}},
        peer={"algo": "PPO", "arguments": arguments},
        after=4096,
        steps={"Canter": canter_steps, "SB3": 16_384, "SBX": 24_576},
    )


def actor_critic(kind: str, policy_delay: int, hidden: list[int]) -> dict[str, Any]:
    learner = {"kind": kind, "batch": 256, "warmup": 100, "updates_per_step": 1}
    plain = {"atoms": None, "critic_optimiser": "adam", "hold": 1}
    return {
        "learner": learner | plain | {"policy_delay": policy_delay},
        "network": {"hidden": hidden, "activation": "relu", "layer_norm": False},
        "metrics": {"every": 128},
    }


WORKS = {
    "ppo-cartpole": plain_ppo("CartPole-v1", 122_880),
    "ppo-halfcheetah": plain_ppo("HalfCheetah-v5", 61_440),
    "sac-halfcheetah": Work(
        "HalfCheetah-v5",
        envs=1,
        canter=actor_critic("sac", 1, [256, 256]),
        peer={"algo": "SAC", "arguments": {}},
        after=256,
        steps={"Canter": 1280, "SB3": 704, "SBX": 896},
    ),
    "td3-halfcheetah": Work(
        "HalfCheetah-v5",
        envs=1,
        canter=actor_critic("td3", 2, [400, 300]),
        peer={"algo": "TD3", "arguments": {}},
        after=256,
        steps={"Canter": 1280, "SB3": 768},
    ),
    "dqn-cartpole": Work(
        "CartPole-v1",
        envs=1,
        canter={
            "learner": {
                "kind": "dqn",
                "batch": 32,
                "warmup": 100,
                "updates_per_step": 0.25,
                "learning_rate": 1e-4,
                "schedule": "constant",
                "max_grad_norm": 10,
                "huber": 1,
                "exploration": 0.1,
                "tau": 1,
                "target_every": 2500,
            },
            "network": {"hidden": [64, 64], "activation": "relu", "normalize": False},
            "network.layer_norm": False,
            "replay": {"n_step": 1},
        },
        peer={"algo": "DQN", "arguments": {}},
        after=2000,
        steps={"Canter": 30_000, "SB3": 10_000},
    ),
    "trpo-halfcheetah": Work(
        "HalfCheetah-v5",
        envs=8,
        canter={
            "learner": {
                "kind": "trpo",
                "rollout": 2048,
                "batch": 128,
                "epochs": 10,
                "solver_steps": 15,
                "backtracks": 10,
            },
            "network": {"hidden": [64, 64], "activation": "tanh"},
        },
        peer={"algo": "TRPO", "arguments": {}},
        after=16_384,
        steps={"Canter": 65_536, "sb3-contrib": 32_768},
    ),
    "recurrent-ppo-cartpole": Work(
        "CartPole-v1",
        envs=8,
        canter={
            "learner": ppo(128, 256, 10),
            "network": {"memory": 256, "hidden": [64, 64], "activation": "tanh"},
            "metrics": {"every": 1024},
        },
        peer={
            "algo": "RecurrentPPO",
            "policy": "MlpLstmPolicy",
            "arguments": {"n_steps": 128, "batch_size": 256, "n_epochs": 10},
        },
        after=1024,
        steps={"Canter": 8192, "sb3-contrib": 3072},
    ),
    "pixel-ppo": Work(
        "pixels:Pixels-v0",
        envs=8,
        canter={
            "env.frame_stack": 4,
            "learner": ppo(128, 256, 4),
            "network": {"vision": "nature", "image_features": 512, "hidden": []},
            "metrics": {"every": 1024},
        },
        peer={
            "algo": "PPO",
            "policy": "CnnPolicy",
            "frames": 4,
            "arguments": {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
        },
        after=1024,
        steps={"Canter": 5120, "SB3": 4096},
    ),
}
