"""The agent file: one policy, with all that is needed to rebuild it, and no code."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from canter.core.behaviour import Behaviour
from canter.core.errors import RunError, SettingError, UsageError, for_caller, resume_hint
from canter.core.tensors import from_tensors, to_tensors
from canter.networks.composed import ComposedPolicy
from canter.networks.heads import HeadKind
from canter.networks.policy import Policy
from canter.networks.settings import NetworkSettings
from canter.runs.files import replacing
from canter.runs.folder import RunFolder, folder_name
from canter.runs.tensor_files import TensorFormat

FORMAT = TensorFormat("agent", version=2, max_bytes=2**31)


class Provenance(BaseModel):
    """Where a policy came from. It has no effect on which actions the policy takes."""

    model_config = ConfigDict(frozen=True)

    learner: str
    step: int
    score: float | None = None
    """The mean return of an evaluation at this very step, if there was one."""
    rating: float | None = None
    """Its Elo rating, under self-play."""
    cut: int = 0
    """How many episodes of that evaluation a limit ended before the task did."""
    faults: int = 0
    """How many of them a NaN or an infinity ended."""
    trained_with_masks: bool = False
    """Whether its environment gave action masks, so that it cannot act without one."""


class Parent(BaseModel):
    """One of the soft Q-functions that a composed policy adds up."""

    model_config = ConfigDict(frozen=True)

    network: NetworkSettings
    weight: float


class AgentMetadata(BaseModel):
    """The body of an agent file."""

    # Strict JSON has no infinity, and many a Box has no bounds.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    behaviour: Behaviour
    network: NetworkSettings
    head: HeadKind
    provenance: Provenance
    parents: tuple[Parent, ...] = ()

    @classmethod
    def of(cls, policy: Policy, provenance: Provenance) -> Self:
        pairs: Any = ()
        if isinstance(policy, ComposedPolicy):
            pairs = zip(policy.parents, policy.shares, strict=True)
        return cls(
            behaviour=policy.behaviour,
            network=policy.settings,
            head=policy.head_kind,
            provenance=provenance,
            parents=tuple(Parent(network=each.settings, weight=share) for each, share in pairs),
        )

    def template(self) -> Policy:
        """It holds no memory, so a file cannot claim more than it really contains."""
        if not self.parents:
            return Policy(self.behaviour, self.network, None, self.head)
        parents = [Policy(self.behaviour, each.network, None, "sampler") for each in self.parents]
        return ComposedPolicy(parents, [each.weight for each in self.parents], None)

    def plain(self) -> dict[str, Any]:
        return json.loads(self.model_dump_json())


def write_agent(path: Path, policy: Policy, provenance: Provenance) -> None:
    tensors = to_tensors(policy)
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise RunError(f"{path} was not written: the policy holds NaN or infinity.")
    with replacing(path) as scratch:
        FORMAT.write(scratch, tensors, AgentMetadata.of(policy, provenance).plain())


def read_agent(path: Path) -> tuple[Policy, Provenance]:
    tensors, body = FORMAT.read(path)
    try:
        card = AgentMetadata.model_validate(body)
        policy = from_tensors(card.template(), tensors)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:3]))
        raise FORMAT.damaged(path, f"{place}: {first['msg']}") from None
    except SettingError as error:
        raise UsageError(f"{path} cannot be rebuilt: {error.problem}") from None
    except ValueError as error:
        raise FORMAT.damaged(path, error) from None
    return policy, card.provenance


def find_behaviour(path: Path, name: str | None) -> Path:
    """The run of one of the behaviours in the run at `path`. A lone one needs no name."""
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
    """The agent file that `path` is, or the latest or `best` one of the run at `path`."""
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
