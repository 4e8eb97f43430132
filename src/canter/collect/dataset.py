"""The collector of offline learners, which play no environment."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from canter.collect.base import Block, Collector, Interruptible
from canter.core.tensors import Tensors
from canter.networks.policy import Policy


class DatasetCollector(Collector):
    """Returns empty blocks and has no state, since the trainer samples the dataset itself."""

    def start(self, policy: Policy, episode_starts: np.ndarray | None = None) -> None:
        """There are no episodes to begin."""

    def collect(self, interruptible: Interruptible = nullcontext) -> Block:
        return Block(steps=None, outcomes=None)

    def commit(self, get_policy: Callable[[], Policy]) -> dict[str, float]:
        return {}

    def state(self) -> Tensors:
        return {}

    def restore(
        self, tensors: Tensors, policy: Policy, episode_starts: np.ndarray | None = None
    ) -> None:
        """There are no episodes to continue."""
