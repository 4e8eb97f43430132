"""What a search stores: its plan, and a record of each training run.

The field names of these classes are JSON keys, in `search.json` and in Optuna's storage. They must
not change.
"""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from canter.core.errors import UsageError
from canter.core.settings import Values
from canter.tuning.space import LEARNER, Space

SEARCH_FILE, BEST_FILE = "search.json", "best.yaml"
DEFAULTS = "defaults"
EVALUATIONS = 5
"""How often a trial is evaluated, at even intervals."""

State = Literal["running", "complete", "pruned", "failed", "interrupted"]


class LearnerPlan(BaseModel):
    """How one kind of learner is searched."""

    steps: int
    """The length of each of its runs."""
    seconds: float
    """An estimate of a run's duration, for use until a run has finished."""
    space: Space
    starts: dict[str, Values]
    """The points of `space` that are tried first, by name. The first is the `DEFAULTS`."""
    kept: Values = {}
    """Settings that each of its trials gets, apart from that of the defaults."""
    is_searched: bool = True
    """False for a default learner that the user's space leaves out. It is only compared with."""


class Plan(BaseModel):
    """What is decided before the first trial, and holds for every machine and every later start."""

    identity: str
    """Random, to tell this search from another with the same command."""
    command: Values
    """What a later command has to repeat, by dotted key."""
    label: str
    """The environment's name."""
    metric: str
    goal: Literal["max", "min"]
    seed: int
    learners: dict[str, LearnerPlan]
    """The first is the learner that `canter train` would take."""
    workers: int
    """How many runs the machine that made the plan trains at a time."""
    is_exclusive: bool
    """Whether a machine can train only one run at a time, as with hardware or fixed ports."""
    worker_bytes: int
    """The memory that a worker is expected to need."""

    @property
    def sign(self) -> int:
        """A score times this is higher the better the score is."""
        return 1 if self.goal == "max" else -1

    @property
    def defaults(self) -> Values:
        """The changes that give the run with which the finalists are compared."""
        kind, learner = next(iter(self.learners.items()))
        return {LEARNER: kind, "steps": learner.steps}


class RunRecord(BaseModel):
    """One training run: a trial, or a finalist's run on a fresh seed."""

    number: int
    name: str
    """A trial's starting point, if it has one. On a fresh seed, the finalist."""
    changes: Values
    """The settings that it has on top of the user's, by dotted key."""
    seed: int
    repeats: int | None = None
    """The number of the trial whose settings this one tries on another seed."""
    state: State = "running"
    score: float | None = None
    is_cut: bool = False
    """Whether a limit ended some of the scored episodes before the task did."""
    curve: list[tuple[int, float]] = []
    """The step and the score of each evaluation."""
    error: str | None = None
    started: float = 0.0
    """The search's time, in seconds, when the run began."""
    seconds: float = 0.0
    first_seconds: float = 0.0
    """The part of `seconds` up to the first evaluation, which includes any compiling."""

    @property
    def last_score(self) -> float | None:
        """The score, or for a pruned trial that of its last evaluation."""
        return self.curve[-1][1] if self.state == "pruned" else self.score

    @property
    def has_ended(self) -> bool:
        """Whether the run has an outcome. An interrupted run has none, and does not count."""
        return self.state in ("complete", "pruned", "failed")


class Finalist(BaseModel):
    """Settings that are trained on fresh seeds, and what they have scored there."""

    name: str
    changes: Values
    scores: list[float] = []
    """One for each seed that all finalists have finished."""
    failures: int = 0
    """How many of those runs failed. Each has the worst score of the whole search."""


class Verdict(BaseModel):
    """The outcome of a search."""

    finalists: list[Finalist]
    """The first is the defaults."""
    winner: Finalist
    summary: str
    """How the winner compares with the defaults, in words."""


class SearchRecord(BaseModel):
    """All that is known of a search. It is the content of `search.json`."""

    version: Literal[1] = 1
    plan: Plan
    seconds: float
    trials: list[RunRecord]
    finals: list[RunRecord]
    verdict: Verdict | None = None
    """None until the search has ended."""


def read_search(folder: Path) -> SearchRecord | None:
    """Return the search in `folder`, or None if it holds none."""
    if not (file := folder / SEARCH_FILE).is_file():
        return None
    try:
        return SearchRecord.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        raise UsageError(
            f"{file} is damaged, or is not from this version of Canter. Remove it, and repeat the "
            "search's command to write it again."
        ) from None
