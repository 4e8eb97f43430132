"""Unity's actions and action masks, in both their current and their older message fields."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from canter.core.spaces import Leaf, Nest, Space
from canter.unity.messages_pb2 import AgentAction, AgentInfo, BehaviourSpec

MAX_WIDTH = 2**16
"""The most continuous dimensions plus discrete choices that a behaviour may have."""


@dataclass(frozen=True)
class ActionSpec:
    """The action sizes of a Unity behaviour, with conversion to and from Unity's messages.

    The methods raise a `ValueError` that says what is wrong with a message.
    """

    continuous: int
    branches: tuple[int, ...]

    @classmethod
    def of(cls, spec: BehaviourSpec) -> Self:
        continuous, branches = spec.actions.continuous, tuple(spec.actions.branches)
        if not (continuous or spec.actions.branch_count):
            sizes = tuple(spec.old_sizes)
            continuous, branches = (sum(sizes[:1]), ()) if spec.old_is_continuous else (0, sizes)
        is_sound = continuous >= 0 and min(branches, default=1) > 0
        if not (is_sound and 0 < continuous + sum(branches) <= MAX_WIDTH):
            raise ValueError(
                f"it has {continuous} continuous actions and the branches {list(branches)[:9]}"
            )
        return cls(continuous, branches)

    @cached_property
    def space(self) -> Space:
        """The action space: a Box, a Discrete or a MultiDiscrete, or a Tuple for hybrid actions."""
        shape = (len(self.branches),) if len(self.branches) != 1 else ()
        box = Leaf("box", (self.continuous,), "float32", (-1.0,), (1.0,))
        choices = Leaf("discrete", shape, "int64", (0,), tuple(n - 1 for n in self.branches))
        halves = [half for half in (box, choices) if half.size]
        return Space(
            "action", halves[0] if len(halves) == 1 else Nest("tuple", (*enumerate(halves),))
        )

    def read(self, message: AgentAction) -> np.ndarray:
        """One recorded action as `float32[continuous + branches]`. An empty message gives zeros."""
        width = self.continuous + len(self.branches)
        given = [*message.continuous, *message.discrete] or message.old_values or [0] * width
        values = np.array(given, np.float32)
        if len(values) != width or not np.isfinite(values).all():
            raise ValueError(f"its action should be {width} finite number(s)")
        choices = values[self.continuous :]
        if ((choices < 0) | (choices >= self.branches) | (choices % 1 != 0)).any():
            raise ValueError(f"its action is not among the choices {list(self.branches)[:9]}")
        return values

    def by_leaf(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Split `values[row, continuous + branches]` into the named leaves of `space`."""
        halves = [half for half in np.split(values, [self.continuous], axis=1) if half.shape[1]]
        pairs = zip(self.space.leaves.items(), halves, strict=True)
        return {name: x.astype(leaf.dtype).reshape(-1, *leaf.shape) for (name, leaf), x in pairs}

    def write(
        self, values: np.ndarray, messages: "RepeatedCompositeFieldContainer[AgentAction]"
    ) -> None:
        """Append one message for each agent to `messages`, from `values[agent, action]`.

        An action is the continuous values, which are clipped to [-1, 1], and then one choice for
        each branch. It is also written to `old_values`, the field that older releases read.
        """
        clipped = np.clip(values[:, : self.continuous], -1, 1).tolist()
        choices = values[:, self.continuous :].astype(int).tolist()
        for continuous, discrete in zip(clipped, choices, strict=True):
            messages.add(old_values=continuous + discrete, continuous=continuous, discrete=discrete)

    def allowed(self, infos: Sequence[AgentInfo]) -> np.ndarray:
        """The agents' action masks, as `bool[agent, choice]` and true where allowed.

        As in ML-Agents, a mask of the wrong length forbids nothing.
        """
        none = [False] * sum(self.branches)
        masks = [x.forbidden[:] if len(x.forbidden) == len(none) else none for x in infos]
        return ~np.array(masks, bool)

    def closed(self, allowed: np.ndarray) -> np.ndarray:
        """`bool[agent, choice]`: true throughout each branch in which no choice is `allowed`.

        Only debug builds of a game refuse such a mask, and ML-Agents then takes any of the choices.
        """
        if not self.branches:
            return allowed
        is_open = np.logical_or.reduceat(allowed, np.cumsum([0, *self.branches[:-1]]), axis=1)
        return np.repeat(~is_open, self.branches, axis=1)
