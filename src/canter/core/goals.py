"""Gymnasium-Robotics' goal interface, as Canter sees it."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from canter.core.spaces import Nest, Space

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


@dataclass(frozen=True)
class Goals:
    """The two entries of an observation. A *goal* is a dict by the desired one's leaf names."""

    achieved: Space
    desired: Space

    @classmethod
    def of(cls, observation: Space) -> Self:
        """Raises a `ValueError` that names what is missing."""
        entries = dict(observation.root.children) if isinstance(observation.root, Nest) else {}
        check_has_goals(entries)
        goals = cls(*(Space(f"{observation.name}.{k}", entries[k]) for k in (ACHIEVED, DESIRED)))
        if _form(goals.achieved) != _form(goals.desired):
            raise ValueError(f"its two goals differ in form ({goals.achieved}; {goals.desired})")
        return goals

    def achieved_in(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        pairs = zip(self.desired.leaves, self.achieved.leaves, strict=True)
        return {desired: observation[achieved] for desired, achieved in pairs}

    def desired_in(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        return {name: observation[name] for name in self.desired.leaves}


def check_has_goals(entries: Container[Any]) -> None:
    if missing := [key for key in (ACHIEVED, DESIRED) if key not in entries]:
        raise ValueError(f"its observation has no {' and no '.join(missing)} entry")


def _form(space: Space) -> list[Any]:
    return [(space.paths[name], x.shape, x.stored_dtype) for name, x in space.leaves.items()]


class GoalBatch(NamedTuple):
    """What would these steps have earned? All arrays have the leading axes of `asked`."""

    achieved: dict[str, Any]
    desired: dict[str, Any]
    info: dict[str, Any]
    asked: Any
    """Where this is false, the rest may be nonsense, and so may the answer."""


class GoalRewards(NamedTuple):
    reward: Any
    terminated: Any
    """None if the environment has no `compute_terminated`."""


GoalRewardFn = Callable[[GoalBatch], GoalRewards]
