"""`Agent`, the trained policy that users hold, and `load`, which reads one from a file or a run."""

import logging
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from canter.agent.columns import ColumnReader
from canter.agent.file import Provenance, find_behaviour, read_agent, write_agent
from canter.agent.inputs import InputReader, as_action
from canter.agent.result import choice_of, describe_choice, find_chosen, has_other_best
from canter.collect.acting_policy import ActingPolicy, HostPolicy
from canter.core.behaviour import Behaviour
from canter.core.errors import UsageError
from canter.core.records import Action, PolicyInput
from canter.core.seeds import draw_keys
from canter.core.system.runtime import configure_jax
from canter.core.trees import to_device
from canter.networks.policy import Policy
from canter.runs.folder import RunFolder
from canter.runs.metrics import Row, read_rows

if TYPE_CHECKING:
    from canter.agent.exporting import ExportAgreement

log = logging.getLogger(__name__)


class Agent:
    """A trained policy that maps observations to actions, both in the environment's own form.

    Get one from `canter.train`, `canter.resume` or `canter.load`.
    """

    def __init__(self, policy: Policy, provenance: Provenance) -> None:
        configure_jax()
        self.policy = to_device(policy)
        self.provenance = provenance
        self.history: list[Row] = []
        """The metrics of the agent's run, as one dict for each row. `pandas.DataFrame` takes it."""
        self.continuation: object = None
        """What `canter.resume` needs of the run. Saving or pickling the agent leaves it out."""
        self._host_policies = {
            deterministic: HostPolicy(ActingPolicy(self.policy, deterministic=deterministic))
            for deterministic in (True, False)
        }
        self._rng = np.random.default_rng()
        self._inputs = InputReader(policy, needs_mask=provenance.trained_with_masks)
        self._behaviour = policy.behaviour
        columns, space = policy.behaviour.columns, policy.behaviour.action
        self._columns = ColumnReader(space, columns.action) if columns else None

    @property
    def behaviour(self) -> Behaviour:
        """The spaces that this agent was trained for."""
        return self._behaviour

    def act(
        self,
        observation: object,
        memory: ArrayLike | None = None,
        mask: object = None,
        deterministic: bool = True,
    ) -> tuple[Any, np.ndarray | None]:
        """Return an action from the environment's action space, and the memory for the next call.

        Args:
            observation: One observation, as the environment gave it. An agent that was trained
                from a table also takes a row of one: a dict by column name, or a DataFrame's row.
            memory: What the previous call returned, or None at the start of an episode. It stays
                None for a policy without memory.
            mask: Which discrete actions are allowed. By default the observation's own
                `action_mask` entry. An agent that was trained with masks raises a `UsageError` if
                it gets neither. For any other agent, all actions are then allowed.
            deterministic: Take the most likely action. Otherwise each call draws anew.
        """
        inputs = self._inputs.arrays(observation, memory, mask, batched=False)
        actions, memories = self._choose(inputs, deterministic)
        leaves = self.behaviour.action.leaves
        action = {
            name: batch[0, ...] if leaves[name].kind == "box" else batch[0]
            for name, batch in actions.items()
        }
        return self.behaviour.action.join(action), None if memories is None else memories[0]

    def act_batch(
        self,
        observations: object,
        memory: ArrayLike | None = None,
        mask: object = None,
        deterministic: bool = True,
    ) -> tuple[Any, np.ndarray | None]:
        """Like `act`, but with a leading batch axis on every array, as in a vector environment."""
        inputs = self._inputs.arrays(observations, memory, mask, batched=True)
        actions, memories = self._choose(inputs, deterministic)
        return self.behaviour.action.join(actions), memories

    def log_prob(
        self,
        observations: object,
        actions: object,
        memory: ArrayLike | None = None,
        mask: object = None,
    ) -> np.ndarray:
        """Return the log-probability of each action of a batch, `[batch]`.

        For a continuous action, this is the log-density in the environment's units, before any
        clipping. Raises a `UsageError` if the policy's head has no density.
        """
        if not self.policy.actor.head.has_density:
            raise UsageError(
                f"this agent's {self.policy.head_kind} head has no density. Draw from it instead."
            )
        policy_input = self._inputs(observations, memory, mask, batched=True)
        action = as_action(self.behaviour, actions, len(policy_input.memory))
        return (
            np.asarray(_log_prob(self.policy, policy_input, action))
            - self.behaviour.codec.log_scale
        )

    def seed(self, seed: int) -> None:
        """Seed the generator of sampled actions, which makes the following samples repeatable."""
        self._rng = np.random.default_rng(seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole policy to one safetensors file, which `canter.load` reads."""
        write_agent(Path(path), self.policy, self.provenance)

    def export(
        self, path: str | os.PathLike[str], target: str = "any", *, package: str | None = None
    ) -> "ExportAgreement":
        """Write the whole policy as ONNX, for `any` runtime or for `unity`.

        The model is first run against this agent, and the result says how closely they agree. If
        they disagree, a `RunError` is raised and no file is written.

        A model for Unity fits one range of ML-Agents' packages. `package` is the game's version,
        such as "2.0.1". By default it is that of the game that trained the agent, or else 3.
        """
        from canter.agent.exporting import export_policy

        version = None if package is None else str(package)
        return export_policy(self.policy, self.provenance, Path(path), target, version)

    def _choose(
        self, inputs: tuple[dict[str, np.ndarray], np.ndarray, np.ndarray], deterministic: bool
    ) -> tuple[Mapping[str, np.ndarray], np.ndarray | None]:
        key = None if deterministic else draw_keys(self._rng)
        chosen, codec = self._host_policies[bool(deterministic)](*inputs, key), self.behaviour.codec
        split, width = codec.continuous, codec.width
        actions = codec.decode(chosen[:, :split], chosen[:, split:width])
        actions = self._columns.with_words(actions) if self._columns else actions
        return actions, chosen[:, width:] if chosen.shape[1] > width else None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (jax.device_get(self.policy), self.provenance), {"history": self.history}

    def __repr__(self) -> str:
        learner, step = self.provenance.learner, self.provenance.step
        spaces = f"{self.behaviour.observation}; {self.behaviour.action}"
        return f"Agent({learner}, {step:,} steps; {spaces})"


def load(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    latest: bool = False,
    behaviour: str | None = None,
) -> Agent:
    """Load a run's result, or the agent in a file. Nothing that a file names is imported or run.

    A run's result is whichever of its best and latest agents played better in fresh episodes when
    the run ended, or the latest if they were not compared. Where the two differ, a line on standard
    error says which was taken.

    Args:
        path: A run folder or an agent file.
        best: Take the agent that scored highest in the run's periodic evaluations.
        latest: Take the agent of the run's newest checkpoint.
        behaviour: The name of the behaviour to load, if the run has several.
    """
    choice = choice_of(best=best, latest=latest)
    folder = RunFolder(find_behaviour(Path(path), behaviour))
    policy, provenance = read_agent(file := find_chosen(folder.path, choice))
    if file == folder.best and folder.agent.exists():
        # A Unity game may have been upgraded since the best agent was saved.
        with suppress(UsageError):  # The best agent is of most use when the latest is damaged.
            package = read_agent(folder.agent)[1].unity_package
            provenance = provenance.model_copy(update={"unity_package": package})
    if file != folder.path:
        if log.isEnabledFor(logging.INFO):
            log.info(describe_choice(folder, file, provenance, choice))
        elif choice == "result" and has_other_best(folder):
            print(describe_choice(folder, file, provenance, choice), file=sys.stderr)
    agent = Agent(policy, provenance)
    if file != folder.path:
        agent.history = list(read_rows(folder.path))
    return agent


@jax.jit
def _log_prob(policy: Policy, policy_input: PolicyInput, action: Action) -> jax.Array:
    return policy(policy_input)[0].log_prob(action)
