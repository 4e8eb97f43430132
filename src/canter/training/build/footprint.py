"""The memory that a run needs, worked out from shapes alone.

Each size is a lower bound: it counts only arrays that must exist together. So a run that is
refused for these sizes could not have fitted.
"""

import math
from typing import NamedTuple

import jax

from canter.config.resolve import ROWS_PER_ROLLOUT_STEP
from canter.config.settings import Settings
from canter.core.tensors import named_leaves
from canter.envs.env_info import EnvInfo
from canter.envs.jax.jax_envs import JaxEnvs
from canter.envs.multiagent.base import BehaviourInfo
from canter.envs.opening import Envs
from canter.experience.tape import row_bytes
from canter.learners.kinds import is_offline
from canter.learners.settings import ReplayLearnerSettings, RolloutLearnerSettings
from canter.maths.optimiser import size_of
from canter.networks.critic import critics_in
from canter.rewards.learned import LearnedSettings
from canter.training.pipeline import Pipeline

_FLOAT = 4
_STATE_COPIES = 2
"""Memory for the networks and optimisers, as a multiple of their size. Besides the training state,
it holds the initial weights, and an update's gradients or a checkpoint."""
_ROWS_PER_REPLAYED_STEP = 2
"""Tape rows that a collected step needs before it is in the replay: one before it, one after."""
_DRAWING_BYTES = 24
"""Bytes for each weight while a matrix is initialised: a QR decomposition's three float64
arrays."""


class MemoryNeed(NamedTuple):
    """One use of memory, such as the replay: its size, and how an error message describes it."""

    bytes: int
    what: str
    """A plural noun phrase, such as "rollouts of 2,048 steps"."""
    key: str
    """The setting that usually decides the size."""


class Footprint:
    """Estimates a run's memory. Sizes are totals over all devices, unless a method says not."""

    def __init__(
        self, settings: Settings, env_info: EnvInfo, envs: Envs | BehaviourInfo | None
    ) -> None:
        self.settings, self._envs = settings, envs
        self.pipeline = Pipeline.create(settings, env_info.behaviour, env_info.info, blank=True)
        """A pipeline whose arrays are only shapes, and take no memory."""

    @property
    def row(self) -> int:
        """The bytes of one row of the tape."""
        return row_bytes(self.pipeline.row_layout)

    def on_device(self, devices: int) -> list[MemoryNeed]:
        """Return what each device holds at its peak, if the run is split over `devices`."""
        state = sum(leaf.nbytes for leaf in jax.tree.leaves(self.pipeline))
        networks = MemoryNeed(
            _STATE_COPIES * state, "the networks and optimisers", "network.hidden"
        )
        kept = [self._replay(), self._rollout(), self._relabelled()]
        shares = [need._replace(bytes=need.bytes // devices) for need in kept]
        # These come one after another, so only the largest counts.
        batch = max(self._batches())
        passing = max(batch._replace(bytes=batch.bytes // devices), self._evaluation())
        return [networks, *shares, passing]

    def on_host(self) -> MemoryNeed:
        """Return the host memory that NumPy needs to initialise the largest weight matrix."""
        matrices = [x for name, x in named_leaves(self.pipeline).items() if name.endswith("weight")]
        largest = max((matrix.size for matrix in matrices), default=0)
        what = f"the {largest:,} initial weights of the largest layer"
        return MemoryNeed(_DRAWING_BYTES * largest, what, "network.hidden")

    @property
    def _steps(self) -> int:
        """The number of steps that are collected between two updates."""
        settings = self.settings
        if is_offline(settings.learner.kind):
            return 0
        steps = settings.learner.rollout * settings.env.count
        return min(steps, settings.total_steps) if isinstance(self._envs, BehaviourInfo) else steps

    def _replay(self) -> MemoryNeed:
        rows = self.settings.replay.size if self.settings.replay else 0
        return MemoryNeed(rows * self.row, f"the replay's {rows:,} rows", "replay.size")

    def _rollout(self) -> MemoryNeed:
        learner = self.settings.learner
        each = self.row * (
            _ROWS_PER_REPLAYED_STEP if self.settings.replay else ROWS_PER_ROLLOUT_STEP
        )
        if isinstance(learner, RolloutLearnerSettings):  # Each epoch has an order of its own.
            each += _FLOAT * learner.epochs // self.settings.network.window[1]
        return MemoryNeed(
            self._steps * each, f"rollouts of {self._steps:,} steps", "learner.rollout"
        )

    def _relabelled(self) -> MemoryNeed:
        """Return the memory for hindsight's new goals, sampled at once for a rollout's updates."""
        learner, hindsight, steps, goal = self.settings.learner, self.pipeline.hindsight, 0, 0
        if hindsight and isinstance(learner, ReplayLearnerSettings):
            steps = int(self._steps * learner.updates_per_step) * learner.batch
            goal = sum(leaf.size for leaf in hindsight.goals.desired.leaves.values())
        # Each step has a position in the tape, a new goal, and two goals for `compute_reward`.
        needed = steps * (2 * _FLOAT + 3 * _FLOAT * goal)
        return MemoryNeed(
            needed, f"new goals for {steps:,} replayed steps", "learner.updates_per_step"
        )

    def _batches(self) -> list[MemoryNeed]:
        settings, learner, pipeline = self.settings, self.settings.learner, self.pipeline
        size, passes, floats = learner.step_footprint(self._steps)
        burn_in, sequence = settings.network.window
        rows = self.row * (settings.env.frame_stack + burn_in // sequence)
        policy = _activation_bytes(pipeline.policy)
        sizes = {"learner.batch": (size, rows + passes * policy + _FLOAT * floats)}
        if settings.network.critic:  # A critic may then need more than the policy does.
            critic = max(map(_activation_bytes, critics_in(pipeline.learner)))
            own = min(size, learner.batch), rows + critic
            sizes["learner.batch"] = max(sizes["learner.batch"], own, key=math.prod)
        if pipeline.cloner and settings.cloning:
            sizes["cloning.batch"] = settings.cloning.batch, rows + policy
        for name, stream in settings.streams.items():
            if isinstance(stream, LearnedSettings):
                each = _activation_bytes(pipeline.rewards.streams[name])
                sizes[f"rewards.{name}.batch"] = stream.batch, each
        return [
            MemoryNeed(count * each, f"batches of {count:,} steps", key)
            for key, (count, each) in sizes.items()
        ]

    def _evaluation(self) -> MemoryNeed:
        """Return the memory for a JAX environment's evaluation, whose episodes all run at once."""
        evaluation = self.settings.evaluation
        episodes = (
            evaluation.episodes if isinstance(self._envs, JaxEnvs) and evaluation.every else 0
        )
        widest = _FLOAT * max(self.settings.network.hidden, default=0)
        what = f"{episodes:,} evaluation episodes at once"
        return MemoryNeed(episodes * (self.row + widest), what, "evaluation.episodes")


def _activation_bytes(network: object) -> int:
    """The bytes of every network layer's output and its gradient, for one sample."""
    biases = [leaf for name, leaf in named_leaves(network).items() if name.endswith("bias")]
    return 2 * _FLOAT * size_of(biases)
