"""Diagnoses common ways in which a run goes wrong, and says what to try."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from canter.report.histories import RunHistory
from canter.training.counters import PHASES

_COLLAPSED = 0.01
"""The entropy counts as collapsed below this fraction of a discrete choice's maximum entropy.

For a continuous action, the limit is the entropy of a Gaussian whose standard deviation is this
fraction of half the action's range.
"""
_LEAST_EXPLAINED, _MOST_SATURATED, _MOST_WAITING = 0.05, 0.8, 0.7
_FEWEST_ROWS = 10
"""The critic is not judged until there are this many rows of metrics."""
_USUAL_SIZES = (1e-3, 1e2)
"""Networks learn badly from unnormalised observations or rewards outside these magnitudes."""
_SCALED = {
    "observation": "network.normalize",
    "reward": "rewards.extrinsic.normalize",
}


class Finding(NamedTuple):
    """One problem found in a run, with advice."""

    title: str
    text: str


def findings(run: RunHistory) -> list[Finding]:
    """Every problem found in `run`.

    Badly scaled inputs cause collapsed entropy, a useless critic and saturated actions, so a bad
    scale is reported in place of those three.
    """
    learning = [*_scale(run)] or [*_entropy(run), *_critic(run), *_saturation(run)]
    return [*learning, *_reward(run), *_environment(run), *_faults(run)]


def time_shares(run: RunHistory) -> dict[str, float]:
    """The fraction of the run's time that each phase took."""
    seconds = {phase: run.last(f"time/{phase}") or 0 for phase in PHASES}
    total = sum(seconds.values())
    return {phase: spent / total for phase, spent in seconds.items()} if total > 0 else {}


def _scale(run: RunHistory) -> Iterator[Finding]:
    for noun, key in _SCALED.items():
        sizes = run.metrics.get(f"{noun}/raw_size")
        # The largest, since a policy that has given up may stop earning or moving.
        size = float(sizes.values.max()) if sizes else 0
        if size and not _USUAL_SIZES[0] <= size <= _USUAL_SIZES[1]:
            yield Finding(
                f"The {noun}s are badly scaled",
                f"They reach the learner unnormalised, with a size of about {size:.2g}, and "
                f"networks learn best from sizes near 1. Train again with {key}: true.",
            )


def _entropy(run: RunHistory) -> Iterator[Finding]:
    if not (run.behaviour and "policy/entropy" in run.metrics):
        return
    codec, entropy = run.behaviour.codec, run.metrics["policy/entropy"]
    floor = _COLLAPSED * sum(map(math.log, codec.branches))
    floor += codec.continuous * math.log(_COLLAPSED * math.sqrt(2 * math.pi * math.e))
    if entropy.recent_mean < floor:
        step = entropy.steps[entropy.values < floor][0]
        yield Finding(
            "Entropy collapsed",
            f"From about step {step:,.0f}, the policy has all but stopped trying other actions. "
            "That is fine if it has solved the task. If not, raise the entropy's weight or target, "
            "or lower learner.learning_rate.",
        )


def _critic(run: RunHistory) -> Iterator[Finding]:
    explained = run.metrics.get("critic/explained_variance")
    if (
        explained
        and len(explained.values) >= _FEWEST_ROWS
        and explained.recent_mean < _LEAST_EXPLAINED
    ):
        yield Finding(
            "The critic explains nothing",
            f"Its explained variance is {explained.recent_mean:.2f}, where 0 is no better than a "
            "constant. That is harmless once every episode earns the same. Otherwise the "
            "observation may lack what decides the return: try network.memory, or a lower gamma.",
        )


def _saturation(run: RunHistory) -> Iterator[Finding]:
    share = run.metrics.get("policy/saturated_share")
    if share and share.recent_mean > _MOST_SATURATED:
        yield Finding(
            "Actions are saturated",
            f"{share.recent_mean:.0%} of the continuous actions are at a bound, where the policy "
            "learns little. Unless full power is right for the task, widen the bounds, or lower "
            "learner.learning_rate.",
        )


def _reward(run: RunHistory) -> Iterator[Finding]:
    paid = run.metrics.get("reward/nonzero_share")
    successes = run.metrics.get("episode/success_rate")
    is_unpaid = paid and not paid.values.any()
    # In a goal task, the reward is nonzero at every step except at the goal.
    has_goals = "hindsight.strategy" in run.settings and paid and paid.values.min() == 1
    is_lost = has_goals and successes and not successes.values.any()
    if (is_unpaid or is_lost) and run.settings.get("rewards.extrinsic.weight") != 0:
        fact = "every reward was zero" if is_unpaid else "no goal was reached"
        guides = (x for x in run.settings if x.startswith(("rewards.", "cloning.")))
        advice = (
            "nothing tells a good action from a bad one. Check the reward, or try a curriculum, "
            "curiosity or demonstrations"
            if all(key.startswith("rewards.extrinsic.") for key in guides)
            else "only its other rewards or its demonstrations guide it. Check the reward, or "
            "train for longer"
        )
        yield Finding(
            "No reward was ever seen", f"In {run.last('step'):,.0f} steps {fact}, so {advice}."
        )


def _environment(run: RunHistory) -> Iterator[Finding]:
    if (share := time_shares(run).get("environment", 0)) > _MOST_WAITING:
        yield Finding(
            "The environment is the bottleneck",
            f"{share:.0%} of the time went to stepping it. Raise env.count so that workers can "
            "share it out, or use a replay learner, which needs fewer steps.",
        )


def _faults(run: RunHistory) -> Iterator[Finding]:
    steps, evaluated = run.last("faults") or 0, run.metrics.get("eval/faults")
    episodes = evaluated.values.sum() if evaluated else 0
    if steps or episodes:
        yield Finding(
            "The environment gave NaN or infinity",
            f"That dropped {steps:,.0f} of its training steps, and ended {episodes:,.0f} of its "
            "evaluation episodes. Look for a division by zero, or for unstable physics.",
        )
