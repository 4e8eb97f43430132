"""The interface of a simulator that steps many environments in one call."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np


class BatchStep(NamedTuple):
    """The result of `Simulator.step`. Every array is `[lane, ...]`, for the stepped lanes."""

    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, np.ndarray]
    """Further values by name, which include `is_success`."""


class Simulator(Protocol):
    """A batch of environments, each in its own lane and with its own seed."""

    horizon: int
    """No episode has more decisions than this."""

    def start(
        self, lanes: np.ndarray, seeds: np.ndarray, options: Mapping[str, object]
    ) -> np.ndarray:
        """Begin an episode in each of `lanes`, and return the first observations."""

    def step(self, lanes: np.ndarray, actions: np.ndarray) -> BatchStep:
        """Apply one action in each of `lanes`."""

    def close(self) -> None: ...
