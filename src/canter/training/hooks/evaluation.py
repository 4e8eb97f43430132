"""Evaluating a job's policy as it trains, keeping the best agent, and choosing the result."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np

from canter.agent.file import Provenance
from canter.collect.acting_policy import ActingPolicy
from canter.config.evaluation import is_evaluation
from canter.core.errors import CanterError, suggest
from canter.core.ranks import gather, rank
from canter.core.seeds import Purpose, episode_seed
from canter.core.tensors import Tensors
from canter.evaluation.action_variation import ActionVariation
from canter.evaluation.estimates import Estimate
from canter.evaluation.multiagent import NoAgentsError
from canter.evaluation.scores import Evaluator, Score
from canter.networks.policy import Policy
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job
from canter.training.patience import Patience
from canter.training.reports import Report
from canter.training.selection import Selection, comparable_threshold, with_score

log = logging.getLogger(__name__)

_AUTO_GAPS = (8_000, 100_000)
"""The fewest and the most steps between two evaluations, if `evaluation.every` is `auto`."""
_COMPARABLE_AFTER = "comparable_after"


class EvaluationHook(Hook):
    """Scores the policy every `evaluation.every` steps, and sets `job.result` at the end."""

    def set_up(self, job: Job, checkpoint: Tensors | None) -> None:
        stored = checkpoint.get(_COMPARABLE_AFTER) if checkpoint else None
        self._is_held_out = bool(job.settings.evaluation.env) or stored is not None
        """Whether the run has an `evaluation.env`, or has ever had one."""
        self._comparable_after = 0 if stored is None else int(stored)
        """The step after which all evaluations have played the same environment."""

    def on_start(self, job: Job) -> None:
        self._job, settings = job, job.settings.evaluation
        job.best = job.writer.read_best() if job.writer else job.best
        self._selection = Selection(job.settings, job.parts.evaluation_info, job.counters, job.best)
        self._doubts_best = job.is_resumed and self._may_have_other_score(job)
        self._patience = Patience(settings)
        needs_rows = job.is_resumed and (settings.patience or not settings.goes_by_return)
        for row in job.history() if needs_rows else ():
            if row["step"] > self._comparable_after:
                self._patience.add(row)
        self._check_patience()
        self._scored: Provenance | None = None
        self._estimate: Estimate | None = None
        self._has_no_agents = self._has_missed_metric = False

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        # A best agent from before the run's first action mask needs masks too.
        best = self._selection.best
        if best and job.counters.trained_with_masks and not best[1].trained_with_masks:
            self._selection.best = best[0], best[1].model_copy(update={"trained_with_masks": True})
            self._store_best()

    def measure(self, job: Job) -> Mapping[str, float]:
        if self._has_no_agents or not self._is_due(job):
            return {}
        if estimator := job.parts.estimator:
            with job.timing("evaluating"), self._evaluating():
                self._estimate = estimator.estimate(job.trainer.policy)
            return gather(self._estimate.metrics)[0]
        variation = ActionVariation(job.parts.env_info.behaviour.codec)
        try:
            if self._doubts_best:
                self._judge_best_again()
            score = self._on_first_rank(functools.partial(self._film_and_score, variation))
        except NoAgentsError:  # The scene's other behaviours must not lose their run for this.
            self._has_no_agents = True
            log.warning(f"{job.behaviour} plays too rarely to be evaluated, so it gets no score.")
            return {}
        provenance = with_score(job.provenance(), score)
        self._scored = self._selection.with_whole_score(
            job.trainer.policy, provenance, self._score_whole_episodes
        )
        values: dict[str, float | None] = {"eval/action_variation": gather(variation.value)[0]}
        if not score.cut:
            threshold = comparable_threshold(job.parts.evaluation_info, job.settings)
            values["eval/reward_threshold"] = threshold
        return score.metrics | {name: value for name, value in values.items() if value is not None}

    def on_report(self, job: Job, report: Report) -> None:
        self._candidate, self._scored = self._scored or job.provenance(), None
        self._offer(report)  # Already now, so that a callback finds the best agent up to date.

    def between_iterations(self, job: Job, report: Report | None) -> None:
        if not report:
            return
        if not job.settings.evaluation.goes_by_return:  # The callback may have logged the metric.
            self._offer(report)
        self._patience.add(report.metrics)
        if is_evaluation(report.metrics):
            self._check_patience()
            self._check_has_metric(report)

    def state(self) -> Tensors:
        is_needed = self._is_held_out or self._comparable_after
        return {_COMPARABLE_AFTER: np.array(self._comparable_after)} if is_needed else {}

    def on_end(self, job: Job) -> None:
        if self._estimate and job.counters.evaluated_step == job.counters.step:
            log.info(f"{job.parts.env_info.label}: {self._estimate}")
        # A stored comparison may have been played beside other agents of the other behaviours.
        has_companions = bool(job.options.runner and len(job.options.runner.participants) > 1)
        afresh = has_companions or self._is_held_out
        job.result = self._selection.result(
            job.agent(), job.parts.evaluator, job.writer, self._evaluating, afresh
        )

    def _may_have_other_score(self, job: Job) -> bool:
        """Whether an evaluation may now give the stored best agent another score than it has.

        Settings cannot tell whether a held-out environment is the same, as it may be an object.
        """
        settings = job.settings.evaluation
        if not job.best or job.best[1].rating is not None or not Score.measures(settings.metric):
            return False
        goes_by = set() if settings.goes_by_return else {settings.metric}
        return self._is_held_out or job.best[1].picked_by.keys() != goes_by

    def _judge_best_again(self) -> None:
        job, settings = self._job, self._job.settings.evaluation

        def play(policy: Policy) -> Score:
            return self._on_first_rank(lambda x, seed: x.score(policy, settings.episodes, seed))

        if self._selection.judge_best_again(play, self._score_whole_episodes):
            self._comparable_after, self._patience = job.counters.reported_step, Patience(settings)
            self._store_best()
        self._doubts_best = False

    def _offer(self, report: Report) -> None:
        job, candidate = self._job, self._candidate
        is_judged = candidate.score is not None or candidate.rating is not None
        is_judged |= job.settings.evaluation.metric in report.metrics
        if is_judged and self._selection.offer(job.trainer.policy, candidate, report.metrics):
            self._store_best()

    def _store_best(self) -> None:
        job = self._job
        job.best = self._selection.best
        if job.writer and job.best:
            job.writer.write_best(*job.best)

    def _check_patience(self) -> None:
        job, settings = self._job, self._job.settings.evaluation
        had_run_out = job.is_out_of_patience
        # Only rank 0's callback may have logged the metric.
        job.is_out_of_patience = bool(settings.patience and gather(self._patience.has_run_out)[0])
        if job.is_out_of_patience and not (had_run_out or job.has_all_steps):
            ending = ", so training ends"
            if job.options.runner and len(job.options.runner.env.behaviours) > 1:
                ending = f" of {job.behaviour}. Training ends when no behaviour improves"
            log.info(
                f"{settings.metric} has not improved in {settings.patience} evaluations{ending}. "
                "To train further, resume with a higher evaluation.patience."
            )

    def _check_has_metric(self, report: Report) -> None:
        """Warn at the first and the last evaluation if no row has had `evaluation.metric`."""
        is_due = self._job.is_finished or not self._has_missed_metric
        if self._patience.record is None and is_due and not rank():
            self._has_missed_metric, name = True, self._job.settings.evaluation.metric
            known = [x for x in report.metrics if x.startswith(("eval/", "episode/", "info/"))]
            is_cut = name.startswith("eval/info/") and "eval/cut" in report.metrics
            cause = "An episode that is abandoned has no last info." if is_cut else ""
            log.warning(
                f"evaluation.metric: the run has had no '{name}' so far, and so has no best "
                f"agent. {cause or suggest(name, known)}"
            )

    def _is_due(self, job: Job) -> bool:
        every, last = job.settings.evaluation.every, job.counters.evaluated_step
        if not every or job.has_all_steps:
            return bool(every)
        if isinstance(every, int):
            return job.has_passed(every, last)
        # Often at first, so that an easy task ends early; then rarely, so that it costs little.
        shortest, longest = _AUTO_GAPS
        return job.counters.step >= last + min(max(last // 2, shortest), longest)

    def _film_and_score(self, variation: ActionVariation, evaluator: Evaluator, seed: int) -> Score:
        job, policy = self._job, self._job.trainer.policy
        if (recorder := job.parts.video_recorder) and job.writer:
            file = job.writer.clip(job.counters.step)
            try:
                recorder.film(ActingPolicy(policy, deterministic=True), 1, seed, file)
            except CanterError as error:  # A clip is not worth the run.
                log.warning(f"There is no clip of step {job.counters.step:,}: {error}")
        return evaluator.score(policy, job.settings.evaluation.episodes, seed, variation=variation)

    def _score_whole_episodes(self, policy: Policy) -> Score:
        env_info, episodes = self._job.parts.evaluation_info, self._job.settings.evaluation.episodes
        return self._on_first_rank(
            lambda evaluator, seed: evaluator.unshortened(env_info).score(policy, episodes, seed)
        )

    def _on_first_rank(self, score: Callable[[Evaluator, int], Score]) -> Score:
        """Call `score(evaluator, seed)` on rank 0, and return its result on every rank.

        Only rank 0 has an evaluator.
        """
        job, own = self._job, None
        if job.parts.evaluator:
            # The same episodes every time, so that the best agent is not just the luckiest.
            seed = episode_seed(job.settings.seed, Purpose.EVALUATION)
            with job.timing("evaluating"), self._evaluating():
                own = score(job.parts.evaluator, seed)
        told = gather(own and asdict(own))[0]
        return own or Score(**told)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with (
            self._job.naming_step("in the evaluation at step {:,}"),
            self._job.interrupts.allowed(),
        ):
            yield
