"""What evaluations decide: whether the task is solved, the best agent, and the run's result."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import jax
import numpy as np

from canter.agent.agent import Agent
from canter.agent.file import Provenance
from canter.agent.result import Comparison, read_comparison, write_comparison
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
"""Mean returns that differ by at most this many deviations of an episode's return are a tie."""


def reward_threshold(env_info: EnvInfo, settings: Settings) -> float | None:
    """The mean return at which the run ends, or None if the run has no use for one."""
    threshold, limit = env_info.reward_threshold, settings.env.max_steps
    if threshold is None or settings.steps is not None or not settings.evaluation.every:
        return None
    if limit and env_info.own_limit:
        # The threshold was set for the task's own limit. Longer episodes have other returns.
        return threshold if limit <= env_info.own_limit else None
    # With no limit to compare against, a short env.max_steps alone could keep the costs low enough.
    return None if limit and threshold <= 0 else threshold


class Selection:
    """Keeps a copy of the best evaluated agent, and in the end compares it with the latest."""

    def __init__(
        self,
        settings: Settings,
        env_info: EnvInfo,
        counters: Counters,
        best: tuple[Policy, Provenance] | None,
    ) -> None:
        self._settings, self._env_info, self._counters = settings, env_info, counters
        self.best = best
        self._replayed: set[int] = set()
        """The steps of the agents that `with_whole_score` has played again."""

    def with_whole_score(
        self, policy: Policy, provenance: Provenance, play_whole: Callable[[Policy], Score]
    ) -> Provenance:
        """Score an agent again to the task's own limit, if its cut evaluation outscores the best.

        A cut return proves nothing, so such an agent can be neither kept nor passed over.
        """

        def replayed(policy: Policy, provenance: Provenance) -> Provenance:
            score = play_whole(policy)
            self._replayed.add(provenance.step)
            facts = {"score": score.mean_return, "cut": score.cut, "faults": score.faults}
            return provenance.model_copy(update=facts)

        if self.best and self._is_too_short(self.best[1]):  # The task has proved not to be endless.
            self.best = self.best[0], replayed(to_device(self.best[0]), self.best[1])
        if provenance.score is None or not self._is_too_short(provenance):
            return provenance
        held = self._merit(self.best[1]) if self.best else None
        return provenance if held and provenance.score < held[0] else replayed(policy, provenance)

    def offer(self, policy: Policy, provenance: Provenance) -> bool:
        """Keep this agent if it is the best so far, and say whether. A tie goes to the later."""
        if (merit := self._merit(provenance)) is None:
            return False
        if self.best and (held := self._merit(self.best[1])) and merit <= held:
            return False
        self.best = jax.tree.map(np.array, policy), provenance
        return True

    def result(
        self,
        latest: Agent,
        evaluator: Evaluator | None,
        writer: RunWriter | None,
        evaluating: Callable[[], AbstractContextManager[None]],
        afresh: bool,
    ) -> Agent:
        """Rank 0 compares the two agents, inside `evaluating`, and tells the others who won."""
        comparison = None
        if rank() == 0:
            if writer and not afresh and self._settings.evaluation.result == "better":
                comparison = read_comparison(writer.folder)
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
        """Whether the best agent is another than the latest, and their scores can be compared."""
        settings, curriculum = self._settings, self._settings.curriculum
        # Lessons and supplied options train for other episodes than those of an evaluation.
        changes_task = settings.self_play or (curriculum and curriculum.kind != "reverse")
        if changes_task or settings.evaluation.result == "latest" or not settings.evaluation.every:
            return False
        return bool(self.best and self.best[1] != latest)

    def compare(self, evaluator: Evaluator, latest: Agent) -> Comparison:
        """Play both agents in the same whole episodes, which are not those that picked the best."""
        assert self.best
        if not self._is_endless(latest.provenance):
            evaluator = evaluator.unshortened(self._env_info)
        count = self._settings.evaluation.episodes
        seed = int(generator(self._settings.seed, Purpose.EVALUATION, 1).integers(SEED_RANGE))
        of_best, of_latest = (
            evaluator.play(to_device(policy), count, seed)
            for policy in (self.best[0], latest.policy)
        )
        return Comparison(
            winner="best" if best_wins(of_best, of_latest) else "latest",
            episodes=count,
            best_return=np.mean(of_best.returns, dtype=float),
            latest_return=np.mean(of_latest.returns, dtype=float),
            partial=any((x.cut | x.faulty).any() for x in (of_best, of_latest)),
        )

    def _merit(self, provenance: Provenance) -> tuple[float, int] | None:
        """What agents are ordered by, or None if this one's evaluation proves nothing."""
        if provenance.rating is not None:
            return provenance.rating, provenance.step
        if provenance.score is None or provenance.faults or self._is_too_short(provenance):
            return None
        return provenance.score, provenance.step

    def _is_too_short(self, provenance: Provenance) -> bool:
        """Whether a setting ended some of this evaluation's episodes too early to compare them.

        A task without any limit may never end, and then its only score is the return over a fixed
        length. A length below the default serves only while no episode has ever been seen to end.
        """
        if not provenance.cut or provenance.rating is not None or provenance.step in self._replayed:
            return False
        limit = self._settings.evaluation.max_steps or DEFAULT_LIMIT
        is_long = not self._env_info.max_steps and limit >= DEFAULT_LIMIT
        return not (is_long or self._is_endless(provenance))

    def _is_endless(self, provenance: Provenance) -> bool:
        """Whether no episode has ended: in training, in this evaluation or in the best agent's."""
        if (
            self._env_info.max_steps
            or self._counters.episodes
            or is_offline(self._settings.learner.kind)
        ):
            return False
        evaluations = [provenance, self.best[1]] if self.best else [provenance]
        return all(each.cut == self._settings.evaluation.episodes for each in evaluations)


def best_wins(best: Episodes, latest: Episodes) -> bool:
    """Whether the best agent has shown that it plays better than the latest.

    An episode that a fault ended gets the lowest return that either agent had. A tie goes to fewer
    faults, then to the latest.
    """
    lowest = min(best.returns.min(), latest.returns.min())
    of_best, of_latest = (np.where(each.faulty, lowest, each.returns) for each in (best, latest))
    lead = of_best.mean() - of_latest.mean()
    if abs(lead) <= _TIE * np.sqrt((of_best.var() + of_latest.var()) / 2):
        return bool(best.faulty.sum() < latest.faulty.sum())
    return bool(lead > 0)
