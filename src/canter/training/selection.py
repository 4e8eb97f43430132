"""Using evaluations to decide when a task is solved, and which agent is best and is the result."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress

import jax
import numpy as np

from canter.agent.agent import Agent
from canter.agent.file import Provenance
from canter.agent.result import ComparedMetric, Comparison, read_comparison, write_comparison
from canter.collect.episodes import Episodes
from canter.config.settings import Settings
from canter.core.ranks import gather, rank
from canter.core.seeds import SEED_RANGE, Purpose, generator
from canter.core.trees import to_device
from canter.envs.env_info import EnvInfo
from canter.evaluation.multiagent import NoAgentsError
from canter.evaluation.play import DEFAULT_LIMIT
from canter.evaluation.scores import Evaluator, Score
from canter.learners.kinds import is_offline
from canter.networks.policy import Policy
from canter.training.counters import Counters
from canter.training.run_writer import RunWriter

log = logging.getLogger(__name__)

_TIE = 0.1
"""Two mean returns tie if they differ by at most this many standard deviations of the returns."""


def reward_threshold(env_info: EnvInfo, settings: Settings) -> float | None:
    """Return the mean evaluation return at which the run stops early, or None if there is none.

    It is None if the environment has no reward threshold, `steps` is set, evaluation is off, or
    `env.max_steps` makes returns incomparable with the threshold.
    """
    if settings.steps is not None or not settings.evaluation.every:
        return None
    return comparable_threshold(env_info, settings)


def comparable_threshold(env_info: EnvInfo, settings: Settings) -> float | None:
    """Return the environment's reward threshold, unless `env.max_steps` makes it meaningless."""
    threshold, limit = env_info.reward_threshold, settings.evaluation_env.max_steps
    if threshold is None:
        return None
    if limit and env_info.own_limit:
        # The threshold was set for the task's own limit. Longer episodes have other returns.
        return threshold if limit <= env_info.own_limit else None
    # If rewards are negative, a short env.max_steps alone could lift returns above the threshold.
    return None if limit and threshold <= 0 else threshold


def with_score(provenance: Provenance, score: Score) -> Provenance:
    """Return `provenance` with the results of an evaluation."""
    facts = {"score": score.mean_return, "cut": score.cut, "faults": score.faults}
    return provenance.model_copy(update=facts)


class Selection:
    """Keeps a copy of the best evaluated agent, and in the end compares it with the latest."""

    def __init__(
        self,
        settings: Settings,
        env_info: EnvInfo,
        counters: Counters,
        best: tuple[Policy, Provenance] | None,
    ) -> None:
        """`env_info` is evaluation's."""
        self._settings, self._env_info, self._counters = settings, env_info, counters
        self.best = best
        self._replayed: set[int] = set()
        """The training steps of the agents that `with_whole_score` has evaluated again."""

    def with_whole_score(
        self, policy: Policy, provenance: Provenance, play_whole: Callable[[Policy], Score]
    ) -> Provenance:
        """Return `provenance`, with a score from whole episodes if that could make it the best.

        The return of a cut episode cannot be compared with that of a whole one. So if the agent's
        evaluation was cut too short, `play_whole` evaluates it again to the task's own limit. That
        is skipped if the cut score is already below the best agent's. The stored best agent is also
        evaluated again, and `best` updated, if its own evaluation now proves too short.
        """

        def replayed(policy: Policy, provenance: Provenance) -> Provenance:
            score = play_whole(policy)
            self._replayed.add(provenance.step)
            return with_score(provenance, score)

        if not self._settings.evaluation.goes_by_return:
            return provenance
        if self.best and self._is_too_short(self.best[1]):  # The task has proved not to be endless.
            self.best = self.best[0], replayed(to_device(self.best[0]), self.best[1])
        if provenance.score is None or not self._is_too_short(provenance):
            return provenance
        held = self._merit(self.best[1]) if self.best else None
        return provenance if held and provenance.score < held[0] else replayed(policy, provenance)

    def offer(self, policy: Policy, provenance: Provenance, row: Mapping[str, float]) -> bool:
        """Store a copy of the agent in `best` if it ranks highest, and return whether it did.

        `row` has the metrics of the agent's step. Of two agents with equal scores, the one from the
        later step ranks higher.
        """
        evaluation = self._settings.evaluation
        is_own = evaluation.metric in row and not evaluation.goes_by_return
        picked_by = {evaluation.metric: row[evaluation.metric]} if is_own else {}
        provenance = provenance.model_copy(update={"picked_by": picked_by})
        if (merit := self._merit(provenance)) is None:
            return False
        if self.best and (held := self._merit(self.best[1])) and merit <= held:
            return False
        self.best = jax.tree.map(np.array, policy), provenance
        return True

    def judge_best_again(
        self, play: Callable[[Policy], Score], play_whole: Callable[[Policy], Score]
    ) -> bool:
        """Evaluate the best agent anew, and return whether its score has changed.

        After a resume, its stored score may be from another environment or of another metric.
        """
        assert self.best
        (policy, stored), self.best = self.best, None
        score = play(on_device := to_device(policy))
        scored = self.with_whole_score(on_device, with_score(stored, score), play_whole)
        self.offer(policy, scored, score.metrics)
        return not self.best or self.best[1] != stored

    def result(
        self,
        latest: Agent,
        evaluator: Evaluator | None,
        writer: RunWriter | None,
        evaluating: Callable[[], AbstractContextManager[None]],
        afresh: bool,
    ) -> Agent:
        """Return the run's result: the best agent if it beats `latest`, and otherwise `latest`.

        Rank 0 plays the comparison inside the context `evaluating()`, stores it in the writer's
        folder, and sends the winner to the other ranks. A stored comparison of the same two agents
        is reused, unless `afresh` is set.
        """
        comparison = None
        if rank() == 0:
            if writer and not afresh and self._settings.evaluation.result == "better":
                comparison = read_comparison(writer.folder)
            if comparison and (comparison.metric or not self._settings.evaluation.goes_by_return):
                comparison = None  # It may have gone by another metric. The episodes are the same.
            if not comparison and evaluator and self._has_choice(latest.provenance):
                with evaluating(), suppress(NoAgentsError):  # Then the latest agent is the result.
                    comparison = self.compare(evaluator, latest)
            if writer:
                write_comparison(writer.folder, comparison)
        best_won = gather(comparison is not None and comparison.winner == "best")[0]
        agent = Agent(*self.best) if self.best and best_won else latest
        if comparison:
            log.info(
                f"{self._env_info.label}: the result is the {comparison.winner} agent, "
                f"of step {agent.provenance.step:,}. {comparison}"
            )
        return agent

    def _has_choice(self, latest: Provenance) -> bool:
        """Whether there is a best agent other than the latest, and the settings allow comparing."""
        settings, curriculum = self._settings, self._settings.curriculum
        # Self-play, and a curriculum that changes more than where episodes start, train on a task
        # that evaluations do not play.
        only_starts = ("reverse", "frames")
        changes_task = settings.self_play or (curriculum and curriculum.kind not in only_starts)
        if changes_task or settings.evaluation.result == "latest" or not settings.evaluation.every:
            return False
        if not Score.measures(settings.evaluation.metric):
            return False
        return bool(self.best and self.best[1].model_copy(update={"picked_by": {}}) != latest)

    def compare(self, evaluator: Evaluator, latest: Agent) -> Comparison:
        """Play the best and the latest agent from the same seeds, and return the comparison.

        The seeds differ from those of the periodic evaluations that picked the best agent. Episodes
        run to the task's own limit, unless the task appears never to end.
        """
        assert self.best
        if not self._is_endless(latest.provenance):
            evaluator = evaluator.unshortened(self._env_info)
        count = self._settings.evaluation.episodes
        seed = int(generator(self._settings.seed, Purpose.EVALUATION, 1).integers(SEED_RANGE))
        of_best, of_latest = (
            evaluator.play(to_device(policy), count, seed)
            for policy in (self.best[0], latest.policy)
        )
        comparison = Comparison(
            winner="best" if best_wins(of_best, of_latest) else "latest",
            episodes=count,
            best_return=np.mean(of_best.returns, dtype=float),
            latest_return=np.mean(of_latest.returns, dtype=float),
            partial=any((x.cut | x.faulty).any() for x in (of_best, of_latest)),
        )
        if self._settings.evaluation.goes_by_return:
            return comparison
        return self._by_metric(comparison, Score.of(of_best, count), Score.of(of_latest, count))

    def _by_metric(self, comparison: Comparison, best: Score, latest: Score) -> Comparison:
        """Return `comparison` as `evaluation.metric` decides it. In a tie the latest agent wins."""
        settings = self._settings.evaluation

        def rank_of(score: Score) -> tuple[int, float]:
            merit = settings.merit(score.metrics)
            return -score.faults, -math.inf if merit is None else merit

        values = [score.metrics.get(settings.metric) for score in (best, latest)]
        winner = "best" if rank_of(best) > rank_of(latest) else "latest"
        decided = ComparedMetric(name=settings.metric, best=values[0], latest=values[1])
        return comparison.model_copy(update={"winner": winner, "metric": decided})

    def _merit(self, provenance: Provenance) -> tuple[float, int] | None:
        """Return the key by which agents are ranked: `evaluation.metric`, and then the step.

        In self-play, the Elo rating stands in for the return. Returns None for an agent that lacks
        the metric, whose evaluation had a fault, or whose return is from episodes cut too short.
        """
        if not (evaluation := self._settings.evaluation).goes_by_return:
            merit = evaluation.merit(provenance.picked_by)
            is_spoilt = provenance.faults and Score.measures(evaluation.metric)
            return None if merit is None or is_spoilt else (merit, provenance.step)
        if provenance.rating is not None:
            return provenance.rating, provenance.step
        if provenance.score is None or provenance.faults or self._is_too_short(provenance):
            return None
        return provenance.score, provenance.step

    def _is_too_short(self, provenance: Provenance) -> bool:
        """Whether this evaluation's episodes were cut too early for its score to be compared.

        A task without a step limit may never end, so its only possible score is the return over a
        fixed length. In such a task, a cut is accepted if the evaluation's limit is at least
        `DEFAULT_LIMIT`, or if no episode has ever been seen to end. A cut is also accepted for an
        agent that has an Elo rating, or that `with_whole_score` has already evaluated again.
        """
        if not provenance.cut or provenance.rating is not None or provenance.step in self._replayed:
            return False
        limit = self._settings.evaluation.max_steps or DEFAULT_LIMIT
        is_long = not self._env_info.max_steps and limit >= DEFAULT_LIMIT
        return not (is_long or self._is_endless(provenance))

    def _is_endless(self, provenance: Provenance) -> bool:
        """Whether the task has no step limit, and no episode of it has been seen to end.

        This considers training, this evaluation and the best agent's evaluation. It is always false
        for an offline learner, which plays no training episodes.
        """
        if (
            self._env_info.max_steps
            or self._counters.episodes
            or is_offline(self._settings.learner.kind)
        ):
            return False
        evaluations = [provenance, self.best[1]] if self.best else [provenance]
        return all(each.cut == self._settings.evaluation.episodes for each in evaluations)


def best_wins(best: Episodes, latest: Episodes) -> bool:
    """Whether the best agent's episodes beat the latest agent's, by mean return.

    An episode that a fault ended gets the lowest return that either agent had. In a tie, as `_TIE`
    defines it, the agent with fewer faults wins, and with equal faults the latest.
    """
    lowest = min(best.returns.min(), latest.returns.min())
    of_best, of_latest = (np.where(each.faulty, lowest, each.returns) for each in (best, latest))
    lead = of_best.mean() - of_latest.mean()
    if abs(lead) <= _TIE * np.sqrt((of_best.var() + of_latest.var()) / 2):
        return bool(best.faulty.sum() < latest.faulty.sum())
    return bool(lead > 0)
