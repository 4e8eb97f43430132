"""The loop of a search: it hands runs to idle workers, and stores what comes of them."""

import functools
import logging
import math
import threading
import time
from pathlib import Path

from canter.core.errors import CanterError, RunError
from canter.runs.files import replacing
from canter.tuning import schedule
from canter.tuning.pool import SECONDS_TO_STOP, Call, Pool
from canter.tuning.records import EVALUATIONS, SEARCH_FILE, SearchRecord
from canter.tuning.request import Request, as_duration
from canter.tuning.schedule import Budget
from canter.tuning.storage import locked
from canter.tuning.study import Claim, Study
from canter.tuning.text import of_run
from canter.tuning.verdict import judge
from canter.tuning.worker import Progress

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 5
_MOST_FAILURES = 10
"""If this many trials fail before any completes, the fault is not in their settings."""
_SECONDS_TO_END = SECONDS_TO_STOP + 1
_TIMEOUT_IN_STEPS, _TIMEOUT_IN_TRIALS = 5, 3
"""A worker has hung if it is silent for so many times `env.timeout`, and a whole trial's time."""


class Search:
    """One machine's part in a search."""

    def __init__(
        self, request: Request, budget: Budget, study: Study, pool: Pool, folder: Path | None
    ) -> None:
        self._request, self._budget, self._study = request, budget, study
        self._pool, self._folder = pool, folder
        self._claims: dict[Call, Claim] = {}
        self._failures = 0
        """Counted anew in each start, so that a search goes on once the cause is mended."""
        self._lock = threading.Lock()
        """Guards the study, to which the pool's threads report their trials' scores."""

    def run(self) -> SearchRecord:
        """Train until the budget is spent and the finalists are compared, and return the record."""
        ended: list[Call] = []
        beaten_at = -math.inf
        try:
            while True:
                with self._lock:
                    for call in ended:
                        self._finish(call)
                    if is_due := time.monotonic() > beaten_at + _HEARTBEAT_SECONDS:
                        beaten_at = time.monotonic()
                        self._study.heartbeat()
                    if (ended or is_due or self._is_late) and not self._go_on():
                        break
                ended = self._pool.wait()
        finally:
            with self._lock:
                for call, claim in self._claims.items():
                    call.stop()
                    claim.record.state = "interrupted"
                    self._study.finish(claim)
                self._study.heartbeat()
                self._save(search := self._study.read())
        _check_not_all_failed(search)
        search.verdict = judge(search)
        self._save(search)
        return search

    @property
    def _is_late(self) -> bool:
        return self._study.seconds > self._budget.seconds - _SECONDS_TO_END

    def _go_on(self) -> bool:
        """Give each idle worker a run, if there is one. Returns whether the search goes on."""
        if self._is_late:
            return False
        budget, size, search = self._budget, self._pool.size, self._study.read()
        if self._failures >= _MOST_FAILURES:
            _check_not_all_failed(search)
        if schedule.are_trials_overdue(search, budget, size):
            for call in (call for call, claim in self._claims.items() if not claim.is_final):
                call.stop()
        durations = [run.seconds for run in search.trials if run.state == "complete"]
        durations += [learner.seconds for learner in search.plan.learners.values()]
        patience = _TIMEOUT_IN_STEPS * float(self._request.layers.get("env.timeout") or 60)
        self._pool.timeout = max(patience, _TIMEOUT_IN_TRIALS * max(durations))
        while self._pool.has_room and (claim := self._claim(search)):
            record = claim.record
            layers = self._request.with_changes(record.changes | {"seed": record.seed})
            listener = functools.partial(self._note, claim)
            self._claims[self._pool.start("train", layers, claim.is_final, listener=listener)] = (
                claim
            )
            search = self._study.read()
        self._save(search)
        return bool(self._claims) or any(
            x.state == "running" for x in search.trials + search.finals
        )

    def _claim(self, search: SearchRecord) -> Claim | None:
        if schedule.has_room_for_trial(search, self._budget, self._pool.size):
            return self._study.claim_trial(search)
        final = schedule.next_final(search, self._budget)
        return self._study.claim_final(*final) if final else None

    def _note(self, claim: Claim, progress: Progress) -> bool:
        """Record a run's progress, and return whether it is to go on. Runs in the pool's thread."""
        record, steps = claim.record, claim.record.changes["steps"]
        with self._lock:
            if progress.score is None or record.state != "running":
                return record.state == "running"
            record.first_seconds = record.first_seconds or self._study.seconds - record.started
            record.curve.append((progress.step, progress.score))
            if claim.is_final or progress.step >= steps:
                return True
            evaluation = min(progress.step // max(steps // EVALUATIONS, 1), EVALUATIONS)
            if self._study.should_prune(claim, evaluation, progress.score):
                record.state = "pruned"
            return record.state == "running"

    def _finish(self, call: Call) -> None:
        record, error = self._claims[call].record, call.future.exception()
        if error is None and (outcome := call.future.result()):
            record.state, (record.score, record.is_cut) = "complete", outcome
        elif call.is_stopped:
            record.state = "interrupted"
        elif isinstance(error, CanterError):
            record.state, record.error = "failed", str(error)
            self._failures += 1
        elif error:
            raise error
        self._study.finish(claim := self._claims.pop(call))
        log.info(f"{as_duration(self._study.seconds)}  {of_run(record, is_final=claim.is_final)}")

    def _save(self, search: SearchRecord) -> None:
        """Write `search.json`, from which a report is drawn without the storage."""
        if self._folder:
            with locked(file := self._folder / SEARCH_FILE), replacing(file) as scratch:
                scratch.write_text(search.model_dump_json() + "\n", encoding="utf-8")


def _check_not_all_failed(search: SearchRecord) -> None:
    ended = [trial for trial in search.trials if trial.has_ended]
    if ended and all(trial.state == "failed" for trial in ended):
        raise RunError(f"all {len(ended)} trials have failed. The last: {ended[-1].error}")
