"""Evaluating a job's policy as it trains, keeping the best agent, and choosing the result."""

import functools
import json
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np

from canter.agent.file import Provenance
from canter.collect.acting_policy import ActingPolicy
from canter.config.evaluation import RETURN
from canter.config.paths import map_paths
from canter.core.errors import CanterError, suggest
from canter.core.ranks import gather, rank
from canter.core.seeds import Purpose, episode_seed
from canter.core.settings import Values
from canter.core.tensors import Tensors
from canter.evaluation.action_variation import ActionVariation
from canter.evaluation.multiagent import NoAgentsError
from canter.evaluation.scores import Evaluator, Score
from canter.networks.policy import Policy
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job
from canter.training.patience import Patience
from canter.training.reports import Report
from canter.training.selection import Selection, comparable_threshold

log = logging.getLogger(__name__)

_AUTO_GAPS = (8_000, 100_000)
"""The fewest and the most steps between two evaluations, if `evaluation.every` is `auto`."""
_HELD_OUT = "evaluation_env"


class EvaluationHook(Hook):
    """Scores the policy every `evaluation.every` steps, and sets `job.result` at the end."""

    def set_up(self, job: Job, checkpoint: Tensors | None) -> None:
        digest = _digest(job.settings.evaluation.env)
        stored, since = (checkpoint or {}).get(_HELD_OUT, (0, 0))
        self._has_new_env = job.is_resumed and digest != stored
        self._held_out = digest, job.counters.step if self._has_new_env else int(since)
        """A digest of `evaluation.env`, and the step after which evaluations have used it."""

    def on_start(self, job: Job) -> None:
        self._job, settings, since = job, job.settings.evaluation, self._held_out[1]
        best = job.writer.read_best() if job.writer else job.best
        if best and best[1].step <= since and self._held_out != (0, 0):
            # Its score cannot be compared with those in the new environment.
            best = best[0], best[1].model_copy(update={"score": None})
        needs_rows = job.is_resumed and (settings.patience or not settings.goes_by_return)
        rows = [row for row in job.history() if row["step"] > since] if needs_rows else []
        best_row = next((row for row in rows if best and row["step"] == best[1].step), {})
        info = job.parts.evaluation_info
        self._selection = Selection(job.settings, info, job.counters, best, best_row)
        job.best, self._patience = best, Patience(settings)
        for row in rows:
            self._patience.add(row)
        self._check_patience()
        self._scored: Provenance | None = None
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
        variation = ActionVariation(job.parts.env_info.behaviour.codec)
        try:
            score = self._on_first_rank(functools.partial(self._film_and_score, variation))
        except NoAgentsError:  # The scene's other behaviours must not lose their run for this.
            self._has_no_agents = True
            log.warning(f"{job.behaviour} plays too rarely to be evaluated, so it gets no score.")
            return {}
        facts = {"score": score.mean_return, "cut": score.cut, "faults": score.faults}
        provenance = job.provenance().model_copy(update=facts)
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
        if RETURN in report.metrics:
            self._check_patience()
            self._check_has_metric(report)

    def state(self) -> Tensors:
        return {_HELD_OUT: np.array(self._held_out)} if any(self._held_out) else {}

    def on_end(self, job: Job) -> None:
        # A stored comparison may have been played beside other agents of the other behaviours.
        has_companions = bool(job.options.runner and len(job.options.runner.participants) > 1)
        afresh = has_companions or self._has_new_env
        job.result = self._selection.result(
            job.agent(), job.parts.evaluator, job.writer, self._evaluating, afresh
        )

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
        # Only rank 0's callback may have logged the metric.
        job.is_out_of_patience = bool(settings.patience and gather(self._patience.has_run_out)[0])
        if job.is_out_of_patience and not job.has_all_steps:
            log.info(
                f"{settings.metric} has not improved in {settings.patience} evaluations, so "
                "training ends. To train further, resume with a higher evaluation.patience."
            )

    def _check_has_metric(self, report: Report) -> None:
        """Warn at the first and the last evaluation if no row has had `evaluation.metric`."""
        is_due = self._job.is_finished or not self._has_missed_metric
        if self._patience.record is None and is_due and not rank():
            self._has_missed_metric, name = True, self._job.settings.evaluation.metric
            known = [x for x in report.metrics if x.startswith(("eval/", "episode/", "info/"))]
            log.warning(
                f"evaluation.metric: the run has had no '{name}' so far, and so has no best "
                f"agent. {suggest(name, known)}"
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


def _digest(changes: Values | None) -> int:
    """A checksum of `evaluation.env` that stays the same if the project moves. 0 if it is unset."""
    if not changes:
        return 0
    portable = map_paths({"env": changes}, lambda path, _: path.name, Path())
    return zlib.crc32(json.dumps(portable, default=lambda x: type(x).__name__).encode())
