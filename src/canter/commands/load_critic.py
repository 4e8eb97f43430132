"""`canter.load_critic`: asking a run's critic for the values that it has learned."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from canter.agent.inputs import InputReader, as_action
from canter.config.resolve import resolve
from canter.core.errors import UsageError, suggest
from canter.core.records import Action, PolicyInput, Rows
from canter.core.trees import take, to_device, updated
from canter.experience.tape import Tape
from canter.runs.folder import RunFolder
from canter.training.pipeline import Pipeline, stored_lanes
from canter.training.run_writer import Manifest, read_config


class RunCritic:
    """The value function or Q-function of a trained run, as `canter.load_critic` returns it."""

    def __init__(self, pipeline: Pipeline, *, trained_with_masks: bool = False) -> None:
        self._pipeline = to_device(pipeline)
        # Only a Q-function's value of a state depends on what may be chosen in that state.
        self._needs_mask = trained_with_masks and pipeline.replay_updater is not None

    def values(
        self,
        observations: object,
        actions: object = None,
        mask: object = None,
        stream: str = "extrinsic",
    ) -> np.ndarray:
        """Return the expected discounted return from each observation of a batch, `[batch]`.

        Where the past matters (memory, stacked frames, the linear baseline), the batch is read as
        one episode from its start. SAC's values include its entropy bonus.

        Args:
            observations: In the environment's form, with a leading batch axis.
            actions: The actions that a Q-function scores. By default the policy's most likely.
            mask: The allowed actions. A Q-function that was trained with masks needs this to find
                the most likely actions.
            stream: The reward stream whose return is estimated. The default is the environment's
                reward, in its own units times the stream's weight.
        """
        policy, rewards = self._pipeline.policy, self._pipeline.rewards
        if stream not in rewards.names:
            raise UsageError(f"this run has no stream '{stream}'. {suggest(stream, rewards.names)}")
        if actions is None and policy.settings.previous_action:
            raise UsageError("this critic sees the previous action. Give the episode's `actions`.")
        needs_mask = self._needs_mask and actions is None
        read = InputReader(policy, for_critic=True, needs_mask=needs_mask)
        policy_input = read(observations, None, mask, batched=True)
        count = len(policy_input.memory)
        action = None if actions is None else as_action(policy.behaviour, actions, count)
        values = _values(self._pipeline, policy_input, action)
        if values is None:
            raise UsageError("this run's learner has no critic.")
        unit = getattr(rewards.streams[stream], "unit", 1)
        return np.asarray(values[:, rewards.names.index(stream)] * unit)


def load_critic(run: str | os.PathLike[str]) -> RunCritic:
    """Return the critic in a run's newest checkpoint. No environment is built."""
    folder = RunFolder.existing(Path(run))
    checkpoint = folder.checkpoints.newest(lambda name: ".tape.rows." not in name)
    if checkpoint is None:
        raise UsageError(f"{run} has no checkpoint, which is where a critic is kept.")
    agent = Manifest.model_validate(checkpoint.body).agent
    behaviour = agent.behaviour
    template = Pipeline.create(resolve(read_config(folder)), behaviour, blank=True)
    template = template.with_lanes(stored_lanes(checkpoint.tensors, behaviour))
    try:
        pipeline = template.restored(checkpoint.tensors, f"{behaviour.name}.")
    except ValueError as error:
        raise UsageError(f"{folder.config} no longer matches the checkpoint: {error}") from None
    return RunCritic(pipeline, trained_with_masks=bool(agent.provenance.trained_with_masks))


@jax.jit
def _values(
    pipeline: Pipeline, policy_input: PolicyInput, action: Action | None
) -> jax.Array | None:
    rows = _as_episode(pipeline, policy_input, action)
    return pipeline.learner.values(pipeline.policy.read(rows), rows, action)


def _as_episode(pipeline: Pipeline, policy_input: PolicyInput, action: Action | None) -> Rows:
    """Treat the batch of inputs as one episode, and return its tape rows, `[time, 1]`.

    The rows pass through a temporary tape, which stacks frames as in training.
    """
    count, frames = len(policy_input.memory), pipeline.policy.behaviour.frame_stack
    tape = Tape.empty(pipeline.row_layout, count, 1, frames, pipeline.policy.memory.pads_with_zeros)
    rows = take(tape.rows, (slice(None), 0))
    policy_input = updated(policy_input, memory=rows.policy_input.memory)
    led_here = jax.tree.map(lambda x: jnp.roll(x, 1, axis=0), action or rows.action)
    rows = updated(rows, policy_input=policy_input, action=led_here, first=jnp.arange(count) == 0)
    tape = updated(tape, rows=take(rows, (slice(None), None)))
    return tape.read(jnp.zeros(1, int), jnp.zeros(1, int), count)[0]
