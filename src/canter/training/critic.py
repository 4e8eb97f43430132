"""A run's critic, for looking at what it has learned."""

import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from canter.agent.inputs import as_action, as_situation
from canter.core.errors import UsageError
from canter.core.records import Action, Situation
from canter.core.tensors import from_tensors
from canter.core.trees import to_device
from canter.runs.folder import RunFolder
from canter.training.archive import Manifest, read_config
from canter.training.pipeline import Pipeline


class RunCritic:
    """Get one from `canter.load_critic`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = to_device(pipeline)

    def values(
        self, observations: Any, actions: Any = None, memory: Any = None, mask: Any = None
    ) -> np.ndarray:
        """The expected discounted return from each observation of a batch, `[batch]`.

        It is in the environment's units times the reward's weight, and SAC's includes its entropy
        bonus. A Q-function scores `actions`, or by default the policy's most likely ones.
        """
        policy = self._pipeline.policy
        situation = as_situation(policy, observations, memory, mask, batched=True)
        count = len(situation.memory)
        action = None if actions is None else as_action(policy.behaviour, actions, count)
        return np.asarray(_values(self._pipeline, situation, action))


def load_critic(run: str | os.PathLike[str]) -> RunCritic:
    """The critic in a run's newest checkpoint. No environment is built."""
    folder = RunFolder.existing(Path(run))
    checkpoint = folder.checkpoints.newest(lambda name: ".replay." not in name)
    if checkpoint is None:
        raise UsageError(f"{run} has no checkpoint, which is where a critic is kept.")
    behaviour = Manifest.model_validate(checkpoint.body).agent.behaviour
    template = Pipeline.create(read_config(folder).resolve(), behaviour, blank=True)
    try:
        return RunCritic(from_tensors(template, checkpoint.tensors, f"{behaviour.name}."))
    except ValueError as error:
        raise UsageError(f"{folder.config} no longer matches the checkpoint: {error}") from None


@jax.jit
def _values(pipeline: Pipeline, situation: Situation, action: Action | None) -> jax.Array:
    rewards = pipeline.rewards
    values = pipeline.learner.values(situation, action)[:, rewards.names.index("extrinsic")]
    return values * rewards.streams["extrinsic"].unit
