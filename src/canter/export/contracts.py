"""The base class of contracts: conventions for the inputs and outputs of an exported model."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from canter.export.graph import Graph
from canter.networks.policy import Policy

if TYPE_CHECKING:
    from onnx import ModelProto

BATCH = "batch"

Arrays = dict[str, np.ndarray]


class ModelOutput(NamedTuple):
    """The actions and the next memory for one batch, in a form that all contracts share."""

    action: Arrays
    """By action leaf, each `[batch, size]` in the environment's units."""
    memory: np.ndarray | None


class Contract(abc.ABC):
    """A convention for naming and laying out the inputs and outputs of a policy's ONNX model.

    A contract builds the `graph`. It also converts data to and from its layout, so that one check
    can compare the model of any contract with the policy.
    """

    name: str
    """The export target that selects this contract, as in `--for unity`."""

    def __init__(self, policy: Policy, *, needs_masks: bool = False) -> None:
        """`needs_masks` asks for a mask input even if the policy's behaviour is not `masked`.

        That is the case when masks first appeared during training.
        """
        self.policy, self.graph, self._needs_masks = policy, Graph(), needs_masks
        self._build()

    @property
    @abc.abstractmethod
    def takes_masks(self) -> bool:
        """Whether the model has an input for action masks."""

    @abc.abstractmethod
    def feed(self, observation: Arrays, mask: np.ndarray | None, memory: np.ndarray) -> Arrays:
        """Return the model's inputs by name, for a batch of observations in their stored dtypes.

        The result may hold more inputs than the model reads.
        """

    @abc.abstractmethod
    def parse(self, outputs: Mapping[str, np.ndarray]) -> ModelOutput:
        """Extract the actions and the next memory from the model's named `outputs`."""

    def problems(self, model: "ModelProto") -> list[str]:
        """The reasons why the target runtime would refuse to load `model`, if there are any."""
        return []

    @abc.abstractmethod
    def _build(self) -> None:
        """Add the inputs, the policy's decision and the outputs to `graph`."""
