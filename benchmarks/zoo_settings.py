"""RL Zoo's tuned settings, as parts of jobs for `peer.py`, by environment and learner.

They are from hyperparams/ppo.yml and sac.yml of DLR-RM/rl-baselines3-zoo, at commit 22e3ff2,
which lists the MuJoCo tasks as v4. What they leave out is at SB3's default.
"""

_MUJOCO_POLICY = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": "ReLU",
    "net_arch": {"pi": [256, 256], "vf": [256, 256]},
}
ZOO_SETTINGS = {
    ("CartPole-v1", "PPO"): {
        "envs": 8,
        "steps": 100_000,
        "schedules": ["learning_rate", "clip_range"],
        "arguments": {
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "ent_coef": 0.0,
            "learning_rate": 1e-3,
            "clip_range": 0.2,
        },
    },
    ("Pendulum-v1", "SAC"): {"envs": 1, "steps": 20_000, "arguments": {"learning_rate": 1e-3}},
    ("Pendulum-v1", "PPO"): {
        "envs": 4,
        "steps": 100_000,
        "arguments": {
            "n_steps": 1024,
            "n_epochs": 10,
            "gamma": 0.9,
            "gae_lambda": 0.95,
            "ent_coef": 0.0,
            "learning_rate": 1e-3,
            "clip_range": 0.2,
            "use_sde": True,
            "sde_sample_freq": 4,
        },
    },
    ("LunarLander-v3", "PPO"): {
        "envs": 16,
        "steps": 1_000_000,
        "arguments": {
            "n_steps": 1024,
            "batch_size": 64,
            "n_epochs": 4,
            "gamma": 0.999,
            "gae_lambda": 0.98,
            "ent_coef": 0.01,
        },
    },
    ("Hopper-v5", "PPO"): {
        "envs": 1,
        "steps": 1_000_000,
        "normalize": True,
        "arguments": {
            "n_steps": 512,
            "batch_size": 32,
            "n_epochs": 5,
            "gamma": 0.999,
            "gae_lambda": 0.99,
            "ent_coef": 0.00229519,
            "learning_rate": 9.80828e-05,
            "clip_range": 0.2,
            "max_grad_norm": 0.7,
            "vf_coef": 0.835671,
            "policy_kwargs": _MUJOCO_POLICY,
        },
    },
    ("HalfCheetah-v5", "PPO"): {
        "envs": 1,
        "steps": 1_000_000,
        "normalize": True,
        "arguments": {
            "n_steps": 512,
            "batch_size": 64,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.92,
            "ent_coef": 0.000401762,
            "learning_rate": 2.0633e-05,
            "clip_range": 0.1,
            "max_grad_norm": 0.8,
            "vf_coef": 0.58096,
            "policy_kwargs": _MUJOCO_POLICY,
        },
    },
}
ATARI_PPO = {
    "algo": "PPO",
    "policy": "CnnPolicy",
    "atari": True,
    "frames": 4,
    "envs": 8,
    "steps": 10_000_000,
    "schedules": ["learning_rate", "clip_range"],
    "arguments": {
        "n_steps": 128,
        "batch_size": 256,
        "n_epochs": 4,
        "learning_rate": 2.5e-4,
        "clip_range": 0.1,
        "vf_coef": 0.5,
        "ent_coef": 0.01,
    },
}
