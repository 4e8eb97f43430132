"""The goal interface of Gymnasium-Robotics: achieved and desired goals, and their rewards."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from canter.core.spaces import Array, Nest, Space

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


@dataclass(frozen=True)
class Goals:
    """The spaces of an observation's `achieved_goal` and `desired_goal` keys.

    The methods return both kinds of goal as dicts keyed by the leaf names of `desired`, so that an
    achieved goal can replace a desired one.
    """

    achieved: Space
    desired: Space

    @classmethod
    def of(cls, observation: Space) -> Self:
        """Find the two goal spaces. Raises a `ValueError` if one is missing, or they differ."""
        entries = dict(observation.root.children) if isinstance(observation.root, Nest) else {}
        check_has_goals(entries)
        goals = cls(*(Space(f"{observation.name}.{k}", entries[k]) for k in (ACHIEVED, DESIRED)))
        if _form(goals.achieved) != _form(goals.desired):
            raise ValueError(f"its two goals differ in form ({goals.achieved}; {goals.desired})")
        return goals

    def achieved_in(self, observation: Mapping[str, Array]) -> dict[str, Array]:
        """The achieved goal of `observation`, keyed by the desired goal's leaf names."""
        pairs = zip(self.desired.leaves, self.achieved.leaves, strict=True)
        return {desired: observation[achieved] for desired, achieved in pairs}

    def desired_in(self, observation: Mapping[str, Array]) -> dict[str, Array]:
        """The desired goal of `observation`."""
        return {name: observation[name] for name in self.desired.leaves}


def check_has_goals(entries: Container[object]) -> None:
    """Raise a `ValueError` unless the keys of an observation include both goals."""
    if missing := [key for key in (ACHIEVED, DESIRED) if key not in entries]:
        raise ValueError(f"its observation has no {' and no '.join(missing)} entry")


def _form(space: Space) -> list[tuple[object, ...]]:
    return [(space.paths[name], x.shape, x.stored_dtype) for name, x in space.leaves.items()]


class GoalBatch(NamedTuple):
    """The arguments of a batched call to an environment's `compute_reward`.

    All arrays have the leading axes of `asked`.
    """

    achieved: dict[str, Any]
    desired: dict[str, Any]
    info: dict[str, Any]
    asked: Any
    """A mask of the goal pairs that need a reward. Other pairs and their results may be garbage."""


class GoalRewards(NamedTuple):
    """The rewards and terminations for a `GoalBatch`, each shaped like its `asked`."""

    reward: Any
    terminated: Any
    """None if the environment has no `compute_terminated`."""


GoalRewardFn = Callable[[GoalBatch], GoalRewards]
