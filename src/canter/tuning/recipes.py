"""What is searched if the user gives no space, and the recipes from which that search starts.

Every setting here is declared `traced`, so all trials of a learner share one compiled program.
"""

from collections.abc import Collection, Mapping

from canter.config.evaluation import ESTIMATE
from canter.core.settings import Values
from canter.tuning.space import LEARNER, Range, Space, overlap

LEARNERS = ("ppo", "sac", "td3", "dqn", "pqn", "poca")
"""The learners that are tried if the user names none, as far as they suit the environment."""

GAMMA = "rewards.extrinsic.gamma"
_RATE, _CRITIC_RATE = "learner.learning_rate", "learner.critic_learning_rate"
_LAMBDA, _FINAL_LAMBDA = "learner.gae_lambda", "learner.final_gae_lambda"
_ENTROPY, _CLIP, _KL = "learner.entropy", "learner.clip", "learner.adaptive_kl"
_TAU, _NOISE, _TEMPERATURE = "learner.tau", "learner.action_noise", "learner.initial_temperature"
_EXPLORATION, _EPSILON = "learner.exploration", "learner.final_epsilon"
_EXPECTILE, _BETA = "learner.expectile", "learner.beta"

_RANGES = {
    GAMMA: Range(low=0.9, high=0.9999, log="complement"),
    _RATE: Range(low=5e-5, high=5e-3, log=True),
    _CRITIC_RATE: Range(low=2e-4, high=6e-3, log=True),
    _LAMBDA: Range(low=0.5, high=0.995, log="complement"),
    _FINAL_LAMBDA: Range(low=0.5, high=0.995, log="complement"),
    _ENTROPY: Range(low=1e-4, high=0.1, log=True),
    _CLIP: Range(low=0.1, high=0.4),
    _KL: Range(low=0.005, high=0.1, log=True),
    "learner.target_kl": Range(low=0.002, high=0.1, log=True),
    _TAU: Range(low=0.002, high=0.1, log=True),
    _TEMPERATURE: Range(low=0.005, high=1.0, log=True),
    _NOISE: Range(low=0.05, high=0.6, log=True),
    _EXPLORATION: Range(low=0.03, high=0.8, log=True),
    _EPSILON: Range(low=0.002, high=0.2, log=True),
    _EXPECTILE: Range(low=0.5, high=0.95),
    _BETA: Range(low=0.3, high=10.0, log=True),
    "learner.dropout": Range(low=0.0, high=0.5),
}
"""A learner's space has those of these settings that it has, and whose default is not null."""

_RECIPES: dict[str, dict[str, float]] = {
    # For rewards that come long after the actions that earn them.
    "long horizon": {GAMMA: 0.9999, _LAMBDA: 0.98, _FINAL_LAMBDA: 0.98},
    # For dense rewards, where looking less far ahead takes noise out of the targets.
    "short horizon": {GAMMA: 0.95, _LAMBDA: 0.8, _FINAL_LAMBDA: 0.8},
    # Near the small, steady steps of the learners' own papers.
    "cautious": {
        **{_RATE: 3e-4, _CRITIC_RATE: 3e-4, _FINAL_LAMBDA: 0.95, _ENTROPY: 1e-4},
        **{_KL: 0.01, _TAU: 0.005, _BETA: 0.5},
    },
    "bold": {
        **{_RATE: 2e-3, _CRITIC_RATE: 3e-3, _CLIP: 0.3, _KL: 0.05},
        **{_TAU: 0.03, _EXPLORATION: 0.1, _EXPECTILE: 0.9, _BETA: 5.0},
    },
    "exploring": {
        **{_ENTROPY: 0.04, _TEMPERATURE: 1.0, _NOISE: 0.4},
        **{_EXPLORATION: 0.6, _EPSILON: 0.1},
    },
}
"""Changes to the defaults. A learner takes the keys that are in its space."""

_KEPT = {_ENTROPY: "learner.final_entropy"}
"""Giving the first setting would drop the default of the second, which no trial is meant to do."""


def default_space(defaults: Mapping[str, object], fixed: Collection[str]) -> Space:
    """Return the space of a learner whose resolved settings are `defaults`, by dotted key.

    Each range is widened to hold the default, where its scale can. `fixed` keys are left out.
    """
    space: Space = {}
    if isinstance(defaults.get("learner.schedule"), tuple):  # Its points replace the rate.
        fixed = [*fixed, _RATE]
    # Cloning reads no rewards, and estimates at different discounts cannot be compared.
    if defaults.get(LEARNER) == "bc" or defaults.get("evaluation.metric") == ESTIMATE:
        fixed = [*fixed, GAMMA]
    for key, usual in _RANGES.items():
        value = defaults.get(key)
        if not isinstance(value, int | float) or any(overlap(key, other) for other in fixed):
            continue
        fits_scale = value < 1 if usual.log == "complement" else value > 0
        wider = {"low": min(usual.low, value), "high": max(usual.high, value)}
        space[key] = usual.model_copy(update=wider) if fits_scale else usual
    return space


def starting_points(space: Space, defaults: Values) -> dict[str, Values]:
    """Return `defaults` and each recipe that differs from them, as points of a `default_space`."""
    ranges = {key: each for key, each in space.items() if isinstance(each, Range)}
    usual = {key: min(max(defaults[key], x.low), x.high) for key, x in ranges.items()}
    points = {"defaults": usual}
    for name, recipe in _RECIPES.items():
        if (point := {key: recipe.get(key, x) for key, x in usual.items()}) not in points.values():
            points[name] = point
    return points


def kept_defaults(space: Space, defaults: Values) -> Values:
    """Return the defaults that a trial must spell out, or else its other settings would drop."""
    kept = (other for key, other in _KEPT.items() if key in space)
    return {key: defaults[key] for key in kept if defaults.get(key) is not None}
