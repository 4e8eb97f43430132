"""A search in Optuna's storage, which any number of processes may share.

There are three Optuna studies: the trials, the finalists' runs, and one whose first entry is the
plan. Each Optuna trial carries its `RunRecord` and its owner as user attributes.
"""

import json
import math
import socket
import time
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import optuna
import psutil
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from canter.core.seeds import SEED_RANGE
from canter.core.settings import Values
from canter.tuning.ranking import next_repeat
from canter.tuning.records import DEFAULTS, Finalist, Plan, RunRecord, SearchRecord
from canter.tuning.schedule import trial_seed
from canter.tuning.space import LEARNER, Choices, Range

_SILENT_SECONDS = 120
"""A run on another machine is given up after this long without a heartbeat."""
_RANDOM_TRIALS = 8
"""Until this many trials have ended, one that is not a starting point is drawn at random."""
_HEARTBEAT = "heartbeat"
_DIGITS = 3
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    # The sampler ignores a trial that Optuna knows as failed, and would try such settings again.
    "failed": TrialState.PRUNED,
    "interrupted": TrialState.FAIL,
}


class Claim(NamedTuple):
    """A run that this process has undertaken."""

    trial: optuna.Trial
    record: RunRecord
    is_final: bool


def stored_plan(storage: BaseStorage, name: str, proposed: Plan | None = None) -> Plan | None:
    """Return the plan of the search `name`, or None. Of all `proposed` plans, the first holds."""
    if not proposed and f"{name}/plan" not in optuna.get_all_study_names(storage):
        return None
    study = optuna.create_study(storage=storage, study_name=f"{name}/plan", load_if_exists=True)
    if proposed:
        study.add_trial(optuna.create_trial(value=0, user_attrs={"plan": proposed.model_dump()}))
    return Plan.model_validate(study.trials[0].user_attrs["plan"]) if study.trials else None


class Study:
    """Hands out a search's runs, and stores their outcomes. Use it from one thread at a time."""

    def __init__(self, storage: BaseStorage, name: str, plan: Plan, spent: float) -> None:
        """`spent` is the seconds that this process has taken so far."""
        self.plan = plan
        self._trials, self._finals = (
            optuna.create_study(
                storage=storage,
                study_name=study_name,
                load_if_exists=True,
                direction="maximize" if plan.goal == "max" else "minimize",
                pruner=optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=2),
            )
            for study_name in (name, f"{name}/finals")
        )
        self._origin = time.monotonic() - spent
        self._owner = [socket.gethostname(), (own := psutil.Process()).pid, own.create_time()]
        self._heard: dict[tuple[str, int], tuple[object, float]] = {}
        """For each run of another process, its latest heartbeat and when this one first saw it."""
        self.heartbeat()

    @property
    def seconds(self) -> float:
        """The time for which the search has run, on any machine and in any start."""
        return time.monotonic() - self._origin

    def read(self) -> SearchRecord:
        trials, finals = (
            list(filter(None, map(_record_of, study.get_trials(deepcopy=False))))
            for study in (self._trials, self._finals)
        )
        return SearchRecord(plan=self.plan, seconds=self.seconds, trials=trials, finals=finals)

    def heartbeat(self) -> None:
        """Show that this process is alive, share the search's time, and give up dead ones' runs."""
        beats = {k: x for k, x in self._trials.user_attrs.items() if k.startswith(_HEARTBEAT)}
        self._origin = min(self._origin, time.monotonic() - max(beats.values(), default=0))
        self._trials.set_user_attr(_heartbeat_of(self._owner), self.seconds)
        for study in (self._trials, self._finals):
            for trial in study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                if self._is_dead(study.study_name, trial, beats):
                    _tell(study, trial.number, None, TrialState.FAIL)

    def claim_trial(self, search: SearchRecord) -> Claim:
        """Begin an untried starting point, or else a repeat, or else what the sampler draws."""
        if not self._trials.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            self._enqueue(search)
        self._trials.sampler = _sampler(trial_seed(search, len(search.trials)))
        trial, learners = self._trials.ask(), self.plan.learners
        kinds = [kind for kind, learner in learners.items() if learner.is_searched]
        kind, name = trial.user_attrs.get("start", (kinds[0], ""))
        if len(kinds) > 1 and kind in kinds:
            kind = trial.suggest_categorical(LEARNER, kinds)
        learner = learners[kind]
        searched = learner.starts[name] if name else learner.space
        values = {key: _suggest(trial, kind, key, learner.space[key]) for key in searched}
        # The values of the defaults only tell the sampler where they lie.
        values = {} if name == DEFAULTS else values | learner.kept
        changes = {LEARNER: kind, "steps": learner.steps} | values
        return self._begin(trial, name, changes, trial_seed(search, trial.number), is_final=False)

    def claim_final(self, finalist: Finalist, seed: int) -> Claim:
        return self._begin(self._finals.ask(), finalist.name, finalist.changes, seed, is_final=True)

    def should_prune(self, claim: Claim, evaluation: int, score: float) -> bool:
        """Store the score of a trial's `evaluation`, from 1, and return whether to end the trial.

        A starting point, which may be slow to begin with by design, runs to its end. So does a
        repeat, whose score is averaged with others.
        """
        with suppress(UpdateFinishedTrialError):
            claim.trial.report(score, evaluation)
        is_drawn = not claim.record.name and claim.record.repeats is None
        return is_drawn and claim.trial.should_prune()

    def finish(self, claim: Claim) -> None:
        """Store the outcome that is in the claim's record."""
        trial, record, _ = claim
        record.seconds = self.seconds - record.started
        with suppress(UpdateFinishedTrialError):  # Another machine has given this run up.
            trial.set_user_attr("record", record.model_dump())
        score = record.score if record.state == "complete" else None
        _tell(trial.study, trial.number, score, _STATES[record.state])

    def _enqueue(self, search: SearchRecord) -> None:
        """Queue a starting point or a repeat, if one is due. The learners' points take turns."""
        tried = {(x.changes[LEARNER], x.name) for x in search.trials if x.state != "interrupted"}
        untried = [
            (place, kind, name)
            for kind, learner in self.plan.learners.items()
            for place, name in enumerate(learner.starts)
            if (kind, name) not in tried
        ]
        if untried:
            _, kind, name = min(untried, key=lambda start: start[0])
            space, point = self.plan.learners[kind].space, self.plan.learners[kind].starts[name]
            values = {_parameter(kind, k, space[k]): _drawn(space[k], x) for k, x in point.items()}
            self._trials.enqueue_trial({LEARNER: kind} | values, {"start": [kind, name]})
        elif earlier := next_repeat(search):
            drawn = self._trials.get_trials(deepcopy=False)[earlier.number].params
            notes = {"start": [earlier.changes[LEARNER], earlier.name], "repeats": earlier.number}
            self._trials.enqueue_trial(drawn, notes)

    def _begin(
        self, trial: optuna.Trial, name: str, changes: Values, seed: int, *, is_final: bool
    ) -> Claim:
        record = RunRecord(
            number=trial.number, name=name, changes=changes, seed=seed, started=self.seconds
        )
        record.repeats = trial.user_attrs.get("repeats")
        trial.set_user_attr("owner", self._owner)
        trial.set_user_attr("record", record.model_dump())
        return Claim(trial, record, is_final)

    def _is_dead(self, study: str, trial: FrozenTrial, beats: dict[str, float]) -> bool:
        owner = trial.user_attrs.get("owner")
        if owner == self._owner:
            return False
        if owner and owner[0] == self._owner[0] and not _is_running(*owner[1:]):
            return True
        # Machines' clocks may differ, so the silence is timed here.
        key, beat = (study, trial.number), beats.get(_heartbeat_of(owner))
        if key not in self._heard or self._heard[key][0] != beat:
            self._heard[key] = beat, time.monotonic()
        return time.monotonic() - self._heard[key][1] > _SILENT_SECONDS


def _sampler(seed: int) -> optuna.samplers.BaseSampler:
    """A sampler for one trial. A lasting one would repeat its draws on each machine and start."""
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        return optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS,
            seed=seed % SEED_RANGE,
            multivariate=True,
            group=True,  # Each learner has settings of its own.
            constant_liar=True,  # Trials that run side by side keep apart.
        )


def _heartbeat_of(owner: object) -> str:
    """The name of the study's attribute in which a process writes the search's time."""
    return f"{_HEARTBEAT} {json.dumps(owner)}"


def _is_running(process_id: int, created: float) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(process_id)
        return abs(process.create_time() - created) < 2 and process.status() != psutil.STATUS_ZOMBIE
    return False


def _tell(study: optuna.Study, number: int, score: float | None, state: TrialState) -> None:
    with suppress(UpdateFinishedTrialError):
        study.tell(number, score, state, skip_if_finished=True)


def _record_of(trial: FrozenTrial) -> RunRecord | None:
    if "record" not in trial.user_attrs:
        return None
    record = RunRecord.model_validate(trial.user_attrs["record"])
    if trial.state == TrialState.FAIL:
        record.state = "interrupted"
    return record


def _parameter(kind: str, key: str, values: Range | Choices) -> str:
    """Optuna's name for a setting. Each learner has its own, as what suits one may not another."""
    return f"{kind}: {'1 - ' * (isinstance(values, Range) and values.log == 'complement')}{key}"


def _drawn(values: Range | Choices, value: Any) -> Any:
    """Return the number that Optuna draws for a setting's `value`."""
    return 1 - value if isinstance(values, Range) and values.log == "complement" else value


def _suggest(trial: optuna.Trial, kind: str, key: str, values: Range | Choices) -> Any:
    """Draw a setting's value. A fraction is rounded, so that the settings file is easy to read."""
    name = _parameter(kind, key, values)
    if isinstance(values, Choices):  # Optuna stores no lists or dicts.
        return json.loads(trial.suggest_categorical(name, list(map(json.dumps, values.options))))
    if values.is_whole:
        return trial.suggest_int(name, int(values.low), int(values.high), log=values.log is True)
    low, high = sorted(_drawn(values, end) for end in (values.low, values.high))
    drawn = trial.suggest_float(name, low, high, log=bool(values.log))
    # A narrow range, such as 0.99 to 0.999, needs more digits.
    digits = _DIGITS + max(math.floor(math.log10(max(-low, high) / (high - low))), 0)
    rounded = float(f"{_drawn(values, float(f'{drawn:.{digits}g}')):.15g}")
    return min(max(rounded, values.low), values.high)
