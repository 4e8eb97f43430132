"""The interface through which a training job gets experience, from any kind of environment."""

import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from canter.collect.acting_policy import ActingPolicy
from canter.collect.episodes import StepOutcomes
from canter.collect.multiagent.agent_table import AgentTransitions
from canter.core.records import Steps
from canter.core.tensors import Tensors
from canter.networks.policy import Policy

PREFIX = "lanes."
"""The start of the name of each of a collector's tensors in a checkpoint."""

Interruptible = Callable[[], AbstractContextManager[None]]
"""Returns a context manager in which Ctrl-C may raise. Collectors step environments inside it."""


class Request(NamedTuple):
    """What a job asks its collector to collect in one iteration."""

    policy: ActingPolicy
    rollout: int
    """The number of decisions for each environment."""
    iteration: int = 0
    """The number of earlier iterations, which seeds the exploration."""
    step: int = 0
    """The number of steps that the job has taken so far."""
    total_steps: int = 2**63
    """The step at which the job ends."""
    episode_starts: np.ndarray | None = None
    """A curriculum's start states, `[tick, lane, size]`, for a lane that resets after that tick."""


class Block(NamedTuple):
    """The experience of one iteration."""

    steps: Steps | None
    """What the learner trains on. None for an offline learner, which samples its own dataset."""
    outcomes: StepOutcomes | None
    """The environment's original rewards and the episode ends, for metrics and curricula."""
    seconds: Mapping[str, float] = {}
    """The time that collecting took, by phase: `environment` and `acting`."""
    has_masks: bool = False
    """Whether the environment supplied an action mask, though it may have declared none."""
    has_wrapped_rewards: bool = False
    """Whether a wrapper changed any reward that the learner trains on."""
    transitions: AgentTransitions | None = None
    """In a scene, the same steps in the order in which they happened."""


class Collector(abc.ABC):
    """Plays one behaviour's policy in its environments, and returns the steps in blocks.

    After `start` or `restore`, each iteration calls `begin`, `collect` and `commit` in that order.
    Only `commit` changes what `state` returns. So if a run stops while a block is being collected
    or learned from, its resume collects the same block again.
    """

    @abc.abstractmethod
    def start(self, policy: Policy, episode_starts: np.ndarray | None = None) -> None:
        """Begin the run's first episodes, with a curriculum's `episode_starts[lane, size]`."""

    def begin(self, request: Request) -> None:
        """Set the request for the next block. A scene's agents switch to its policy at once."""
        self._request = request

    @abc.abstractmethod
    def collect(self, interruptible: Interruptible = nullcontext) -> Block:
        """Step the environments until the requested block is full, and return the block."""

    @abc.abstractmethod
    def commit(self, get_policy: Callable[[], Policy]) -> dict[str, float]:
        """Record that the latest block has been learned from, and return any metrics.

        `get_policy` returns the updated policy, of which self-play may keep a snapshot.
        """

    @abc.abstractmethod
    def state(self) -> Tensors:
        """The tensors from which `restore` continues after the latest committed block."""

    @abc.abstractmethod
    def restore(
        self, tensors: Tensors, policy: Policy, episode_starts: np.ndarray | None = None
    ) -> str | None:
        """Continue the episodes in a checkpoint's `tensors`, and return None.

        If they cannot be continued, begin new episodes and return the reason, for a warning.
        """

    def restart(
        self, tensors: Tensors, policy: Policy, episode_starts: np.ndarray | None = None
    ) -> None:
        """Begin new episodes, in place of `restore`, because the number of devices has changed."""
        self.start(policy, episode_starts)

    @property
    def changes_between_blocks(self) -> bool:
        """Whether `state` can change without a `commit`, so that a last save is always needed."""
        return False
