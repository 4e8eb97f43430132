"""Writing a policy as ONNX, once the model has been seen to act as the agent does."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.agent.export_trials import trial_masks, trial_observations
from canter.agent.file import Provenance
from canter.collect.acting_policy import ActingPolicy
from canter.core.errors import RunError, UsageError, canonical, import_extra, suggest
from canter.core.records import PolicyInput
from canter.core.spaces import FINITE_LIMIT, Leaf
from canter.core.system.onnx_runtime import OnnxRunner
from canter.core.trees import updated
from canter.export.contracts import Arrays, Contract, ModelOutput
from canter.export.plain import PlainContract
from canter.export.unity import UnityContract
from canter.maths.distributions import by_branch
from canter.networks.policy import Policy
from canter.runs.files import replacing

VERSION = 1
"""Of the model's metadata, and of the contracts that it describes."""
CONTRACTS: dict[str, type[Contract]] = {each.name: each for each in (PlainContract, UnityContract)}
TOLERANCE = 1e-4
"""Of an action's range, and of the size of the memory. Rounding stays far below it."""

_STEPS, _LANES, _MOST_VALUES = 12, 64, 2**22
_TIE = 1e-5
"""Two scores this near, against their size, may be ranked either way by rounding."""
_NEAR, _MOST_TIES = (-_TIE, 0, _TIE), 0.25


@dataclass(frozen=True)
class ExportAgreement:
    """How an exported model compared with its agent."""

    decisions: int
    action: float
    """The largest difference in a continuous action, as a share of its range."""
    memory: float
    """The same in the memory, as a share of its value, or of 1 if that is more."""
    ties: int
    """Decisions that went another way between equally good actions. No other choice differed."""

    def __str__(self) -> str:
        ties = f"equal but for {self.ties} between equally good ones" if self.ties else "equal"
        return (
            f"Over {self.decisions:,} decisions, the largest difference from the agent is "
            f"{self.action:.2g} of the action range and {self.memory:.2g} in memory; "
            f"all choices are {ties}."
        )


def export_policy(
    policy: Policy, provenance: Provenance, path: Path, target: str
) -> ExportAgreement:
    """No file is left unless the model agrees with the policy."""
    target = canonical(str(target), CONTRACTS)
    if target not in CONTRACTS:
        raise UsageError(f"there is no export for '{target}'. {suggest(str(target), CONTRACTS)}")
    if path.is_dir() or path.suffix.lower() != ".onnx":
        raise UsageError(f"{path} is not the name of an .onnx file.")
    import_extra("onnxruntime", "export")
    # An accelerator rounds matrix products more coarsely than any runtime of the model will.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        policy = jax.device_get(policy)
        contract = CONTRACTS[target](policy, needs_masks=provenance.trained_with_masks)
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
    return agreement


def _metadata(contract: Contract, provenance: Provenance) -> dict[str, Any]:
    return {
        "version": VERSION,
        "for": contract.name,
        **contract.graph.description(),
        "action_repeat": contract.policy.behaviour.action_repeat,
        **provenance.model_dump(),
    }


def _compared(contract: Contract, model: Any) -> ExportAgreement:
    """Over a lone episode and a batch of them, in which each side carries its own memory.

    Raises a `ValueError` that says how they differ.
    """
    policy, rng, run = contract.policy, np.random.default_rng(0), OnnxRunner(model)
    behaviour, found = policy.behaviour, []
    size = sum(leaf.size for leaf in behaviour.observation.leaves.values()) * behaviour.frame_stack
    for lanes in (1, int(np.clip(_MOST_VALUES // size, 2, _LANES))):
        ours = theirs = np.zeros((lanes, policy.memory.size), np.float32)
        for _ in range(_STEPS):
            observation = trial_observations(policy, lanes, rng)
            mask = (
                trial_masks(behaviour.codec.branches, lanes, rng) if contract.takes_masks else None
            )
            expected, slack = _expected(policy, observation, mask, ours)
            answer = contract.answer(run(contract.feed(observation, mask, theirs)))
            found.append(_differences(behaviour.action.leaves, expected, answer, slack))
            if expected.memory is not None and answer.memory is not None:
                ours = expected.memory
                theirs = np.where(found[-1][2, :, None], ours, answer.memory)
    action, memory, ties = np.concatenate(found, axis=1)
    if not max(action.max(), memory.max()) <= TOLERANCE:
        raise ValueError(
            f"it differs from the agent by {action.max():.2g} of the action range, and by "
            f"{memory.max():.2g} in memory, where {TOLERANCE:g} is allowed"
        )
    if ties.mean() > _MOST_TIES:
        raise ValueError(f"it chooses otherwise than the agent in {ties.mean():.0%} of decisions")
    return ExportAgreement(len(action), float(action.max()), float(memory.max()), int(ties.sum()))


def _expected(
    policy: Policy, observation: Any, mask: np.ndarray | None, memory: Any
) -> tuple[ModelOutput, Arrays]:
    """What the agent does, and by how much rounding could change each value of its action."""
    codec, lanes = policy.behaviour.codec, len(memory)
    masks: Any = np.zeros((lanes, 0), bool) if mask is None else mask
    action, memory, is_tie = jax.device_get(
        _decide(policy, PolicyInput(observation, masks, memory))
    )
    lower, values, upper = (
        {name: x.reshape(lanes, -1) for name, x in decoded.items() if x.size}
        for decoded in (codec.decode(action.continuous + x, action.discrete) for x in _NEAR)
    )
    slack = {}
    for name, part in ((name, codec.parts[name]) for name in values):
        if policy.head_kind == "sampler":
            slack[name] = np.where(is_tie, np.inf, 0)
        elif part.leaf.kind == "discrete":
            slack[name] = np.where(is_tie[:, part.columns], np.inf, 0)
        else:  # A whole-number Box has its ties where it is rounded.
            slack[name] = (lower[name] != upper[name]) * float(part.rounded)
    return ModelOutput(values, memory if memory.size else None), slack


@jax.jit
def _decide(policy: Policy, policy_input: PolicyInput) -> tuple[Any, jax.Array, jax.Array]:
    action, memory = ActingPolicy(policy, deterministic=True)(policy_input, None)  # type: ignore[arg-type]
    head: Any = policy.actor.head
    scores: Any
    if policy.head_kind == "sampler":
        implicit: Any = policy(policy_input)[0]
        scores = implicit.values(implicit.candidates())[:, None]
    else:
        scorer = updated(policy.actor, head=lambda hidden, _: head.logits(hidden))
        scores = updated(policy, actor=scorer)(policy_input)[0]
        scores = (
            jnp.where(policy_input.mask, scores, -jnp.inf) if policy_input.mask.size else scores
        )
        scores = by_branch(scores, head.branches, -jnp.inf)
    best = scores.max(-1, keepdims=True)
    size = jnp.abs(jnp.nan_to_num(scores, neginf=0)).max(-1, keepdims=True)
    return action, memory, ((scores >= best - _TIE * size).sum(-1) > 1)


def _differences(
    leaves: Mapping[str, Leaf], expected: ModelOutput, answer: ModelOutput, slack: Arrays
) -> np.ndarray:
    """For each lane: that in the action, that in memory, and whether it broke a tie otherwise."""
    gaps, is_excused = [], []
    for name, values in expected.action.items():
        distance = np.abs(values.astype(float) - answer.action[name])
        gap = _gap(leaves[name], values, distance)
        is_excused.append((gap > TOLERANCE) & (distance <= slack[name]))
        gaps.append(np.where(is_excused[-1], 0, gap))
    action, is_tie = np.hstack(gaps).max(1), np.hstack(is_excused).any(1)
    memory = np.zeros_like(action)
    if expected.memory is not None:
        distance = np.abs(expected.memory - answer.memory) / np.maximum(np.abs(expected.memory), 1)
        memory = np.where(is_tie, 0, distance.max(1))  # It may hold the action.
    return np.nan_to_num([action, memory, is_tie], nan=np.inf, posinf=np.inf)


def _gap(leaf: Leaf, expected: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """As a share of the range."""
    if leaf.kind == "discrete":
        return (distance != 0).astype(float)
    low, high = leaf.bounds
    span = np.where(high - low < FINITE_LIMIT, high - low, np.maximum(np.abs(expected), 2))
    # A range that lies far from zero has few values of its type in it.
    step = np.spacing(np.abs(expected).astype("e" if leaf.dtype == "float16" else "f"))
    return np.where(distance <= step, 0, distance / np.maximum(span, 1e-30))
