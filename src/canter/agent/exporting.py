"""Writes a policy as an ONNX model, after checking that the model acts as the policy does."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from canter.agent.export_trials import trial_masks, trial_observations
from canter.agent.file import Provenance
from canter.core.errors import RunError, UsageError, canonical, for_caller, import_extra, suggest
from canter.core.records import Action, PolicyInput
from canter.core.spaces import FINITE_LIMIT, Leaf
from canter.core.system.onnx_runtime import OnnxRunner
from canter.core.trees import assembled
from canter.export.contracts import Arrays, Contract, ModelOutput
from canter.export.plain import PlainContract
from canter.export.unity import UnityContract
from canter.export.unity_version_2 import UnityVersion2Contract
from canter.networks.policy import Policy
from canter.runs.files import replacing
from canter.unity.model_formats import NEWEST, model_format

if TYPE_CHECKING:
    from onnx import ModelProto

log = logging.getLogger(__name__)

VERSION = 1
"""The format version of a model's metadata, and of the contracts that the metadata describes."""
TARGETS = (PlainContract.name, UnityContract.name)
TOLERANCE = 1e-4
"""The largest difference allowed, relative to an action's range or to a value in the memory.

Rounding errors stay far below this limit.
"""

_STEPS, _LANES, _MAX_VALUES = 12, 64, 2**22
_TIE = 1e-5
"""Rounding may rank two scores either way if their relative difference is below this."""
_NEAR, _MAX_TIE_SHARE = (-_TIE, 0, _TIE), 0.25


@dataclass(frozen=True)
class ExportAgreement:
    """How closely an exported model matched its agent on the trial observations."""

    decisions: int
    action: float
    """The largest difference in a continuous action, as a share of its range."""
    memory: float
    """The largest difference in the memory, as a share of the value, or of 1 if that is larger."""
    ties: int
    """How many decisions differed only by a tie between equally good actions.

    Any other difference in a discrete choice fails the export.
    """
    packages: str | None = None
    """The versions of ML-Agents' package that a model for Unity is for, such as "2.x"."""

    def __str__(self) -> str:
        purpose = f"The model is for ML-Agents package {self.packages}. " if self.packages else ""
        ties = f"equal but for {self.ties} between equally good ones" if self.ties else "equal"
        return (
            f"{purpose}Over {self.decisions:,} decisions, the largest difference from the agent is "
            f"{self.action:.2g} of the action range and {self.memory:.2g} in memory; "
            f"all choices are {ties}."
        )


def export_policy(
    policy: Policy, provenance: Provenance, path: Path, target: str, package: str | None = None
) -> ExportAgreement:
    """Write `policy` to `path` as an ONNX model, and return how closely the model matches it.

    `target` is one of `TARGETS`, and selects the model's inputs and outputs. For Unity, `package`
    overrides the version of ML-Agents' package that `provenance` holds.

    If the model disagrees with the policy, this raises a `RunError` and writes no file.
    """
    target = canonical(str(target), TARGETS)
    if target not in TARGETS:
        raise UsageError(f"there is no export for '{target}'. {suggest(str(target), TARGETS)}")
    if package is not None and target != UnityContract.name:
        hint = for_caller(command="--for unity", python="target='unity'")
        raise UsageError(f"only a model for Unity has a package. Add {hint}.")
    if path.is_dir() or path.suffix.lower() != ".onnx":
        raise UsageError(f"{path} is not the name of an .onnx file.")
    import_extra("onnxruntime", "export")
    # An accelerator rounds matrix products more coarsely than any runtime of the model will.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        policy = jax.device_get(policy)
        contract: Contract = (
            unity_contract(policy, provenance.unity_package, package)
            if target == UnityContract.name
            else PlainContract(policy, needs_masks=provenance.trained_with_masks)
        )
        model = contract.graph.model({"canter": json.dumps(_metadata(contract, provenance))})
        try:
            if problems := contract.problems(model):
                raise ValueError("; ".join(problems))
            agreement = _compared(contract, model)
        except ValueError as error:
            raise RunError(
                f"{path} was not written: {error}. If you wrote an export rule, check it against "
                "its layer. Otherwise this is a fault in Canter."
            ) from None
    with replacing(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    if not isinstance(contract, UnityContract):
        return agreement
    _warn_of_unity_model(policy, is_guessed=package is None and not provenance.unity_package)
    return replace(agreement, packages=contract.format.packages)


def unity_contract(policy: Policy, trained_in: str | None, package: str | None) -> UnityContract:
    """The contract for `package`, or else for the package that the policy was `trained_in`.

    With neither, it is for the newest packages. Raises a `UsageError` if the package cannot run
    the policy.
    """
    version = trained_in if package is None else package
    format = NEWEST if version is None else model_format(version)
    kind = UnityVersion2Contract if format.version == 2 else UnityContract
    return kind(policy, format, is_from_unity=trained_in is not None)


def _warn_of_unity_model(policy: Policy, *, is_guessed: bool) -> None:
    if is_guessed:
        hint = for_caller(command="--package 2.0.1", python="package='2.0.1'")
        log.warning(
            f"This agent does not record a game's package, so the model is for {NEWEST}. For a "
            f"game with an older one, give its version, as in {hint}."
        )
    if policy.memory.previous_action:
        log.warning(
            "This policy remembers its action, and Unity does not tell a model which of its "
            "two outputs was taken. So both give the most likely action."
        )


def _metadata(contract: Contract, provenance: Provenance) -> dict[str, object]:
    return {
        "version": VERSION,
        "for": contract.name,
        **({"packages": contract.format.packages} if isinstance(contract, UnityContract) else {}),
        **contract.graph.description(),
        "action_repeat": contract.policy.behaviour.action_repeat,
        **contract.policy.behaviour.column_places,
        **provenance.model_dump(),
    }


def _compared(contract: Contract, model: "ModelProto") -> ExportAgreement:
    """Run the model and the policy on the same random observations, and return their agreement.

    The comparison runs with one lane and then with many. Model and policy each carry their own
    memory from step to step. Raises a `ValueError` if they differ by more than `TOLERANCE`, or if
    too many decisions differ by a tie.
    """
    policy, rng, run = contract.policy, np.random.default_rng(0), OnnxRunner(model)
    behaviour, found = policy.behaviour, []
    size = sum(leaf.size for leaf in behaviour.observation.leaves.values()) * behaviour.frame_stack
    for lanes in (1, int(np.clip(_MAX_VALUES // size, 2, _LANES))):
        agent_memory = model_memory = np.zeros((lanes, policy.memory.size), np.float32)
        for _ in range(_STEPS):
            observation = trial_observations(policy, lanes, rng)
            mask = (
                trial_masks(behaviour.codec.branches, lanes, rng) if contract.takes_masks else None
            )
            expected, slack = _expected(policy, observation, mask, agent_memory)
            actual = contract.parse(run(contract.feed(observation, mask, model_memory)))
            found.append(_differences(behaviour.action.leaves, expected, actual, slack))
            if expected.memory is not None and actual.memory is not None:
                agent_memory = expected.memory
                model_memory = np.where(found[-1][2, :, None], agent_memory, actual.memory)
    action, memory, ties = np.concatenate(found, axis=1)
    if not max(action.max(), memory.max()) <= TOLERANCE:
        raise ValueError(
            f"it differs from the agent by {action.max():.2g} of the action range, and by "
            f"{memory.max():.2g} in memory, where {TOLERANCE:g} is allowed"
        )
    if ties.mean() > _MAX_TIE_SHARE:
        raise ValueError(f"it chooses otherwise than the agent in {ties.mean():.0%} of decisions")
    return ExportAgreement(len(action), float(action.max()), float(memory.max()), int(ties.sum()))


def _expected(
    policy: Policy, observation: Arrays, mask: np.ndarray | None, memory: np.ndarray
) -> tuple[ModelOutput, Arrays]:
    """Return the policy's output, and how far the model's action may differ because of a tie.

    The second result has an array `[lane, value]` for each action leaf. It is infinite where two
    actions score equally, 1 where a whole-number Box could round either way, and otherwise 0.
    """
    codec, lanes = policy.behaviour.codec, len(memory)
    mask = np.zeros((lanes, 0), bool) if mask is None else mask
    policy_input = assembled(PolicyInput, observation=observation, mask=mask, memory=memory)
    action, memory, ties = jax.device_get(_decide(policy, policy_input))
    lower, values, upper = (
        {name: x.reshape(lanes, -1) for name, x in decoded.items() if x.size}
        for decoded in (codec.decode(action.continuous + x, action.discrete) for x in _NEAR)
    )
    slack = {}
    for name, part in ((name, codec.parts[name]) for name in values):
        is_tie = ties.discrete if part.leaf.kind == "discrete" else ties.continuous
        # A whole-number Box also has ties where it is rounded.
        rounding = (lower[name] != upper[name]) * float(part.rounded)
        slack[name] = np.where(is_tie[:, part.columns], np.inf, rounding)
    return ModelOutput(values, memory if memory.size else None), slack


@jax.jit
def _decide(policy: Policy, policy_input: PolicyInput) -> tuple[Action, jax.Array, Action]:
    """Return the policy's most likely action, its next memory, and where that action is a tie.

    The third result has the action's shape, and holds booleans. A value is true if another choice
    scores within `_TIE` of the chosen one, so that rounding could select either.
    """
    distribution, memory = policy(policy_input)
    action, ties = distribution.mode(), policy.ties(policy_input, _TIE)
    ties = jax.tree.map(lambda flags, part: jnp.broadcast_to(flags, part.shape), ties, action)
    return action, policy.remember(memory, action), ties


def _differences(
    leaves: Mapping[str, Leaf], expected: ModelOutput, actual: ModelOutput, slack: Arrays
) -> np.ndarray:
    """Compare one step of the model with the policy's, and return `float[3, lane]`.

    The three rows are the largest relative difference in the action, the largest relative
    difference in the memory, and 1 where an action differed within its `slack` and so counts as a
    tie.
    """
    gaps, is_excused = [], []
    for name, values in expected.action.items():
        distance = np.abs(values.astype(float) - actual.action[name])
        gap = _gap(leaves[name], values, distance)
        is_excused.append((gap > TOLERANCE) & (distance <= slack[name]))
        gaps.append(np.where(is_excused[-1], 0, gap))
    action, is_tie = np.hstack(gaps).max(1), np.hstack(is_excused).any(1)
    memory = np.zeros_like(action)
    if expected.memory is not None:
        distance = np.abs(expected.memory - actual.memory) / np.maximum(np.abs(expected.memory), 1)
        memory = np.where(is_tie, 0, distance.max(1))  # The memory may hold the action.
    return np.nan_to_num([action, memory, is_tie], nan=np.inf, posinf=np.inf)


def _gap(leaf: Leaf, expected: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Convert the absolute errors in `distance` to relative ones, for one action leaf.

    A discrete action's error is 0 if it matches and 1 if not. A continuous action's error is
    divided by the leaf's range, or if that is unbounded by `max(abs(expected), 2)`. An error of at
    most one floating-point step counts as 0.
    """
    if leaf.kind == "discrete":
        return (distance > 1e-6 * np.abs(expected) * (expected % 1 != 0)).astype(float)
    low, high = leaf.bounds
    span = np.where(high - low < FINITE_LIMIT, high - low, np.maximum(np.abs(expected), 2))
    # Far from zero, one floating-point step can be a large share of a narrow range.
    step = np.spacing(np.abs(expected).astype("e" if leaf.dtype == "float16" else "f"))
    return np.where(distance <= step, 0, distance / np.maximum(span, 1e-30))
