"""Describing a search in words: its plan, each run as it ends, and its outcome."""

import json
import statistics
from collections import Counter

from canter.core.settings import Values
from canter.tuning.records import Finalist, Plan, RunRecord, SearchRecord
from canter.tuning.request import as_duration
from canter.tuning.space import LEARNER


def of_plan(plan: Plan, workers: int) -> str:
    extreme = "highest" if plan.goal == "max" else "lowest"
    lines = [f"{plan.label}: searching for the {extreme} {plan.metric}, {workers} at a time"]
    for kind, learner in plan.learners.items():
        lines += [f"  {kind}, {learner.steps:,} steps for each trial"]
        lines += [f"    {key} {values}" for key, values in learner.space.items()]
    return "\n".join(lines)


def of_run(run: RunRecord, *, is_final: bool) -> str:
    name = f"trial {run.number} ({', '.join(filter(None, (run.changes[LEARNER], origin(run))))})"
    return f"{f'{run.name} on fresh seed {run.seed}' if is_final else name}: {outcome(run)}"


def origin(trial: RunRecord) -> str:
    """Where a trial's settings come from, unless the sampler drew them."""
    return trial.name if trial.repeats is None else f"trial {trial.repeats} on another seed"


def outcome(run: RunRecord) -> str:
    """A run's score, or why it has none."""
    if run.state == "pruned":
        return "pruned at step {:,}, with {:.5g}".format(*run.curve[-1])
    if run.state == "failed":
        return f"failed: {run.error}"
    if run.state != "complete":
        return run.state
    return f"{run.score:.5g}" + " (cut short)" * run.is_cut


def of_trials(search: SearchRecord) -> str:
    """How many trials there are in each state, and how long the search has taken."""
    states = Counter(trial.state for trial in search.trials)
    count = len(search.trials) - states["interrupted"]
    counts = ", ".join(f"{number} {state}" for state, number in sorted(states.items()))
    return f"{count} trial{'s' * (count != 1)} in {as_duration(search.seconds)}: {counts or 'none'}"


def of_scores(finalist: Finalist) -> str:
    """A finalist's mean score on the fresh seeds, and each seed's."""
    if not finalist.scores:
        return "not compared"
    each = ", ".join(f"{score:.4g}" for score in finalist.scores)
    failed = f"; {finalist.failures} failed, and count as the search's worst score"
    return f"{statistics.fmean(finalist.scores):.5g} ({each}{failed * bool(finalist.failures)})"


def of_changes(changes: Values) -> list[str]:
    """Each setting as `--set` takes it."""
    return [f"{k}={x if isinstance(x, str) else json.dumps(x)}" for k, x in changes.items()]


def of_search(search: SearchRecord) -> str:
    """The outcome of a search that has ended."""
    verdict = search.verdict
    assert verdict
    lines = [of_trials(search)]
    for each in verdict.finalists:
        run = f"{each.changes[LEARNER]}, {each.changes['steps']:,} steps"
        lines += [f"  {each.name} ({run}): {of_scores(each)}"]
    return "\n".join([*lines, verdict.summary])
