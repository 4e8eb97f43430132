"""The defaults for `canter/Mimic-v0`, which are tuned for the time until a clip is performed."""

from canter.config.layers import SettingLayers
from canter.core.settings import Values, merge
from canter.learners.base import Problem
from canter.learners.kinds import is_offline
from canter.tasks import names_humanoid


def run_defaults(layers: SettingLayers, kind: str | None) -> Values:
    """Return the defaults that do not depend on other settings. Empty for any other environment.

    `kind` is the learner that was named, if any.
    """
    if not names_humanoid(layers.get("env.id")) or (kind and is_offline(kind)):
        return {}
    defaults: Values = {} if "curriculum" in layers.values else {"curriculum": {"kind": "frames"}}
    if isinstance(given := layers.get("curriculum"), dict) and given.keys() <= {"focus"}:
        defaults = {"curriculum": {"kind": "frames"}}
    if kind not in (None, "ppo") or layers.get("preset"):
        return defaults
    # A step of the whole batch has a fixed cost of some dozens of lanes' physics.
    is_batch = not layers.get("env.wrappers") and layers.get("env.action_repeat") in (None, 1)
    return merge(
        defaults,
        {"steps": 5_000_000, "evaluation": {"episodes": 32}, "metrics": {"every": 20_000}},
        {"env": {"count": 128}} if is_batch else {},
    )


def ppo_defaults(problem: Problem) -> Values:
    """Return the defaults that take the place of PPO's own."""
    return {
        "learner": {
            "rollout": problem.rollout_for(4096),
            "batch": 512,
            "epochs": 3,
            "critic_learning_rate": 2e-3,
            "adaptive_kl": 0.04,
            "entropy": 0.0,
            "gae_lambda": 0.9,
            "final_gae_lambda": None,
        },
        "network": {"hidden": [128, 128], "activation": "relu", "log_std": -0.7},
        # Every step pays, and a loss of balance shows within a second.
        "rewards": {"extrinsic": {"gamma": 0.95}},
    }
