"""The defaults of PPO and POCA that depend on the task. docs/settings.md has them as a table."""

import math

from canter.core.settings import Values, merge
from canter.learners.base import Problem

_SHORT_RUN = 100_000
_NOISY_DIMENSIONS, _MANY_DIMENSIONS = 4, 8
_HOLDING_STEPS = 60_000
"""Held noise biases the policy's gradient, so it serves only at the start, to find the reward."""
_FOR_CHOICES: Values = {"learner": {"hold_share": 0.33}}
"""Noise that is held through a whole episode teaches a policy the same choice in every state."""


def defaults_for(problem: Problem) -> Values:
    """Return the defaults for the problem's spaces, network, time limit and budget."""
    hold_until = float(f"{min(0.2, _HOLDING_STEPS / problem.steps):.2g}")
    defaults: Values = {"learner": {"rollout": problem.rollout_for(2048), "hold_until": hold_until}}
    dimensions = problem.behaviour.codec.continuous
    if problem.is_plain:
        defaults = merge(defaults, _for_any_actions(problem), _for_size(problem))
        return merge(defaults, _for_gaussian(dimensions) if dimensions else _FOR_CHOICES)
    if dimensions:
        defaults["learner"] |= {"learning_rate": 5e-4, "batch": 128, "entropy": 0.0}
    if problem.has_images:
        defaults["learner"] |= {"learning_rate": 5e-4, "epochs": 4}
        defaults["network"] = {"hidden": [128], "activation": "relu"}
    if problem.has_only_cameras:
        defaults["network"] |= {"image_features": 128, "subtract_background": True}
    return defaults


def _for_any_actions(problem: Problem) -> Values:
    # A lower discount than 0.99 would change which policy is best, and a higher one than 0.995
    # makes the values too noisy to learn.
    gamma = min(max(1 - 2 / (problem.max_steps or 1), 0.99), 0.995)
    return {
        "learner": {"critic_learning_rate": 3e-3, "hold": problem.suitable_hold},
        "rewards": {"extrinsic": {"gamma": round(gamma, 4)}},
    }


def _for_size(problem: Problem) -> Values:
    if problem.behaviour.codec.continuous > _MANY_DIMENSIONS:
        learner = {"rollout": problem.rollout_for(4096), "batch": 512, "epochs": 5}
        return {"learner": learner, "network": {"hidden": [128, 128]}}
    if problem.steps <= _SHORT_RUN:  # Each update can change the policy only so much.
        return {"learner": {"rollout": problem.rollout_for(1024), "batch": 128}}
    return {}


def _for_gaussian(dimensions: int) -> Values:
    """Entropy, divergence and the noise's variance are all sums over the action's dimensions."""
    log_std = max(math.log(dimensions**-0.5), -1.2)
    return {
        "learner": {
            # Without a bonus the Gaussian narrows on the first gait that works. With a lasting one
            # it would widen without limit wherever the best action is at a bound.
            "entropy": round(min(0.01, 0.03 / dimensions), 4),
            "final_entropy": 0.0,
            # Trusting the critic more keeps the noise of later actions out of the advantages. That
            # pays where there are more dimensions of noise, and as the critic improves.
            "gae_lambda": 0.87 if dimensions > _NOISY_DIMENSIONS else 0.95,
            "final_gae_lambda": 0.8,
            "adaptive_kl": round(max(0.02, 0.0025 * dimensions), 4),
        },
        "network": {"activation": "swish", "log_std": round(log_std, 2)},
    }
