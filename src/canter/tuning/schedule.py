"""Sharing a search's time and trials out: when the trials end, and who the finalists are.

These are functions of the stored records, so every machine and every later start agrees on them.
"""

import math
import statistics
from dataclasses import dataclass

from canter.core.settings import Values
from canter.tuning.ranking import ranked
from canter.tuning.records import DEFAULTS, Finalist, RunRecord, SearchRecord
from canter.tuning.space import LEARNER
from canter.tuning.verdict import LEAST_SEEDS

_MOST_FINALISTS, _TRIALS_PER_FINALIST = 3, 4
_FINAL_SEEDS, _TRIAL_SEEDS = 1000, 1_000_000
"""Where the two kinds of seed begin, above `seed`. The first seeds are left for the user's runs."""
MOST_SEEDS = 1000
_FINAL_COST = 1.25
"""A run on a fresh seed takes about this many trials' time, since it is evaluated more."""
_LEAST_TRIALS = 2
_SECONDS_TO_BUILD = 1.0


@dataclass(frozen=True)
class Budget:
    """The limits of a search, over all machines and all starts. A limit may be infinite."""

    trials: float
    seconds: float
    seeds: int
    """The fresh seeds for each finalist."""


def trial_seconds(seconds: float, workers: int) -> float:
    """How long a trial may take, if the user gives no steps and the search has `seconds`.

    There is then time for about 40 whole trials and the finalists. Past 8 workers there are more.
    """
    return seconds / max(64 / workers, 8)


def least_seconds(trial: float, workers: int) -> float:
    """The time of the smallest search that names a winner, if a trial takes `trial` seconds."""
    rounds = math.ceil(2 * LEAST_SEEDS / workers) * _FINAL_COST + math.ceil(_LEAST_TRIALS / workers)
    return trial * rounds


def trial_seed(search: SearchRecord, number: int) -> int:
    """Each trial has its own seed, so that the search cannot fit the luck of one."""
    return search.plan.seed + _TRIAL_SEEDS + number


def finalists(search: SearchRecord, budget: Budget) -> list[Finalist]:
    """Return the defaults, and then the best trials: as many as half of the time can train."""
    plan, chosen = search.plan, [Finalist(name=DEFAULTS, changes=search.plan.defaults)]
    for trial in ranked(search):
        if any(trial.changes == other.changes for other in chosen):
            continue
        more = [*chosen, Finalist(name=f"trial {trial.number}", changes=trial.changes)]
        is_too_long = _work(search, more, budget.seeds) / plan.workers > budget.seconds / 2
        is_too_many = len(chosen) > min(_MOST_FINALISTS, budget.trials / _TRIALS_PER_FINALIST)
        if len(chosen) > 1 and (is_too_many or is_too_long):
            break
        chosen = more
    return chosen


def _reserve(search: SearchRecord, budget: Budget, workers: int) -> float:
    """Return the seconds that are set aside for the fresh seeds, if `workers` train them."""
    chosen = finalists(search, budget)
    longest = _FINAL_COST * max(_duration(search, each.changes) for each in chosen)
    needed = _work(search, chosen, budget.seeds) / workers + longest  # The last run ends alone.
    return min(needed, budget.seconds * 0.6)


def has_room_for_trial(search: SearchRecord, budget: Budget, workers: int) -> bool:
    """Whether another trial may begin. `workers` is this machine's number of them."""
    counted = [trial for trial in search.trials if trial.state != "interrupted"]
    if len(counted) >= budget.trials:
        return False
    if math.isinf(budget.seconds) or len(counted) < _LEAST_TRIALS:
        return not are_trials_overdue(search, budget, workers)
    workers = max(workers, 1 + sum(trial.state == "running" for trial in counted))
    left = budget.seconds - search.seconds - _reserve(search, budget, workers)
    return left > _duration(search, search.plan.defaults)


def are_trials_overdue(search: SearchRecord, budget: Budget, workers: int) -> bool:
    """Whether running trials must stop. They may take some of the finalists' time, but not most."""
    if len(finalists(search, budget)) == 1:  # Stopping them would leave nothing to compare.
        return False
    return search.seconds > budget.seconds - 0.6 * _reserve(search, budget, workers)


def next_final(search: SearchRecord, budget: Budget) -> tuple[Finalist, int] | None:
    """Return a finalist and a fresh seed that nobody has begun, or None if there is none now.

    While trials still run, only the defaults are sure to be a finalist. After that, all finalists
    get one seed before any gets the next, so that they can be compared if the time runs out.
    """
    chosen = finalists(search, budget)
    if len(chosen) == 1:  # There is nothing to compare the defaults with.
        return None
    if any(trial.state == "running" for trial in search.trials):
        chosen = chosen[:1]
    begun = [(run.changes, run.seed) for run in search.finals if run.state != "interrupted"]
    first = search.plan.seed + _FINAL_SEEDS
    pairs = ((each, seed) for seed in range(first, first + budget.seeds) for each in chosen)
    return next(((each, seed) for each, seed in pairs if (each.changes, seed) not in begun), None)


def _work(search: SearchRecord, chosen: list[Finalist], seeds: int) -> float:
    return _FINAL_COST * seeds * sum(_duration(search, each.changes) for each in chosen)


def _duration(search: SearchRecord, changes: Values) -> float:
    """Estimate the seconds of a trial with these `changes`, from the finished ones most like it."""

    def is_alike(trial: RunRecord) -> bool:
        return trial.state == "complete" and trial.changes[LEARNER] == changes[LEARNER]

    alike = list(filter(is_alike, search.trials))
    same = [trial for trial in alike if trial.changes == changes]
    if not alike:
        return search.plan.learners[changes[LEARNER]].seconds
    return statistics.median(map(_without_compiling, same or alike))


def _without_compiling(trial: RunRecord) -> float:
    """The seconds that a trial would take again, if its first stretch were like the later ones."""
    if len(trial.curve) < 2:
        return trial.seconds
    first, last = trial.curve[0][0], trial.curve[-1][0]
    again = (trial.seconds - trial.first_seconds) * last / (last - first) + _SECONDS_TO_BUILD
    return min(again, trial.seconds)
