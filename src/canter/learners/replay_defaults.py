"""The defaults that replay learners share."""

from typing import Any

from canter.learners.base import Problem

DEFAULTS: dict[str, Any] = {
    "env": {"count": 4},
    "learner": {"schedule": "constant", "max_grad_norm": None, "rollout": 8},
    "network": {
        "hidden": [128, 128],
        "activation": "relu",
        "normalize": False,
        "sequence": 16,
        "burn_in": 8,
    },
    "rewards": {"extrinsic": {"normalize": False}},
}


def defaults_for(problem: Problem) -> dict[str, Any]:
    defaults: dict[str, Any] = {"learner": {"rollout": max(32 // problem.lanes, 1)}}
    if problem.has_images:
        defaults["learner"] |= {"batch": 64, "updates_per_step": 0.25, "learning_rate": 3e-4}
    if problem.network.memory:
        defaults["learner"] |= {"updates_per_step": 0.125}
        # Stored states are large, and old ones are stale.
        defaults["replay"] = {"size": 200_000}
    return defaults
