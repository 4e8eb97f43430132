"""The defaults for `canter/Mimic-v0`, which are tuned for the time until a clip is performed."""

import math

from canter.config.layers import SettingLayers
from canter.core.behaviour import Behaviour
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
    # Any other key asks for another kind of curriculum, and null asks for none.
    given = layers.values.get("curriculum", {})
    is_wanted = isinstance(given, dict) and given.keys() <= {"focus"}
    defaults: Values = {"curriculum": {"kind": "frames"}} if is_wanted else {}
    if kind not in (None, "ppo") or layers.get("preset"):
        return defaults
    # A step of the whole batch has a fixed cost of some dozens of lanes' physics.
    is_batch = not layers.get("env.wrappers") and layers.get("env.action_repeat") in (None, 1)
    return merge(
        defaults,
        {"steps": 5_000_000, "evaluation": {"episodes": 32}, "metrics": {"every": 20_000}},
        {"env": {"count": 128}} if is_batch else {},
    )


def env_of_agent(layers: SettingLayers, behaviour: Behaviour) -> Values:
    """Return the `env` settings that an agent needs to act in the environment of `layers`.

    For the humanoid they include the agent's own limit on actions, unless a wrapper may have
    changed that limit.
    """
    if not names_humanoid(layers.get("env.id")) or layers.get("env.wrappers"):
        return behaviour.env_settings
    limit = max(max(leaf.high) for leaf in behaviour.action.leaves.values())
    kwargs = {"kwargs": {"action_limit": limit}} if 0 < limit < math.inf else {}
    return behaviour.env_settings | kwargs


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
        "network": {"hidden": [256, 128], "activation": "swish", "log_std": -1.5},
        # Every step pays, and a loss of balance shows within a second.
        "rewards": {"extrinsic": {"gamma": 0.95}},
    }
