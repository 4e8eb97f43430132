"""Judging whether a run has learned. Where its metrics leave doubt, nothing is said.

The yardstick is *untrained play*, the return of the run's first training episodes. The first
evaluation cannot serve, because an easy task is solved by then.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from canter.training.diagnosis.curves import ReturnCurve, evaluation_curve, training_curve
from canter.training.diagnosis.exploration import exploration_remedy
from canter.training.diagnosis.finding import Cause, Finding
from canter.training.diagnosis.history import History

_FEWEST_STEPS = 20_000
"""A shorter run is not judged."""
_FEWEST_EVALUATIONS = 3
_START = 0.25
"""Training episodes show untrained play only if the first end within this share of the run."""
_HIGH_SUCCESS, _MORE_SUCCESS = 0.9, 0.1
"""A success rate that counts as solving the task, and a rise in it that counts as learning."""
_STUCK, _STILL = 0.02, 0.25
"""The most `eval/action_variation` of a policy that takes one action, and of one that is still."""
_NEAR_ZERO = 0.03
"""A return counts as zero within this share of what untrained play loses."""


def may_need_advice(run: History) -> bool:
    """Whether `run` has trained for long enough to be judged, and is not known to be solved."""
    if (run.last("step") or 0) < _FEWEST_STEPS or not run.last("updates"):
        return False
    threshold, scores = run.last("eval/reward_threshold"), run.metrics.get("eval/mean_return")
    if threshold is not None and scores and scores.values.max() >= threshold:
        return False
    return not any(rate.recent_mean >= _HIGH_SUCCESS for rate in run.success_rates)


def lack_of_progress(run: History, causes: Sequence[Cause]) -> Finding | None:
    """The finding that `run` has not learned, or None if it has or cannot be judged.

    `causes` are the problems that other checks have found, the likeliest first.
    """
    if not (may_need_advice(run) and _returns_should_rise(run)):
        return None
    if any(rate.recent_mean > rate.values[0] + _MORE_SUCCESS for rate in run.success_rates):
        return None
    if not (training := training_curve(run)):
        return None
    returns = _Returns(run, training, evaluation_curve(run))
    explore = exploration_remedy(run)
    # With equal returns, no setting of the update can help. Zeros have a check of their own.
    if training.first.mean and np.allclose(training.means, training.first.mean, atol=0):
        reason = "all training episodes earned the same, so none shows a better way"
        causes = [Cause(reason, explore)]

    if returns.is_still:
        verb = "has" if returns.threshold is not None else "may have"
        costly = Cause(
            "acting has a cost, and the policy stopped before it found a reward", explore
        )
        return returns.finding(f"The policy {verb} learned to stand still", costly)
    # The most likely action of an untrained policy may well be the same everywhere.
    if returns.is_one_action and not run.is_waiting and (returns.is_flat or returns.is_far_short):
        settled = Cause("the policy settled before it found a better way to act", explore)
        return returns.finding("The policy is stuck on one action", [*causes, settled][0])
    untried = Cause(
        "the run is too short or explores too little", f"train for longer, or {explore}"
    )
    if returns.is_flat:
        return returns.finding("The run shows no sign of learning", [*causes, untried][0])
    # Training returns may rise only because exploration noise fades, so these are judged alone.
    if returns.is_stalled and (returns.is_far_short or not returns.may_beat_untrained_play):
        return returns.finding("Evaluations are no better than the first", [*causes, untried][0])
    return None


def _returns_should_rise(run: History) -> bool:
    """Whether the run starts untrained, and pursues the return of a task that does not change.

    In a scene, the task includes the other agents, whose gain may be this behaviour's loss.
    """
    has_lessons = run.uses("curriculum") and run.settings.get("curriculum.kind") != "frames"
    if run.is_scene or run.uses("self_play") or has_lessons:
        return False
    return not run.settings.get("warm_start") and run.settings.get("rewards.extrinsic.weight") != 0


@dataclass(frozen=True)
class _Returns:
    """A run's two curves of returns, with a property for each symptom that they can show."""

    run: History
    training: ReturnCurve
    evaluations: ReturnCurve | None

    @property
    def threshold(self) -> float | None:
        return self.run.last("eval/reward_threshold")

    @property
    def is_flat(self) -> bool:
        """Whether neither curve has risen, and evaluations are no better than untrained play."""
        if self.may_beat_untrained_play or (self.evaluations and self.evaluations.has_risen):
            return False
        return not self.training.has_risen

    @property
    def may_beat_untrained_play(self) -> bool:
        """Whether recent evaluations are above untrained play, or that play is not known."""
        run, evaluations = self.run, self.evaluations
        if run.metrics["episode/return"].steps[0] > _START * (run.last("step") or 0):
            return True
        return bool(evaluations and evaluations.recent.is_above(self.training.first))

    @property
    def is_stalled(self) -> bool:
        """Whether there have been several evaluations, and they have not risen."""
        curve = self.evaluations
        return bool(curve and len(curve.means) >= _FEWEST_EVALUATIONS and not curve.has_risen)

    @property
    def is_far_short(self) -> bool:
        """Whether returns are less than halfway from untrained play to the reward threshold."""
        if self.threshold is None or not self.evaluations:
            return False
        best = max(self.evaluations.means.max(), self.training.recent.mean)
        return bool(best < (self.training.first.mean + self.threshold) / 2)

    @property
    def is_one_action(self) -> bool:
        """Whether the last evaluation took the same action at nearly every step."""
        variation = self.run.last("eval/action_variation")
        return bool(self.evaluations and variation is not None and variation < _STUCK)

    @property
    def is_still(self) -> bool:
        """Whether training has only removed the cost of acting, so that returns rose to zero."""
        run, training, evaluations = self.run, self.training, self.evaluations
        if not (evaluations and run.behaviour and run.behaviour.codec.continuous):
            return False
        if "eval/cut" in run.metrics or (self.threshold is not None and not self.is_far_short):
            return False
        # Holding a system at its target earns zero too, but takes actions that vary.
        if (run.last("eval/action_variation") or 0) >= _STILL:
            return False
        # So does reaching a goal quickly, but that shortens the episodes.
        lengths = run.metrics.get("episode/length")
        if not lengths or lengths.recent_mean <= max(0.9 * lengths.values[0], 1):
            return False
        margin = -_NEAR_ZERO * training.first.mean
        is_zero = -margin < np.median(evaluations.means) and evaluations.means.max() < margin
        return bool(is_zero and training.has_risen)

    def finding(self, title: str, cause: Cause) -> Finding:
        """A finding that gives the returns, then `cause` and its remedy."""
        steps = self.run.last("step")
        text = f"In {steps:,.0f} steps, training returns {_span(self.training)}"
        if self.evaluations:
            text += f", and evaluations {_span(self.evaluations)}"
        if self.threshold is None:
            text += ". That is fine if no higher return is possible. Otherwise, the"
        else:
            text += f". The reward threshold is {_number(self.threshold)}. The"
        return Finding(title, f"{text} likely cause is that {cause.reason}. Next, {cause.remedy}.")


def _span(curve: ReturnCurve) -> str:
    first, recent = _number(curve.first.mean), _number(curve.recent.mean)
    return f"went from {first} to {recent}" if len(curve.means) > 1 else f"averaged {first}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:z.3g}"
