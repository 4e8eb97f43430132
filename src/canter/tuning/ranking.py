"""Ranking the settings that trials have had, when one seed's score may be luck."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from canter.tuning.records import RunRecord, SearchRecord

_CONTENDERS, _SEEDS = 3, 3
"""The few best settings get this many trials each, on different seeds."""
_MOST_REPEATS = 0.4
"""The share of all trials that may repeat another."""
_TRIALS_BEFORE_REPEATS = 8


class _Tried(NamedTuple):
    """Settings that at least one trial has completed."""

    first: RunRecord
    merits: list[float]
    """For each ended trial with these settings, its score, signed so that higher is better."""
    begun: int


def ranked(search: SearchRecord) -> list[RunRecord]:
    """Return a trial for each of the settings that have completed one, the best first.

    The mean of all trials counts as one more seed of each, so a score that several seeds have
    reached can outrank a higher one that a single seed has.
    """
    tried, merits = _tried(search), _merits(search).values()
    usual = statistics.fmean(merits) if merits else 0.0
    tried.sort(key=lambda each: -statistics.fmean([*each.merits, usual]))
    return [each.first for each in tried]


def next_repeat(search: SearchRecord) -> RunRecord | None:
    """Return a trial whose settings are due to be tried on another seed, if there is one."""
    trials = [trial for trial in search.trials if trial.state != "interrupted"]
    repeats = sum(trial.repeats is not None for trial in trials)
    if len(trials) < _TRIALS_BEFORE_REPEATS or repeats + 1 > _MOST_REPEATS * (len(trials) + 1):
        return None
    # The defaults are a finalist in any case.
    tried = [each for each in _tried(search) if each.first.changes != search.plan.defaults]
    best = sorted(tried, key=lambda each: -statistics.fmean(each.merits))[:_CONTENDERS]
    due = (each for each in best if len(each.merits) == each.begun < _SEEDS)
    return next((each.first for each in due), None)


def _tried(search: SearchRecord) -> list[_Tried]:
    merits, alike = _merits(search), defaultdict(list)
    for trial in search.trials:
        if trial.state != "interrupted":
            alike[repr(sorted(trial.changes.items()))].append(trial)
    return [
        _Tried(first, [merits[x.number] for x in trials if x.has_ended], len(trials))
        for trials in alike.values()
        if (first := next((x for x in trials if x.state == "complete"), None))
    ]


def _merits(search: SearchRecord) -> dict[int, float]:
    """Each ended trial's signed score. Pruned, it is its last evaluation, and failed, the worst."""
    sign, ended = search.plan.sign, [trial for trial in search.trials if trial.has_ended]
    known = {x.number: sign * x.last_score for x in ended if x.last_score is not None}
    worst = min(known.values(), default=0.0)
    return {trial.number: known.get(trial.number, worst) for trial in ended}
