"""What the training loop asks of a curriculum. It runs on the host, between compiled calls."""

from typing import NamedTuple, Protocol

import numpy as np

from canter.core.tensors import Tensors


class EpisodeResults(NamedTuple):
    """Some finished episodes. Every field is `[episode]`."""

    tickets: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    succeeded: np.ndarray


class Curriculum(Protocol):
    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        """Move on, if it is time. A second call with nothing recorded between changes nothing."""

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Openings `float64[count, size]`, and for each a ticket by which its result is known."""

    def record(self, results: EpisodeResults) -> dict[str, float]:
        """Take in what was played, and give metrics."""

    def snapshot(self) -> Tensors: ...

    def restore(self, tensors: Tensors) -> None: ...
