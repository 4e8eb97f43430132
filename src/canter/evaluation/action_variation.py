"""Measuring how much a policy's actions vary in an evaluation."""

import numpy as np

from canter.core.actions import ActionCodec
from canter.core.records import Steps


class ActionVariation:
    """Keeps the range of each continuous dimension, and how often each discrete choice is made."""

    def __init__(self, codec: ActionCodec) -> None:
        self._limits, self._decisions = codec.limits, 0
        self._lowest = np.full(codec.continuous, np.inf)
        self._highest = -self._lowest
        self._counts = [np.zeros(choices, int) for choices in codec.branches]

    def add(self, steps: Steps) -> None:
        """Count the actions of a block of `[time, lane]` steps, which are NumPy arrays."""
        if not (kept := steps.kept).any():
            return
        self._decisions += int(kept.sum())
        continuous = np.clip(steps.action.continuous[kept], *self._limits)
        self._lowest = np.minimum(self._lowest, continuous.min(0))
        self._highest = np.maximum(self._highest, continuous.max(0))
        for counts, choices in zip(self._counts, steps.action.discrete[kept].T, strict=True):
            counts += np.bincount(choices, minlength=len(counts))

    @property
    def value(self) -> float | None:
        """The variation of the dimension or branch that varied most: 0 for a constant action.

        For a continuous dimension, it is the share of its range that the actions span. For a
        branch, it is the share of decisions that differ from the most frequent choice. It is None
        before the second decision.
        """
        if self._decisions < 2:
            return None
        others = [1 - counts.max() / self._decisions for counts in self._counts]
        return float(max([*(self._highest - self._lowest) / 2, *others], default=0))
