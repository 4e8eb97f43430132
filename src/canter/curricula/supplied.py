"""A curriculum in which a user's function supplies the options of `reset` as the run goes on."""

import numpy as np

from canter.core.tensors import Tensors
from canter.curricula.base import EpisodeResults
from canter.envs.starts.episode_starts import SuppliedStarts


class Supplied:
    """Calls the user's function for new `reset` options, at most once per `every` steps.

    `draw` returns only the step count at which the options were supplied, and the options are
    looked up from that. So there is no state to store.
    """

    def __init__(self, episode_starts: SuppliedStarts, every: int, total_steps: int) -> None:
        self._episode_starts, self._every, self._total_steps = episode_starts, every, total_steps
        self._step = 0

    def prepare(self, progress: float, rng: np.random.Generator) -> None:
        self._step = round(progress * self._total_steps) // self._every * self._every
        # Call the user's function now, and not in the middle of a rollout.
        self._episode_starts.options(np.array([self._step]))

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return np.full((count, 1), float(self._step)), np.zeros(count, int)

    def record(self, results: EpisodeResults) -> dict[str, float]:
        return {}

    def snapshot(self) -> Tensors:
        return {}

    def restore(self, tensors: Tensors) -> None:
        """Do nothing, since there is no state."""
