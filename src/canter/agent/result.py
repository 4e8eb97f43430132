"""A run's result: whichever of its best and latest agents played better when the run ended."""

import hashlib
import logging
from pathlib import Path
from typing import Literal, TypedDict

from pydantic import BaseModel, ValidationError

from canter.agent.file import Provenance, find_agent, read_agent
from canter.core.errors import UsageError, for_caller
from canter.networks.policy import Policy
from canter.runs.files import remove, replacing
from canter.runs.folder import RunFolder

log = logging.getLogger(__name__)

AgentChoice = Literal["result", "best", "latest"]
"""Which of a run's agents to take. `result` is the winner of the comparison, or else the latest."""


class ComparedMetric(BaseModel):
    """The `evaluation.metric` of two compared agents. A value is None if no episode reported it."""

    name: str
    best: float | None
    latest: float | None

    def __str__(self) -> str:
        best, latest = ("none" if x is None else f"{x:.5g}" for x in (self.best, self.latest))
        return f"{self.name}, which decides, was {best} for the best and {latest} for the latest."


class Comparison(BaseModel):
    """The mean returns of a run's best and latest agents over the same fresh episodes.

    The field names are JSON keys in the run's result file, so they must not change.
    """

    winner: Literal["best", "latest"]
    episodes: int
    best_return: float
    latest_return: float
    partial: bool
    """Whether some of the episodes were cut short, or ended by a fault."""
    metric: ComparedMetric | None = None
    """What decided, if that was not the return."""

    def __str__(self) -> str:
        return (
            f"In {self.episodes} fresh episodes{', some cut short,' * self.partial} the best agent "
            f"returned {self.best_return:.5g} and the latest {self.latest_return:.5g}."
        ) + (f" {self.metric}" if self.metric else "")


class _ResultFile(BaseModel):
    """The content of a run's result file. The field names are its JSON keys."""

    version: Literal[1] = 1
    comparison: Comparison
    sha256: list[str]
    """The digests of the two agent files that were compared. Further training changes them."""


class RunOutcome(TypedDict):
    """What a run has achieved so far. The keys appear in commands' JSON output."""

    step: int
    score: float | None
    """The mean return of the result agent, if it was evaluated."""
    partial: bool
    """Whether any episode that `score` averages was cut short, or ended by a fault."""
    result: Literal["best", "latest"]
    result_step: int


def write_comparison(folder: RunFolder, comparison: Comparison | None) -> None:
    """Store the comparison of the folder's two agents. None removes any earlier one."""
    if comparison is None:
        remove(folder.result)
        return
    content = _ResultFile(comparison=comparison, sha256=_digests(folder))
    with replacing(folder.result) as scratch:
        scratch.write_text(content.model_dump_json(indent=2) + "\n", encoding="utf-8")


def read_comparison(folder: RunFolder) -> Comparison | None:
    """The stored comparison, or None if there is none or the agent files have changed since."""
    try:
        content = _ResultFile.model_validate_json(folder.result.read_bytes())
        return content.comparison if content.sha256 == _digests(folder) else None
    except (OSError, ValidationError):
        return None


def choice_of(*, best: bool, latest: bool) -> AgentChoice:
    """Convert the `best` and `latest` flags to a choice. Raises a `UsageError` if both are set."""
    if best and latest:
        both = for_caller(command="--best or --latest", python="best=True or latest=True")
        raise UsageError(f"give {both}, not both. With neither, you get the run's result.")
    return "best" if best else "latest" if latest else "result"


def find_chosen(path: Path, choice: AgentChoice = "result") -> Path:
    """Return `path` if it is a file, or else the chosen agent file of the run at `path`."""
    if choice == "result" and (comparison := read_comparison(RunFolder(path))):
        choice = comparison.winner
    return find_agent(path, best=choice == "best")


def policies_in(
    run: Path, choice: AgentChoice = "result", without: str | None = None
) -> dict[str, Policy]:
    """Load the chosen policy of each behaviour of a run, and return them by behaviour name.

    `run` may also be one agent file. For a run folder, a log line for each behaviour says which
    agent was loaded. `without` names a behaviour to leave out.
    """
    others = [other.path for other in RunFolder(run).others.values() if other.agent.exists()]
    policies = {}
    for path in (run, *others):
        policy, provenance = read_agent(file := find_chosen(path, choice))
        if policy.behaviour.name != without:
            policies[policy.behaviour.name] = policy
            if file != path:
                log.info(describe_choice(RunFolder(path), file, provenance, choice))
    return policies


def run_outcome(folder: RunFolder) -> RunOutcome:
    """Read a run's step count, whether its result is the best or the latest agent, and its score.

    If the two agents were compared at the end of the run, the score is the winner's mean return in
    that comparison. The best agent's periodic score is not used, because the maximum of many
    evaluations is biased upwards. Without a comparison the result is the latest agent, whose score
    is None unless it was evaluated at its last step.
    """
    latest, comparison = read_agent(folder.agent)[1], read_comparison(folder)
    score, partial = latest.score, bool(latest.cut or latest.faults)
    is_best = comparison is not None and comparison.winner == "best"
    if comparison:
        score = comparison.best_return if is_best else comparison.latest_return
        partial = comparison.partial
    return {
        "step": latest.step,
        "score": score,
        "partial": partial,
        "result": "best" if is_best else "latest",
        "result_step": read_agent(folder.best)[1].step if is_best else latest.step,
    }


def describe_choice(
    folder: RunFolder, file: Path, provenance: Provenance, choice: AgentChoice
) -> str:
    """One line that says which of a run's agents was read from `file`, and why."""
    name = "best" if file == folder.best else "latest"
    line = f"{folder.path}: taking the {name} agent, of step {provenance.step:,}."
    if choice != "result":
        return line
    if comparison := read_comparison(folder):
        return f"{line} {comparison}"
    if has_other_best(folder):
        hint = for_caller(command="--best", python="best=True")
        return f"{line} It was not compared with the best agent, which {hint} takes."
    return line


def has_other_best(folder: RunFolder) -> bool:
    """Whether the run has a best agent that is not also its latest."""
    if not (folder.best.exists() and len(set(_digests(folder))) > 1):
        return False
    try:  # One policy has two different files if only the best one says what it was picked by.
        best, latest = (read_agent(file)[1] for file in (folder.best, folder.agent))
    except UsageError:
        return True
    return not (best.picked_by and best.step == latest.step)


def _digests(folder: RunFolder) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return [digest(folder.best), digest(folder.agent)]
