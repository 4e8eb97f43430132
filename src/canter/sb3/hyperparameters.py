"""Translating the arguments of SB3's algorithms, as RL Zoo writes them, into Canter's settings."""

import math
from typing import Any

from canter.core.settings import Values, merge

LEARNERS = {
    "PPO": "ppo", "MaskablePPO": "ppo", "A2C": "ppo", "TRPO": "ppo",
    "SAC": "sac", "TD3": "td3", "DDPG": "ddpg", "DQN": "dqn",
}  # fmt: skip
"""The kind of learner that goes on with each of SB3's algorithms."""

_NO_EFFECT = ("optimize_memory_usage", "verbose", "device", "tensorboard_log", "stats_window_size")
_EPISODE_ROLLOUT = 100


class Translation:
    """The settings that stand for an algorithm's arguments. Those not given have SB3's defaults.

    Attributes:
        settings: Nested settings.
        left: The arguments that no setting stands for.
        notes: Sentences about what is translated only roughly.
    """

    def __init__(self, algorithm: str, arguments: Values) -> None:
        self.left = {k: x for k, x in arguments.items() if k not in _NO_EFFECT}
        self.notes: list[str] = []
        self._envs = int(self._take("n_envs", 1))
        common = {
            "env": {"count": self._envs},
            "learner": {"kind": LEARNERS[algorithm]},
            "rewards": {
                "extrinsic": {"gamma": self._take("gamma", 0.99), "past_time_limits": True}
            },
        }
        match algorithm:
            case "PPO" | "MaskablePPO":
                own: Values = {"learner": self._ppo()}
            case "SAC":
                own = merge(self._replay(3e-4, 256, 1), {"learner": self._sac()})
            case "TD3" | "DDPG":
                own = merge(self._replay(1e-3, 256, 1), {"learner": self._td3(algorithm)})
            case "DQN":
                own = self._replay(1e-4, 32, 4)
                own["learner"] |= self._dqn(own["learner"])
            case _:
                self.notes.append(f"ppo takes the place of {algorithm}, with its own defaults.")
                del common["env"]
                own = {"learner": {"entropy": self._take("ent_coef", 0.0), "final_entropy": None}}
        if self._take("use_sde", False):
            self.notes.append("Canter has no gSDE, and explores with Gaussian noise.")
            self._take("sde_sample_freq", None)
        self.settings = merge(common, own)

    def _take(self, name: str, default: object) -> Any:
        return self.left.pop(name, default)

    def _scheduled(self, name: str, default: float | None) -> tuple[Any, bool]:
        """An argument's first value, and whether it falls to zero, as with `lin_3e-4`."""
        value = self._take(name, default)
        falls = isinstance(value, str) and value.startswith("lin_")
        return (float(value.removeprefix("lin_")) if isinstance(value, str) else value), falls

    def _learning_rate(self, default: float) -> Values:
        rate, falls = self._scheduled("learning_rate", default)
        final = self._take("final_learning_rate", None)
        return ({"final_learning_rate": final} if final else {}) | {
            "learning_rate": rate,
            "critic_learning_rate": None,
            "schedule": "linear" if falls else "constant",
            "final_rate_share": 0.0,
        }

    def _clipping(self, default: float) -> float | None:
        norm = self._take("max_grad_norm", default)
        return None if norm == math.inf else norm

    def _ppo(self) -> Values:
        clip, clip_falls = self._scheduled("clip_range", 0.2)
        value_clip, value_clip_falls = self._scheduled("clip_range_vf", None)
        if value_clip_falls:
            self.notes.append("clip_range_vf stays at its first value.")
        if self.left.get("normalize_advantage", True):
            self._take("normalize_advantage", True)
        target_kl = self._take("target_kl", None)
        return self._learning_rate(3e-4) | {
            "rollout": self._take("n_steps", 2048),
            "batch": self._take("batch_size", 64),
            "epochs": self._take("n_epochs", 10),
            "gae_lambda": self._take("gae_lambda", 0.95),
            "final_gae_lambda": None,
            "clip": clip,
            "final_clip": 0.0 if clip_falls else None,
            "value_clip": value_clip if value_clip and value_clip > 0 else None,
            "entropy": self._take("ent_coef", 0.0),
            "final_entropy": None,
            "value_weight": 2 * float(self._take("vf_coef", 0.5)),  # Canter halves the error.
            "max_grad_norm": self._clipping(0.5),
            "target_kl": target_kl and 1.5 * float(target_kl),  # SB3 stops at this multiple.
            "adaptive_kl": None,
            "wait_for_reward": False,
            "hold": 1,
        }

    def _replay(self, rate: float, batch: int, usual_frequency: int) -> Values:
        frequency, unit = self._take("train_freq", usual_frequency), "step"
        if isinstance(frequency, list | tuple):
            frequency, unit = frequency
        self._take("n_episodes_rollout", None)  # Before 1.0, that came with a frequency of -1.
        if unit == "episode" or frequency == -1:
            frequency = _EPISODE_ROLLOUT
            self.notes.append(f"Updates come every {frequency} steps, and not after each episode.")
        updates = self._take("gradient_steps", 1)
        learner = self._learning_rate(rate) | {
            "rollout": frequency,
            "batch": self._take("batch_size", batch),
            "updates_per_step": 1.0 if updates < 0 else updates / (frequency * self._envs),
            "warmup": self._take("learning_starts", 100),
            "random_share": 0.0,
            "hold": 1,
        }
        size, n_step = self._take("buffer_size", 1_000_000), self._take("n_steps", 1)
        return {"learner": learner, "replay": {"size": size, "n_step": n_step, "shift": 0}}

    def _sac(self) -> Values:
        weight, target = self._take("ent_coef", "auto"), self._take("target_entropy", "auto")
        is_tuned = str(weight).startswith("auto")
        interval = self._take("target_update_interval", 1)
        if interval != 1:
            self.notes.append("The targets move at every update, by a share of tau.")
        return {
            "atoms": None,
            "critic_optimiser": "adam",
            "policy_delay": 1,
            "tau": self._take("tau", 0.005) / interval,
            "temperature": None if is_tuned else weight,
            "initial_temperature": float(weight.partition("_")[2] or 1) if is_tuned else 1.0,
            "target_entropy": None if target == "auto" else target,
        }

    def _td3(self, algorithm: str) -> Values:
        is_twin = algorithm == "TD3"
        if "ornstein" in str(self._take("noise_type", "")).lower():
            self.notes.append("Gaussian noise takes the place of Ornstein-Uhlenbeck noise.")
        noise = self._take("target_policy_noise", 0.2)
        return {
            "atoms": None,
            "critic_optimiser": "adam",
            "tau": self._take("tau", 0.005),
            "policy_delay": self._take("policy_delay", 2 if is_twin else 1),
            "action_noise": self._take("noise_std", 0.0),
            "action_penalty": 0.0,
            "target_noise": noise if is_twin else 0.0,
            "target_noise_clip": self._take("target_noise_clip", 0.5),
        }

    def _dqn(self, learner: Values) -> Values:
        self.notes.append("Canter's dqn is double DQN.")
        interval = self._take("target_update_interval", 10_000)  # SB3 counts environment steps.
        # It moves the target only while it collects, so all updates after a rollout share one.
        steps = max(interval, learner["rollout"] * self._envs)
        return {
            "tau": 1 - (1 - self._take("tau", 1.0)) ** (steps / max(interval, 1)),
            "target_every": max(math.floor(steps * learner["updates_per_step"]), 1),
            "huber": 1.0,
            "max_grad_norm": self._clipping(10.0),
            "epsilon": self._take("exploration_initial_eps", 1.0),
            "final_epsilon": self._take("exploration_final_eps", 0.05),
            "exploration": self._take("exploration_fraction", 0.1),
        }


def normalising(*, observations: bool, rewards: bool, clip: float) -> Values:
    """The settings that do what a `VecNormalize` does, or that turn Canter's normalisers off."""
    return {
        "network": {"normalize": observations, "normalizer": "plain", "observation_clip": clip},
        "rewards": {"extrinsic": {"normalize": rewards, "normalizer": "plain", "unit": "return"}},
    }


PLAIN_NETWORK: Values = {
    "layer_norm": False,
    "subtract_background": False,
    "previous_action": False,
}
"""Turns off what Canter's defaults may add to a network, and SB3's networks lack."""
