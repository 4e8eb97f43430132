"""What it takes to be a way of naming and laying out a model's inputs and outputs."""

import abc
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from canter.export.graph import Graph
from canter.networks.policy import Policy

BATCH = "batch"

Arrays = dict[str, np.ndarray]


class ModelOutput(NamedTuple):
    """What a model gave for a batch, in the agent's own terms."""

    action: Arrays
    """By leaf, each `[batch, size]` in the environment's units."""
    memory: np.ndarray | None


class Contract(abc.ABC):
    """It builds a graph, and knows how to call it, so that the two can be checked together."""

    name: str

    def __init__(self, policy: Policy, *, needs_masks: bool = False) -> None:
        """`needs_masks` is also true where masks first appeared during the policy's training."""
        self.policy, self.graph, self._needs_masks = policy, Graph(), needs_masks
        self._build()

    @property
    @abc.abstractmethod
    def takes_masks(self) -> bool: ...

    @abc.abstractmethod
    def feed(self, observation: Arrays, mask: np.ndarray | None, memory: np.ndarray) -> Arrays:
        """The inputs, from a batch of stored leaves. It may hold more than the model reads."""

    @abc.abstractmethod
    def answer(self, outputs: Mapping[str, np.ndarray]) -> ModelOutput: ...

    def problems(self, model: object) -> list[str]:
        """What would keep its consumer from loading the model."""
        return []

    @abc.abstractmethod
    def _build(self) -> None: ...
