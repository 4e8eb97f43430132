"""The training loop: iterate, and between compiled calls evaluate, report, save and stop."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from canter.agent.agent import Agent
from canter.agent.evaluation import Evaluator, Score
from canter.agent.file import Provenance
from canter.core.errors import EnvError, RunError
from canter.core.seeds import Purpose, episode_seed
from canter.envs.host import Task
from canter.training.archive import Archive
from canter.training.display import Display
from canter.training.engines import Engine
from canter.training.interrupts import Interrupts
from canter.training.ledger import FaultWatch, Ledger
from canter.training.reports import Callback, Report
from canter.training.settings import Settings

log = logging.getLogger(__name__)

_AUTO_EVALUATION_GAP = (8_000, 100_000)


@dataclass
class Loop:
    """Everything periodic is decided from step counts in the ledger, never from the clock.

    So a run can stop between any two actions here, and its resume takes the same next one.
    """

    settings: Settings
    task: Task
    engine: Engine
    ledger: Ledger
    evaluator: Evaluator | None
    archive: Archive | None
    display: Display
    interrupts: Interrupts
    callback: Callback | None
    _faults: FaultWatch = field(default_factory=FaultWatch)
    _is_stopping: bool = False
    _doubts_rewards: bool = False

    def run(self, *, is_new: bool) -> Agent:
        self._clock = time.perf_counter()
        self._saved_step = self.ledger.step
        self._has_unsaved = is_new
        self.display.begin(self.ledger.step, self.settings.total_steps)
        try:
            if self.archive and not is_new:
                # The file may be from past this checkpoint, or have been lost.
                self.archive.publish(self.engine.pipeline.policy, self._provenance())
            self._save()
            self._attend()
            while not (self.is_finished or self._is_stopping):
                self.interrupts.check()
                self._iterate()
                self._attend()
            self._save()
        except BaseException:
            self._rescue()
            raise
        return self._agent()

    @property
    def is_finished(self) -> bool:
        return self.ledger.step >= self.settings.total_steps or self._solves(self.ledger.score)

    def _solves(self, score: float | None) -> bool:
        threshold = self.task.reward_threshold if self.settings.steps is None else None
        return threshold is not None and score is not None and score >= threshold

    def _iterate(self) -> None:
        ledger = self.ledger
        try:
            result = self.engine.iterate(ledger.iterations, ledger.step, self.interrupts)
        except EnvError as error:
            raise EnvError(f"after step {ledger.step:,} of the run, {error}") from error.__cause__
        self._has_unsaved = True
        faults_before = ledger.faults
        ledger.add_steps(result.outcomes)
        ledger.updates = int(self.engine.pipeline.learner.updates)
        for name, value in result.metrics.items():
            ledger.add_metric(name, value)
        for phase, spent in result.seconds.items():
            ledger.seconds_by_phase[phase] += spent
        self.display.advance(ledger.step)

        self._watch_rewards(result.metrics)
        self._faults.add(result.outcomes)
        if ledger.faults and not faults_before:
            log.warning(
                f"{self.task.label} gave NaN or infinity. Each such step is dropped, ends its "
                "episode, and is counted in the metric `faults`."
            )
        if self._faults.is_exceeded:
            raise RunError(
                f"{self.task.label} gave NaN or infinity in {self._faults.faults:,} of the last "
                f"{self._faults.steps:,} steps, over the limit of {FaultWatch.LIMIT:.0%}. "
                "The simulation is unstable: check its time step and the range of its actions."
            )

    def _watch_rewards(self, metrics: dict[str, float]) -> None:
        if metrics.get("hindsight/mismatched_share") and not self._doubts_rewards:
            self._doubts_rewards = True
            log.warning(
                f"{self.task.label} paid a reward that its compute_reward does not give, so steps "
                "with new goals are paid by another rule. Check for wrappers that change rewards "
                "or goals. If it reads `info` that only some steps have, set hindsight.info."
            )

    def _attend(self) -> None:
        """Do whatever has fallen due at this step and is not yet done."""
        ledger, settings = self.ledger, self.settings
        if ledger.step > ledger.reported_step:
            evaluate = self.evaluator is not None and (
                self._evaluation_is_due() or self.is_finished
            )
            if (
                evaluate
                or self.is_finished
                or self._crossed(settings.metrics.every, ledger.reported_step)
            ):
                self._report(self._evaluate() if evaluate else None)
        if self._crossed(settings.checkpoint.every, self._saved_step):
            self._save()

    def _crossed(self, every: int, since: int) -> bool:
        return every > 0 and self.ledger.step // every > since // every

    def _evaluation_is_due(self) -> bool:
        every, last = self.settings.evaluation.every, self.ledger.evaluated_step
        if isinstance(every, int):
            return self._crossed(every, last)
        # Often at first, so that an easy task ends early; then rarely, so that it costs little.
        shortest, longest = _AUTO_EVALUATION_GAP
        return self.ledger.step >= last + min(max(last // 2, shortest), longest)

    def _evaluate(self) -> Score:
        assert self.evaluator
        # The same episodes every time, so that the best agent is not just the luckiest.
        seed = episode_seed(self.settings.seed, Purpose.EVALUATION)
        policy, episodes = self.engine.pipeline.policy, self.settings.evaluation.episodes
        try:
            with self._timing("evaluating"), self.interrupts.allowed():
                return self.evaluator.score(policy, episodes, seed)
        except EnvError as error:
            step = self.ledger.step
            raise EnvError(f"in the evaluation at step {step:,}, {error}") from error.__cause__

    def _report(self, score: Score | None) -> None:
        ledger = self.ledger
        self._read_clock()
        row = ledger.row()
        if score:
            names = ("mean_return", "std_return", "success_rate", "faults")
            row |= {f"eval/{n}": getattr(score, n) for n in names if getattr(score, n) is not None}
        if self.callback:
            report = Report(row, self._agent)
            with self.interrupts.allowed():
                self._is_stopping = self.callback(report) is False or report.stop_requested
        if self.archive:
            if score:
                self.archive.offer_best(self.engine.pipeline.policy, self._provenance(score))
            self.archive.metrics.append(row)
        if score:
            ledger.evaluated_step, ledger.score = ledger.step, score.mean_return
        ledger.close_row()
        self._has_unsaved = True
        self.display.report(row, is_last=self.is_finished or self._is_stopping)
        if self._solves(ledger.score):
            log.info(f"Reached the reward threshold of {self.task.reward_threshold:g}.")

    def _save(self) -> None:
        if self.archive and self._has_unsaved:
            self._read_clock()
            with self._timing("saving"):
                policy, tensors = self.engine.pipeline.policy, self.engine.snapshot()
                self.archive.save(policy, self._provenance(), tensors, self.ledger)
        self._saved_step, self._has_unsaved = self.ledger.step, False

    def _rescue(self) -> None:
        """Save what can be saved, and say where the run can go on from."""
        if not self.archive:
            return
        try:
            if self.engine.is_sound:
                self._save()
        except RunError as error:
            log.warning(f"The run could not be saved: {error}")
        if (step := self.archive.newest_checkpoint()) is not None:
            log.warning(
                f"The run stopped early. Its last checkpoint is of step {step:,}; "
                f"continue with: canter resume {self.archive.path}"
            )

    def _agent(self) -> Agent:
        return Agent(self.engine.pipeline.policy, self._provenance())

    def _provenance(self, fresh: Score | None = None) -> Provenance:
        ledger = self.ledger
        score = ledger.score if ledger.evaluated_step == ledger.step else None
        score = fresh.mean_return if fresh else score
        return Provenance(learner=self.settings.learner.kind, step=ledger.step, score=score)

    def _read_clock(self) -> None:
        previous, self._clock = self._clock, time.perf_counter()
        self.ledger.seconds += self._clock - previous

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.ledger.seconds_by_phase[phase] += time.perf_counter() - began
