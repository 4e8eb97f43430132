"""A simulator that steps many environments in one call, each with a seed of its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np


class BatchStep(NamedTuple):
    """Each is `[lane, ...]`, for the lanes that were stepped."""

    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, np.ndarray]
    """With `is_success`."""


class Simulator(Protocol):
    horizon: int
    """No episode has more decisions than this."""

    def start(self, lanes: np.ndarray, seeds: np.ndarray, options: Mapping[str, Any]) -> np.ndarray:
        """Begin an episode in each of these lanes, and give their observations."""

    def step(self, lanes: np.ndarray, actions: np.ndarray) -> BatchStep: ...

    def close(self) -> None: ...
