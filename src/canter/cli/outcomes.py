"""Formats the results that the commands print when they are done."""

import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

    from canter.agent.result import RunOutcome
    from canter.evaluation.estimates import Estimate
    from canter.evaluation.scores import Score


_PARTIAL = " (some episodes were cut short)"


def of_run(folder: Path, outcome: "RunOutcome") -> str:
    """Format what `run_outcome` returned as one line: the steps, the score and the result agent."""
    line = f"{folder}: {outcome['step']:,} steps"
    if outcome["score"] is not None:
        line += f", evaluation return {outcome['score']:.5g}{_PARTIAL * outcome['partial']}"
    step = f", of step {outcome['result_step']:,}" * (outcome["result"] == "best")
    return f"{line}; the result is the {outcome['result']} agent{step}"


def of_seeds(folder: Path, summary: Mapping[str, Any]) -> str:
    """Format the content of `summary.json`: a line for each seed, and one for their mean score."""
    lines = [of_run(folder / name, run) for name, run in summary["runs"].items()]
    if "mean" in summary:
        spread = f"{summary['mean']:.5g} +- {summary['std']:.3g}"
        count = sum(run["score"] is not None for run in summary["runs"].values())
        note = _PARTIAL * any(run["partial"] for run in summary["runs"].values())
        lines.append(f"{folder}: evaluation return {spread} over {count} seeds{note}")
    return "\n".join(lines)


def of_score(score: "Score") -> str:
    """Format an evaluation's mean return, or its wins, draws and losses if it was a match."""
    if score.by_team:
        records = [("", (score.wins, score.draws, score.losses))]
        records += [(f"  as team {team}: ", record) for team, record in score.by_team.items()]
        return "\n".join("{}{} wins, {} draws, {} losses".format(x, *y) for x, y in records)
    spread = f"{score.mean_return:.5g} +- {score.std_return:.3g}"
    success = "" if score.success_rate is None else f", success rate {score.success_rate:.0%}"
    cut = f", {score.cut} cut short" * bool(score.cut)
    faults = f", {score.faults} ended by NaN or infinity" * bool(score.faults)
    played = f"{len(score.returns)} episode{'s' * (len(score.returns) != 1)}"
    played += f" in {score.episodes} games" * (len(score.returns) != score.episodes)
    info = "".join(f"\n  info/{key} {value:.5g}" for key, value in score.info.items())
    return f"return {spread} over {played}{cut}{faults}{success}{info}"


def of_estimates(estimates: Mapping[str, "Estimate"], *, as_json: bool) -> str:
    """Format the estimate of each seed, by the name of its folder."""
    if as_json:
        return json.dumps({"seeds": {name: each.as_dict() for name, each in estimates.items()}})
    return "\n".join(f"{name}: {each}" for name, each in estimates.items())


def of_dataset(folder: Path, returns: "np.ndarray", cut: int = 0) -> str:
    """Format the number of episodes that were written to `folder`, and their mean return."""
    spread = f"{returns.mean():.5g} +- {returns.std():.3g}"
    return f"{folder}: {len(returns):,} episodes, return {spread}" + f", {cut} cut short" * bool(
        cut
    )


def pooled(scores: Mapping[str, "Score"]) -> dict[str, Any]:
    """Return the scores of several seeds, and their averages, as data for JSON.

    `std_return` is the standard deviation of the seeds' mean returns.
    """
    means = [score.mean_return for score in scores.values()]
    rates = [score.success_rate for score in scores.values() if score.success_rate is not None]
    return {
        "mean_return": statistics.fmean(means),
        "std_return": statistics.pstdev(means),
        "success_rate": statistics.fmean(rates) if rates else None,
        "seeds": {name: score.as_dict() for name, score in scores.items()},
    }


def of_scores(scores: Mapping[str, "Score"]) -> str:
    """Format a line for each seed's evaluation, and one for their mean return."""
    total = "return {mean_return:.5g} +- {std_return:.3g}".format(**pooled(scores))
    lines = [f"{name}: {of_score(score)}" for name, score in scores.items()]
    note = _PARTIAL * any(score.cut or score.faults for score in scores.values())
    return "\n".join([*lines, f"{total} over {len(scores)} seeds{note}"])
