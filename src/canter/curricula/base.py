"""The interface of a curriculum. A curriculum runs in NumPy, between compiled calls."""

from typing import NamedTuple, Protocol

import numpy as np

from canter.core.tensors import Tensors


class EpisodeResults(NamedTuple):
    """The results of some finished episodes. Every field is `[episode]`."""

    tickets: np.ndarray
    """The id that `Curriculum.draw` gave to each episode's start."""
    returns: np.ndarray
    lengths: np.ndarray
    succeeded: np.ndarray


class Curriculum(Protocol):
    """Chooses how episodes start. An iteration calls `prepare`, `draw` and `record`, in order."""

    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        """Advance to the next lesson or round, if one is due.

        `progress` is the fraction of the run's steps that is done. A second call with no `record`
        in between changes nothing.
        """

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Sample `count` episode starts, as `float64[count, size]`, and an integer id for each.

        A start is a state or a set of parameter values. Its id comes back in
        `EpisodeResults.tickets`.
        """

    def record(self, results: EpisodeResults) -> dict[str, float]:
        """Record the results of finished episodes, and return the curriculum's metrics."""

    def snapshot(self) -> Tensors:
        """The state to store in a checkpoint."""

    def restore(self, tensors: Tensors) -> None:
        """Restore the state that `snapshot` returned."""
