"""What a check reports."""

from typing import NamedTuple


class Cause(NamedTuple):
    """A likely reason why a run has not learned, and one thing to try. Each is a clause."""

    reason: str
    remedy: str


class Finding(NamedTuple):
    """One problem found in a run, with advice."""

    title: str
    text: str
    cause: Cause | None = None
    """The problem in short, if it can keep a run from learning."""
