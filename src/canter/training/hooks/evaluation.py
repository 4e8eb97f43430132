"""Evaluating a job's policy as it trains, keeping the best agent, and choosing the result."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

from canter.agent.file import Provenance
from canter.collect.acting_policy import ActingPolicy
from canter.core.errors import CanterError
from canter.core.ranks import gather
from canter.core.seeds import Purpose, episode_seed
from canter.evaluation.action_variation import ActionVariation
from canter.evaluation.multiagent import NoAgentsError
from canter.evaluation.scores import Evaluator, Score
from canter.networks.policy import Policy
from canter.training.hooks.base import Hook
from canter.training.job import Iteration, Job
from canter.training.reports import Report
from canter.training.selection import Selection, comparable_threshold

log = logging.getLogger(__name__)

_AUTO_GAPS = (8_000, 100_000)
"""The fewest and the most steps between two evaluations, if `evaluation.every` is `auto`."""
_METRICS = ("mean_return", "std_return", "success_rate", "faults")
"""The fields of `Score` that become the metrics `eval/NAME`."""


class EvaluationHook(Hook):
    """Scores the policy every `evaluation.every` steps, and sets `job.result` at the end."""

    def on_start(self, job: Job) -> None:
        self._job, best = job, job.writer.read_best() if job.writer else None
        self._selection = Selection(job.settings, job.parts.env_info, job.counters, best)
        self._scored: Provenance | None = None
        self._has_no_agents = False

    def on_iteration(self, job: Job, iteration: Iteration) -> None:
        # A best agent from before the run's first action mask needs masks too.
        best = self._selection.best
        if best and job.counters.trained_with_masks and not best[1].trained_with_masks:
            self._selection.best = best[0], best[1].model_copy(update={"trained_with_masks": True})
            if job.writer:
                job.writer.write_best(*self._selection.best)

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
        values = {name: getattr(score, name) for name in _METRICS} | {"cut": score.cut or None}
        values["action_variation"] = gather(variation.value)[0]
        if not score.cut:
            values["reward_threshold"] = comparable_threshold(job.parts.env_info, job.settings)
        return {f"eval/{name}": value for name, value in values.items() if value is not None}

    def on_report(self, job: Job, report: Report) -> None:
        candidate, self._scored = self._scored or job.provenance(), None
        if candidate.score is not None or candidate.rating is not None:
            policy = job.trainer.policy
            if self._selection.offer(policy, candidate) and job.writer:
                job.writer.write_best(policy, candidate)

    def on_end(self, job: Job) -> None:
        # A stored comparison may have been played beside other agents of the other behaviours.
        has_companions = bool(job.options.runner and len(job.options.runner.participants) > 1)
        job.result = self._selection.result(
            job.agent(), job.parts.evaluator, job.writer, self._evaluating, has_companions
        )

    def _is_due(self, job: Job) -> bool:
        every, last = job.settings.evaluation.every, job.counters.evaluated_step
        if not every or job.is_finished:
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
        env_info, episodes = self._job.parts.env_info, self._job.settings.evaluation.episodes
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
