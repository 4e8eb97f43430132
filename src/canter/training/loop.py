"""The training loop: iterate, and between compiled calls evaluate, report, save and stop."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from canter.agent.agent import Agent
from canter.agent.evaluation import Score, Scorer
from canter.agent.file import Provenance
from canter.agent.filming import Filmer
from canter.collect.chooser import Chooser
from canter.collect.episodes import Outcomes
from canter.core.errors import CanterError, EnvError, RunError
from canter.core.ranks import gather, greatest, rank
from canter.core.seeds import Purpose, episode_seed
from canter.envs.host import Task
from canter.training.archive import Archive
from canter.training.display import Display
from canter.training.engine import Engine, Iteration
from canter.training.interrupts import Interrupts
from canter.training.layouts import Layout
from canter.training.ledger import RATING, FaultWatch, Ledger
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
    evaluator: Scorer | None
    filmer: Filmer | None
    archive: Archive | None
    display: Display
    interrupts: Interrupts
    callback: Callback | None
    is_new: bool
    _faults: FaultWatch = field(default_factory=FaultWatch)
    is_stopping: bool = False
    _doubts_rewards: bool = False

    def run(self) -> Agent:
        try:
            self.begin()
            while not (self.is_finished or self.is_stopping):
                self.advance()
            self.save()
        except BaseException:
            self.rescue()
            raise
        return self.agent()

    def begin(self) -> None:
        self._clock = time.perf_counter()
        self._saved_step, self._has_unsaved = self.ledger.step, self.is_new
        self.display.begin(self.ledger.step, self.settings.total_steps)
        if self.archive and not self.is_new:
            # The file may be from past this checkpoint, or have been lost.
            self.archive.publish(self.engine.policy, self._provenance())
        self.save()
        self.attend()

    def advance(self) -> None:
        self.interrupts.check()
        self.book(self._iterate())
        self.attend()

    @property
    def is_finished(self) -> bool:
        return self.ledger.step >= self.settings.total_steps or self._solves(self.ledger.score)

    def _solves(self, score: float | None) -> bool:
        threshold = self.task.reward_threshold if self.settings.steps is None else None
        return threshold is not None and score is not None and score >= threshold

    def _iterate(self) -> Iteration:
        ledger = self.ledger
        try:
            return self.engine.iterate(ledger.iterations, ledger.step, self.interrupts)
        except EnvError as error:
            raise EnvError(f"after step {ledger.step:,} of the run, {error}") from error.__cause__

    def book(self, result: Iteration) -> None:
        ledger, self._has_unsaved = self.ledger, True
        faults_before = ledger.faults
        ledger.add_steps(result.outcomes)
        ledger.updates = self.engine.updates
        ledger.rating = result.metrics.pop(RATING, None)
        for name, value in result.metrics.items():
            ledger.add_metric(name, value)
        for phase, spent in result.seconds.items():
            ledger.seconds_by_phase[phase] += spent
        self.display.advance(ledger.step)

        self._watch_rewards(result.metrics)
        if isinstance(result.outcomes, Outcomes):
            self._watch_faults(result.outcomes, are_first=not faults_before)

    def _watch_faults(self, outcomes: Outcomes, *, are_first: bool) -> None:
        self._faults.add(outcomes)
        if self._faults.faults and are_first:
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

    def attend(self) -> None:
        """Do whatever has fallen due at this step and is not yet done."""
        ledger, settings = self.ledger, self.settings
        if ledger.step > ledger.reported_step:
            evaluate = bool(settings.evaluation.every) and (
                self._evaluation_is_due() or self.is_finished
            )
            if (
                evaluate
                or self.is_finished
                or self._crossed(settings.metrics.every, ledger.reported_step)
            ):
                self._report(self._evaluate() if evaluate else None)
        if self._crossed(settings.checkpoint.every, self._saved_step):
            self.save()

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
        """Rank 0 alone has an evaluator, and tells the others."""
        own = self._score(self.evaluator) if self.evaluator else None
        told = gather(own and asdict(own))[0]
        return own or Score(**told)

    def _score(self, evaluator: Scorer) -> Score:
        # The same episodes every time, so that the best agent is not just the luckiest.
        seed = episode_seed(self.settings.seed, Purpose.EVALUATION)
        policy, episodes = self.engine.policy, self.settings.evaluation.episodes
        try:
            with self._timing("evaluating"), self.interrupts.allowed():
                self._film(Chooser(policy, deterministic=True), seed)
                return evaluator.score(policy, episodes, seed)
        except EnvError as error:
            step = self.ledger.step
            raise EnvError(f"in the evaluation at step {step:,}, {error}") from error.__cause__

    def _film(self, chooser: Chooser, seed: int) -> None:
        if self.filmer and self.archive:
            try:
                self.filmer.film(chooser, 1, seed, self.archive.clip(self.ledger.step))
            except CanterError as error:  # A clip is not worth the run.
                log.warning(f"There is no clip of step {self.ledger.step:,}: {error}")

    def _report(self, score: Score | None) -> None:
        ledger = self.ledger
        self._read_clock()
        row = ledger.row()
        if score:
            names = ("mean_return", "std_return", "success_rate", "faults")
            row |= {f"eval/{n}": getattr(score, n) for n in names if getattr(score, n) is not None}
        wants_stop = False
        if self.callback:
            report = Report(row, self.agent)
            with self.interrupts.allowed():
                wants_stop = self.callback(report) is False or report.stop_requested
        self.is_stopping = bool(greatest(wants_stop))
        if self.archive:
            if score or ledger.rating is not None:
                self.archive.offer_best(self.engine.policy, self._provenance(score))
            self.archive.append(row)
        if score:
            ledger.evaluated_step, ledger.score = ledger.step, score.mean_return
        ledger.close_row()
        self._has_unsaved = True
        self.display.report(row, is_last=self.is_finished or self.is_stopping)
        if self._solves(ledger.score):
            log.info(f"Reached the reward threshold of {self.task.reward_threshold:g}.")

    def save(self, *, anyway: bool = False) -> None:
        if self.archive and (self._has_unsaved or anyway):
            self._read_clock()
            with self._timing("saving"):
                policy, tensors = self.engine.policy, self.engine.snapshot()
                layout = Layout.of(self.engine.shards)
                self.archive.save(policy, self._provenance(), tensors, self.ledger, layout)
        self._saved_step, self._has_unsaved = self.ledger.step, False

    def rescue(self, *, anyway: bool = False) -> None:
        """Save what can be saved, and say where the run can go on from."""
        if not self.archive:
            return
        try:
            if self.engine.is_sound and self.interrupts.may_save:
                self.save(anyway=anyway)
        except RunError as error:
            log.warning(f"The run could not be saved: {error}")
        if rank() == 0 and (step := self.archive.newest_checkpoint()) is not None:
            log.warning(
                f"The run stopped early. Its last checkpoint is of step {step:,}; "
                f"continue with: {self.archive.resume_command}"
            )

    def agent(self) -> Agent:
        return Agent(self.engine.policy, self._provenance())

    def _provenance(self, fresh: Score | None = None) -> Provenance:
        ledger = self.ledger
        score = ledger.score if ledger.evaluated_step == ledger.step else None
        score = fresh.mean_return if fresh else score
        return Provenance(
            learner=self.settings.learner.kind, step=ledger.step, score=score, rating=ledger.rating
        )

    def _read_clock(self) -> None:
        previous, self._clock = self._clock, time.perf_counter()
        self.ledger.seconds += self._clock - previous

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.ledger.seconds_by_phase[phase] += time.perf_counter() - began
