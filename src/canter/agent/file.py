"""The agent file: one policy, with all that is needed to rebuild it, and no code."""

import json
import zipfile
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from canter.core.behaviour import Behaviour
from canter.core.errors import RunError, SettingError, UsageError, for_caller, resume_hint
from canter.core.settings import Values
from canter.core.tensors import from_tensors, to_tensors
from canter.networks.composed import ComposedPolicy
from canter.networks.policy import Policy
from canter.networks.settings import NetworkSettings
from canter.runs.files import replacing
from canter.runs.folder import RunFolder, folder_name
from canter.runs.tensor_files import TensorFormat

FORMAT = TensorFormat("agent", version=2, max_bytes=2**31)


class Provenance(BaseModel):
    """Where a policy came from and how well it scored. None of this affects its actions.

    The field names are JSON keys in agent files, checkpoints and exported models, so they must not
    change.
    """

    model_config = ConfigDict(frozen=True)

    learner: str
    """The kind of the learner that trained the policy."""
    step: int
    """The step of its run at which the policy was saved."""
    score: float | None = None
    """The mean return of an evaluation at this very step, if there was one."""
    rating: float | None = None
    """The policy's Elo rating, if it was trained by self-play."""
    cut: int = 0
    """How many episodes of that evaluation were cut short by a step limit."""
    faults: int = 0
    """How many episodes of that evaluation were ended by a NaN or an infinity."""
    trained_with_masks: bool = False
    """Whether the environment gave action masks. If so, the agent refuses to act without one."""
    imported_from: str | None = None
    """What trained the policy, such as "Stable-Baselines3 2.9.0, A2C", if Canter did not."""
    picked_by: dict[str, float] = {}
    """For a best agent that was not picked by its return: `evaluation.metric`, with its value."""
    unity_package: str | None = None
    """The version of ML-Agents' package in the game that trained the policy, such as "2.0.1"."""


class Parent(BaseModel):
    """One of the policies whose soft Q-functions a composed policy adds up, with its weight.

    The field names are JSON keys in agent files, so they must not change.
    """

    model_config = ConfigDict(frozen=True)

    network: NetworkSettings
    weight: float


class AgentMetadata(BaseModel):
    """The JSON body of an agent file: all that is needed to rebuild the policy, but no weights.

    The field names are JSON keys in agent files and checkpoints, so they must not change.
    """

    # Strict JSON has no infinity, and many a Box has no bounds.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    behaviour: Behaviour
    network: NetworkSettings
    head: str
    """The kind of the policy's head, built in or registered by a plugin."""
    provenance: Provenance
    parents: tuple[Parent, ...] = ()
    """Empty unless the policy was composed."""

    @classmethod
    def of(cls, policy: Policy, provenance: Provenance) -> Self:
        """The metadata that describes `policy`."""
        terms = policy.q_functions() if isinstance(policy, ComposedPolicy) else ()
        return cls(
            behaviour=policy.behaviour,
            network=policy.settings,
            head=policy.head_kind,
            provenance=provenance,
            parents=tuple(
                Parent(network=each.settings, weight=weight) for each, _, weight in terms
            ),
        )

    def template(self) -> Policy:
        """A policy of the described architecture, to load the file's tensors into.

        Its arrays take no memory, so a file that claims huge layers cannot exhaust the machine.
        """
        if not self.parents:
            return Policy(self.behaviour, self.network, None, self.head)
        parents = [Policy(self.behaviour, each.network, None, "sampler") for each in self.parents]
        return ComposedPolicy(parents, [each.weight for each in self.parents], None)

    def plain(self) -> Values:
        """The metadata as data for JSON, without `network.critic`: a policy has no critic."""
        critic = {"network": {"critic"}}
        return json.loads(self.model_dump_json(exclude={**critic, "parents": {"__all__": critic}}))


def write_agent(path: Path, policy: Policy, provenance: Provenance) -> None:
    """Write an agent file atomically. Raises a `RunError` if a weight is not finite."""
    tensors = to_tensors(policy)
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise RunError(f"{path} was not written: the policy holds NaN or infinity.")
    with replacing(path) as scratch:
        FORMAT.write(scratch, tensors, AgentMetadata.of(policy, provenance).plain())


def read_agent(path: Path) -> tuple[Policy, Provenance]:
    """Read an agent file. Raises a `UsageError` if it is damaged or needs a missing plugin."""
    try:
        tensors, body = FORMAT.read(path)
    except UsageError:
        _refuse_sb3_model(path)
        raise
    try:
        metadata = AgentMetadata.model_validate(body)
        policy = from_tensors(metadata.template(), tensors)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:3]))
        raise FORMAT.damaged(path, f"{place}: {first['msg']}") from None
    except SettingError as error:
        raise UsageError(f"{path} cannot be rebuilt: {error.problem}") from None
    except ValueError as error:
        raise FORMAT.damaged(path, error) from None
    return policy, metadata.provenance


def _refuse_sb3_model(path: Path) -> None:
    if path.suffix.lower() == ".zip" or zipfile.is_zipfile(path):
        python = f" or `canter.import_sb3({str(path)!r}, 'RUN')`"
        raise UsageError(
            f"{path} is a zip archive, and not a Canter agent. If Stable-Baselines3 saved it, make "
            f"a run of it first, with `canter import {path} --env ID --out RUN`"
            f"{for_caller(command='', python=python)}."
        ) from None


def find_behaviour(path: Path, name: str | None) -> Path:
    """Return the folder of the behaviour `name` in the run at `path`.

    `name` may be None if the run has one behaviour. Raises a `UsageError` that lists the run's
    behaviours if the name is unknown, or is needed and missing.
    """
    others = RunFolder(path).others
    if name is None and not others:
        return path
    if name is not None and folder_name(name) in others:
        return others[folder_name(name)].path
    if name == (first := read_agent(find_agent(path))[0].behaviour.name):
        return path
    problem = "has several behaviours" if name is None else f"has no behaviour '{name}'"
    names = ", ".join([first, *others])
    hint = for_caller(command="--behaviour", python="behaviour=")
    raise UsageError(f"{path} {problem}. Give one of {names} as the behaviour, with {hint}.")


def find_agent(path: Path, *, best: bool = False) -> Path:
    """Return `path` if it is a file, or else the latest agent file of the run at `path`.

    With `best`, return the run's best agent file. Raises a `UsageError` if there is no such file.
    """
    if path.is_file():
        if best:
            raise UsageError(f"{path} is one agent. Give its run folder to get the best one.")
        return path
    folder = RunFolder(path)
    file = folder.best if best else folder.agent
    if file.exists():
        return file
    RunFolder.existing(path)
    if best:
        raise UsageError(
            f"{path} has no best agent, because it has not been evaluated in whole episodes. "
            f"Leave out {for_caller(command='--best', python='best=True')}."
        )
    raise UsageError(f"{path} has not saved an agent yet. Continue it with `{resume_hint(path)}`.")
