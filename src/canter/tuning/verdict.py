"""Comparing the finalists on their fresh seeds, and naming the winner."""

import math
import statistics

from scipy.special import stdtrit

from canter.tuning.records import DEFAULTS, Finalist, RunRecord, SearchRecord, Verdict

LEAST_SEEDS = 2
"""With fewer, nothing says how much of a lead is luck."""
_TIE = 0.5
"""A lead of up to this many standard errors is a tie, which the defaults win."""


def judge(search: SearchRecord) -> Verdict:
    """Return the verdict on all settings that have been trained on fresh seeds.

    Only the seeds that all of them have finished count, so that all are compared alike. A finalist
    that came too late to keep up is left out, and so cannot undo an earlier comparison.
    """
    sign, finalists = search.plan.sign, _compared(search)
    runs = [_runs_by_seed(search, each) for each in finalists]
    seeds = sorted(set(runs[0]).intersection(*runs))
    worst = min(_all_scores(search), key=lambda score: sign * score, default=0.0)
    finalists = [
        _with_scores(finalist, [own[seed] for seed in seeds], worst)
        for finalist, own in zip(finalists, runs, strict=True)
    ]
    defaults, *others = finalists
    if not others or len(seeds) < LEAST_SEEDS:
        summary = (
            "No other settings were compared with the defaults on fresh seeds, so the defaults "
            "stay. Repeat the search with more time or trials to go on."
        )
        return Verdict(finalists=finalists, winner=defaults, summary=summary)
    best = max(others, key=lambda each: sign * statistics.fmean(each.scores))
    has_won, summary = _compare(best, defaults, sign, search.plan.metric)
    if any(own[seed].is_cut for own in runs for seed in seeds):
        summary += " Some episodes were cut short, so the scores are not the whole task's."
    return Verdict(finalists=finalists, winner=best if has_won else defaults, summary=summary)


def _compared(search: SearchRecord) -> list[Finalist]:
    """The defaults, and the finalists that are at most one seed behind the furthest."""
    defaults = Finalist(name=DEFAULTS, changes=search.plan.defaults)
    named = {x.name: Finalist(name=x.name, changes=x.changes) for x in search.finals}
    others = [each for each in named.values() if each.changes != defaults.changes]
    counts = [len(_runs_by_seed(search, each)) for each in others]
    least = max(max(counts, default=0) - 1, LEAST_SEEDS)
    return [defaults, *(x for x, count in zip(others, counts, strict=True) if count >= least)]


def _runs_by_seed(search: SearchRecord, finalist: Finalist) -> dict[int, RunRecord]:
    return {x.seed: x for x in search.finals if x.has_ended and x.changes == finalist.changes}


def _all_scores(search: SearchRecord) -> list[float]:
    runs = search.trials + search.finals
    early = [score for run in runs for _, score in run.curve]
    return early + [run.score for run in runs if run.score is not None]


def _with_scores(finalist: Finalist, runs: list[RunRecord], worst: float) -> Finalist:
    scores = [worst if run.score is None else run.score for run in runs]
    failures = sum(run.score is None for run in runs)
    return finalist.model_copy(update={"scores": scores, "failures": failures})


def _compare(best: Finalist, defaults: Finalist, sign: int, metric: str) -> tuple[bool, str]:
    """Return whether `best` beats the defaults, and the comparison in words."""
    count = len(best.scores)
    own, usual = statistics.fmean(best.scores), statistics.fmean(defaults.scores)
    variance = statistics.variance(best.scores) + statistics.variance(defaults.scores)
    lead, error = sign * (own - usual), math.sqrt(variance / count)
    facts = (
        f"On {count} fresh seeds, {best.name} has a mean {metric} of {own:.5g}, "
        f"and the defaults {usual:.5g}."
    )
    if lead <= 0 or best.failures == count:
        return False, f"{facts} Nothing has beaten the defaults, so they win."
    if lead <= _TIE * error:
        return False, f"{facts} That is a tie, given the spread of the seeds, so the defaults win."
    # A two-sided t-test at 5%, with the fewest degrees of freedom that unequal spreads can give.
    is_clear = lead > stdtrit(count - 1, 0.975) * error
    certainty = "which is clear" if is_clear else "which could be luck"
    return True, f"{facts} It wins by {lead:.3g} +- {error:.3g} (standard error), {certainty}."
