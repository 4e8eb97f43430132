"""Diagnoses common ways in which a run goes wrong, and says what to try."""

import math
from collections.abc import Iterator

import numpy as np

from canter.training.counters import PHASES
from canter.training.diagnosis.exploration import exploration_remedy
from canter.training.diagnosis.finding import Cause, Finding
from canter.training.diagnosis.history import History
from canter.training.diagnosis.progress import lack_of_progress, may_need_advice

_COLLAPSED = 0.01
"""The entropy counts as collapsed below this fraction of a discrete choice's maximum entropy.

For a continuous action, the limit is the entropy of a Gaussian whose standard deviation is this
fraction of half the action's range.
"""
_LEAST_EXPLAINED, _MOST_SATURATED, _MOST_WAITING = 0.05, 0.8, 0.7
_FEWEST_ROWS = 10
"""The critic and the updates are not judged until there are this many rows of metrics."""
_MOST_KL, _MOST_CLIPPED = 0.05, 0.3
"""PPO's updates are too large if the KL divergence and the clipped share are both above these."""
_PAST_LIMIT = 1.5
"""Updates are as large as the settings ask for, up to this many times `learner.adaptive_kl`."""
_USUAL_KL, _LEAST_KL = 0.02, 1e-6
_USUAL_SIZES = (1e-3, 1e2)
"""Networks learn badly from unnormalised observations or rewards outside these magnitudes."""
_SCALED = {
    "observation": "network.normalize",
    "reward": "rewards.extrinsic.normalize",
}


def findings(run: History) -> list[Finding]:
    """Every problem found in `run`. If it has not learned, that is the first."""
    return [*_progress(run), *_learning(run), *_environment(run), *_faults(run)]


def closing_warning(run: History) -> Finding | None:
    """The one finding, if any, that is worth a warning when `run` ends.

    That is a failure to learn, or else updates that are too large. The other findings about
    learning are often harmless, so they appear only as the cause of a failure.
    """
    serious = [*_progress(run), *_updates(run)]
    return serious[0] if serious and may_need_advice(run) else None


def time_shares(run: History) -> dict[str, float]:
    """The fraction of the run's time that each phase took."""
    seconds = {phase: run.last(f"time/{phase}") or 0 for phase in PHASES}
    total = sum(seconds.values())
    return {phase: spent / total for phase, spent in seconds.items()} if total > 0 else {}


def _progress(run: History) -> Iterator[Finding]:
    if finding := lack_of_progress(run, [each.cause for each in _learning(run) if each.cause]):
        yield finding


def _learning(run: History) -> list[Finding]:
    """The problems that can keep a run from learning, with the likeliest cause first.

    Badly scaled inputs cause collapsed entropy, saturated actions and a useless critic, so a bad
    scale is reported in place of those three.
    """
    scale = [*_scale(run)]
    if run.is_waiting:  # There has been no update of the policy to judge.
        return [*_reward(run), *scale]
    symptoms = [] if scale else [*_entropy(run), *_saturation(run), *_critic(run)]
    return [*_reward(run), *scale, *_updates(run), *_tiny_updates(run), *symptoms]


def _scale(run: History) -> Iterator[Finding]:
    for noun, key in _SCALED.items():
        sizes = run.metrics.get(f"{noun}/raw_size")
        # The largest, since a policy that has given up may stop earning or moving.
        size = float(sizes.values.max()) if sizes else 0
        if size and not _USUAL_SIZES[0] <= size <= _USUAL_SIZES[1]:
            yield Finding(
                f"The {noun}s are badly scaled",
                f"They reach the learner unnormalised, with a size of about {size:.2g}, and "
                f"networks learn best from sizes near 1. Train again with {key}: true.",
                Cause(f"the {noun}s are unnormalised, of size {size:.2g}", f"set {key}: true"),
            )


def _updates(run: History) -> Iterator[Finding]:
    # TRPO has no clipped share. It keeps its own KL divergence within the bound that it is given.
    kls, shares = run.metrics.get("policy/kl"), run.metrics.get("policy/clipped_share")
    if not (run.behaviour and kls and shares and len(kls.values) >= _FEWEST_ROWS):
        return
    # Medians over the whole run, because a falling learning rate makes the last updates small.
    kl, share = float(np.median(kls.values)), float(np.median(shares.values))
    # With separate ratios, each dimension and branch is clipped alone, and their divergences add.
    ratios = run.behaviour.codec.width if run.settings.get("learner.separate_ratios") else 1
    limit = run.settings.get("learner.adaptive_kl") or 0
    if kl / ratios <= _MOST_KL or kl <= _PAST_LIMIT * limit or share <= _MOST_CLIPPED:
        return
    remedy = (
        "lower learner.learning_rate"
        if limit or ratios > 1
        else f"set learner.adaptive_kl: {_USUAL_KL}"
    )
    facts = f"a KL divergence of {kl:.2g}, with {share:.0%} of the samples clipped"
    yield Finding(
        "Updates are too large",
        f"A typical update has {facts}. Such updates can undo what the policy has learned. To "
        f"make them smaller, {remedy}.",
        Cause(f"updates are too large, at {facts}", remedy),
    )


def _tiny_updates(run: History) -> Iterator[Finding]:
    # The largest, since updates rightly shrink once the policy has settled.
    kls = run.metrics.get("policy/kl")
    is_ppo = "policy/clipped_share" in run.metrics
    if is_ppo and kls and len(kls.values) >= _FEWEST_ROWS and kls.values.max() < _LEAST_KL:
        fact = f"no update had a KL divergence of even {_LEAST_KL:g}"
        yield Finding(
            "Updates are too small",
            f"The policy has hardly changed: {fact}. Raise learner.learning_rate.",
            Cause(f"updates are too small, as {fact}", "raise learner.learning_rate"),
        )


def _entropy(run: History) -> Iterator[Finding]:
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
            Cause(
                f"the policy all but stopped exploring at about step {step:,.0f}",
                "raise learner.entropy"
                if "learner.entropy" in run.settings
                else "lower learner.learning_rate",
            ),
        )


def _critic(run: History) -> Iterator[Finding]:
    explained = run.metrics.get("critic/explained_variance")
    if (
        explained
        and len(explained.values) >= _FEWEST_ROWS
        and explained.recent_mean < _LEAST_EXPLAINED
        and not run.is_unrewarded_of_late  # Then there is nothing to explain.
    ):
        yield Finding(
            "The critic explains nothing",
            f"Its explained variance is {explained.recent_mean:.2f}, where 0 is no better than a "
            "constant. That is harmless once every episode earns the same. Otherwise the "
            "observation may lack what decides the return: try network.memory, or a lower gamma.",
            Cause(
                "the observation lacks what decides the return, since the critic's explained "
                f"variance is {explained.recent_mean:.2f}",
                "lower rewards.extrinsic.gamma"
                if run.settings.get("network.memory")
                else "set network.memory",
            ),
        )


def _saturation(run: History) -> Iterator[Finding]:
    share = run.metrics.get("policy/saturated_share")
    if share and share.recent_mean > _MOST_SATURATED:
        yield Finding(
            "Actions are saturated",
            f"{share.recent_mean:.0%} of the continuous actions are at a bound, where the policy "
            "learns little. Unless full power is right for the task, widen the bounds, or lower "
            "learner.learning_rate.",
            Cause(
                f"{share.recent_mean:.0%} of the continuous actions are at a bound",
                "lower learner.learning_rate",
            ),
        )


def _reward(run: History) -> Iterator[Finding]:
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
        waited = " PPO does not train its policy until the first reward." * run.is_waiting
        yield Finding(
            "No reward was ever seen",
            f"In {run.last('step'):,.0f} steps {fact}, so {advice}.{waited}",
            Cause(f"{fact} in training", f"check the reward, or {exploration_remedy(run)}"),
        )


def _environment(run: History) -> Iterator[Finding]:
    if (share := time_shares(run).get("environment", 0)) > _MOST_WAITING:
        yield Finding(
            "The environment is the bottleneck",
            f"{share:.0%} of the time went to stepping it. Raise env.count so that workers can "
            "share it out, or use a replay learner, which needs fewer steps.",
        )


def _faults(run: History) -> Iterator[Finding]:
    steps, evaluated = run.last("faults") or 0, run.metrics.get("eval/faults")
    episodes = evaluated.values.sum() if evaluated else 0
    if steps or episodes:
        yield Finding(
            "The environment gave NaN or infinity",
            f"That dropped {steps:,.0f} of its training steps, and ended {episodes:,.0f} of its "
            "evaluation episodes. Look for a division by zero, or for unstable physics.",
        )
