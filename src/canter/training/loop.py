"""The training loop: iterate, and between compiled calls evaluate, report, save and stop."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from canter.agent.agent import Agent
from canter.agent.file import Provenance
from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import StepOutcomes
from canter.config.settings import Settings
from canter.core.errors import CanterError, EnvError, RunError
from canter.core.ranks import gather, greatest, rank
from canter.core.seeds import Purpose, episode_seed
from canter.distributed.layouts import DeviceLayout
from canter.envs.env_info import EnvInfo
from canter.evaluation.scores import Score, Scorer
from canter.evaluation.video import VideoRecorder
from canter.networks.policy import Policy
from canter.training.counters import RATING, Counters
from canter.training.display import Display
from canter.training.engine import Engine, Iteration
from canter.training.first_update import FirstUpdate
from canter.training.interrupts import Interrupts
from canter.training.reports import Callback, Report
from canter.training.run_writer import RunWriter
from canter.training.selection import Selection, reward_threshold
from canter.training.watches import FaultWatch, GoalRewardWatch

log = logging.getLogger(__name__)

_AUTO_EVALUATION_GAP = (8_000, 100_000)


@dataclass
class Loop:
    """Everything periodic is decided from step counts in the ledger, never from the clock.

    So a run can stop between any two actions here, and its resume takes the same next one.
    """

    settings: Settings
    env_info: EnvInfo
    engine: Engine
    ledger: Counters
    evaluator: Scorer | None
    video_recorder: VideoRecorder | None
    archive: RunWriter | None
    display: Display
    interrupts: Interrupts
    callback: Callback | None
    first_update: FirstUpdate
    is_new: bool
    is_staged: bool = False
    """Whether `archive` is a hidden folder, which is yet to replace an older run."""
    is_stopping: bool = False

    def __post_init__(self) -> None:
        best = self.archive.read_best() if self.archive else None
        self._selection = Selection(self.settings, self.env_info, self.ledger, best)
        self._threshold = reward_threshold(self.env_info, self.settings)
        self._faults = FaultWatch(self.env_info.label, has_warned=self.ledger.faults > 0)
        self._goal_rewards = GoalRewardWatch(
            self.env_info.label, may_stop=self.settings.env.check_goal_rewards
        )

    def run(self) -> Agent:
        """Train to the end, and give the run's result."""
        try:
            self.begin()
            while not (self.is_finished or self.is_stopping):
                self.advance()
            self.end()
            if not self.is_stopping:
                self.first_update.require()
            return self.result()
        except BaseException:
            self.rescue()
            raise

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

    def end(self, *, anyway: bool = False) -> None:
        """Save for the last time."""
        if self.ledger.updates:
            self.first_update.release()
        self.save(anyway=anyway)

    @property
    def is_finished(self) -> bool:
        return self.ledger.step >= self.settings.total_steps or self._is_solved

    @property
    def _is_solved(self) -> bool:
        ledger = self.ledger
        if self._threshold is None or ledger.score is None:
            return False
        return ledger.score >= self._threshold and not (ledger.score_cut or ledger.score_faults)

    def _iterate(self) -> Iteration:
        ledger = self.ledger
        try:
            return self.engine.iterate(ledger.iterations, ledger.step, self.interrupts)
        except EnvError as error:
            raise EnvError(f"after step {ledger.step:,} of the run, {error}") from error.__cause__

    def book(self, result: Iteration) -> None:
        ledger, self._has_unsaved = self.ledger, True
        ledger.add_steps(result.outcomes, self.env_info)
        ledger.updates = self.engine.updates
        ledger.rating = result.metrics.pop(RATING, None)
        for name, value in result.metrics.items():
            ledger.add_metric(name, value)
        for phase, spent in result.seconds.items():
            ledger.seconds_by_phase[phase] += spent
        self.display.advance(ledger.step)

        if isinstance(result.outcomes, StepOutcomes):
            self._goal_rewards.add(result.outcomes, result.metrics)
            self._faults.add(result.outcomes)
        self._note_masks()
        self.first_update.check()

    def _note_masks(self) -> None:
        """A best agent from before the run's first action mask needs masks too."""
        best = self._selection.best
        if best and self.ledger.trained_with_masks and not best[1].trained_with_masks:
            self._selection.best = best[0], best[1].model_copy(update={"trained_with_masks": True})
            if self.archive:
                self.archive.write_best(*self._selection.best)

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
        def score(evaluator: Scorer, seed: int) -> Score:
            self._film(ActingPolicy(self.engine.policy, deterministic=True), seed)
            return evaluator.score(self.engine.policy, self.settings.evaluation.episodes, seed)

        return self._on_first_rank(score)

    def _play_whole(self, policy: Policy) -> Score:
        episodes = self.settings.evaluation.episodes
        return self._on_first_rank(
            lambda evaluator, seed: evaluator.unshortened(self.env_info).score(
                policy, episodes, seed
            )
        )

    def _on_first_rank(self, score: Callable[[Scorer, int], Score]) -> Score:
        """Rank 0 alone has an evaluator, and tells the others."""
        own = None
        if self.evaluator:
            # The same episodes every time, so that the best agent is not just the luckiest.
            seed = episode_seed(self.settings.seed, Purpose.EVALUATION)
            with self._timing("evaluating"), self._evaluating():
                own = score(self.evaluator, seed)
        told = gather(own and asdict(own))[0]
        return own or Score(**told)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        try:
            with self.interrupts.allowed():
                yield
        except EnvError as error:
            step = self.ledger.step
            raise EnvError(f"in the evaluation at step {step:,}, {error}") from error.__cause__

    def _film(self, acting_policy: ActingPolicy, seed: int) -> None:
        if self.video_recorder and self.archive:
            try:
                self.video_recorder.film(
                    acting_policy, 1, seed, self.archive.clip(self.ledger.step)
                )
            except CanterError as error:  # A clip is not worth the run.
                log.warning(f"There is no clip of step {self.ledger.step:,}: {error}")

    def _report(self, score: Score | None) -> None:
        ledger, candidate = self.ledger, self._provenance(score)
        if score:
            policy = self.engine.policy
            candidate = self._selection.with_whole_score(policy, candidate, self._play_whole)
        self._read_clock()
        row = ledger.row()
        if score:
            names = ("mean_return", "std_return", "success_rate", "faults")
            row |= {f"eval/{n}": getattr(score, n) for n in names if getattr(score, n) is not None}
            row |= {"eval/cut": score.cut} if score.cut else {}
        try:
            wants_stop = self._call_back(row)
        finally:
            # If the callback raised, the ledger's row stays open, and a resume reports it again.
            self._record(row, candidate)
        self.is_stopping |= bool(greatest(wants_stop))
        if score:
            ledger.evaluated_step, ledger.score = ledger.step, score.mean_return
            ledger.score_cut, ledger.score_faults = score.cut, score.faults
        ledger.close_row()
        self._has_unsaved = True
        self.display.report(row, is_last=self.is_finished or self.is_stopping)
        if self._is_solved:
            log.info(f"Reached the reward threshold of {self._threshold:g}.")

    def _call_back(self, row: dict[str, float]) -> bool:
        """Whether the callback wants the run to stop."""
        if not self.callback:
            return False
        report = Report(row, self.agent)
        with self.interrupts.allowed():
            return self.callback(report) is False or report.stop_requested

    def _record(self, row: dict[str, float], candidate: Provenance) -> None:
        if candidate.score is not None or candidate.rating is not None:
            policy = self.engine.policy
            if self._selection.offer(policy, candidate) and self.archive:
                self.archive.write_best(policy, candidate)
        if self.archive:
            self.archive.append(row)

    def result(self, *, afresh: bool = False) -> Agent:
        """The better of the best and the latest agent. Call this after `end`.

        A stored comparison of the same two agents is reused, unless one is wanted `afresh`.
        """
        evaluator, latest = self.evaluator, self.agent()
        return self._selection.result(latest, evaluator, self.archive, self._evaluating, afresh)

    def save(self, *, anyway: bool = False) -> None:
        if self.archive and (self._has_unsaved or anyway):
            self._read_clock()
            with self._timing("saving"):
                policy, tensors = self.engine.policy, self.engine.snapshot()
                layout = DeviceLayout.of(self.engine.shards)
                self.archive.save(policy, self._provenance(), tensors, self.ledger, layout)
        self._saved_step, self._has_unsaved = self.ledger.step, False

    def rescue(self, *, anyway: bool = False) -> None:
        """Save what can be saved, and say where the run can go on from."""
        if not self.archive or self.is_staged:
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
        score, cut, faults = None, 0, 0
        if fresh:
            score, cut, faults = fresh.mean_return, fresh.cut, fresh.faults
        elif ledger.evaluated_step == ledger.step:
            score, cut, faults = ledger.score, ledger.score_cut, ledger.score_faults
        return Provenance(
            learner=self.settings.learner.kind,
            step=ledger.step,
            score=score,
            rating=ledger.rating,
            cut=cut,
            faults=faults,
            trained_with_masks=ledger.trained_with_masks,
        )

    def _read_clock(self) -> None:
        previous, self._clock = self._clock, time.perf_counter()
        self.ledger.seconds += self._clock - previous

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.ledger.seconds_by_phase[phase] += time.perf_counter() - began
