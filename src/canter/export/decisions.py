"""One decision of a policy as ONNX nodes: from raw observations to actions and the next memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from canter.core.actions import ActionPart
from canter.export.graph import Value, concat
from canter.export.heads import GraphAction
from canter.export.preprocessing import Frames, one_hot, prepared
from canter.export.rules import emit, where
from canter.networks.composed import ComposedPolicy
from canter.networks.policy import Policy
from canter.networks.preprocessing import PREVIOUS_ACTION

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Decision:
    """The graph values of one decision, from which a contract picks the model's outputs.

    A model keeps only the nodes that its outputs need, so an unused `sample` costs nothing.
    """

    mode: GraphAction
    sample: GraphAction
    policy: Policy
    recurrent: Value | None
    """The LSTM's next state, or None without an LSTM."""
    frames: Frames

    def next_memory(self, taken: GraphAction) -> Value:
        """The memory `[batch, size]` after the action `taken`, laid out as `MemoryLayout` says."""
        layout, branches = self.policy.memory, self.policy.behaviour.codec.branches
        parts = [self.recurrent]
        if layout.previous_action:
            choices = taken.discrete and one_hot(taken.discrete.astype(np.float32), branches)
            parts += [taken.continuous, choices]
        frames = [
            frame.reshape(-1, spec.leaf.size)
            for spec in layout.stacked
            for frame in self.frames[spec.name][1:]
        ]
        started = [frames[0].slice(0, 1) * 0 + 1] if frames else []
        return concat([part for part in (*parts, *started, *frames) if part])


def decide(
    policy: Policy, observation: Mapping[str, Value], mask: Value | None, memory: Value | None
) -> Decision:
    """Add the nodes of one decision to the graph, and return their output values.

    Each observation leaf is raw, `float32[batch, *leaf.shape]`. `mask[batch, choices]` holds 0 and
    1, and `memory` is `[batch, size]`. `mask` or `memory` is None if the model has no such input.
    """
    frames = {name: [value] for name, value in observation.items()}
    recurrent = previous_action = None
    if memory:
        recurrent, previous_action, started, *earlier = memory.split(policy.memory.sizes)
        for spec, flat in zip(policy.memory.stacked, earlier, strict=True):
            newest, size = observation[spec.name], spec.leaf.size
            stack = flat.split([size] * (spec.frames - 1))
            if not policy.memory.pads_with_zeros:
                stack = [where(started, frame, newest.reshape(-1, size)) for frame in stack]
            frames[spec.name] = [*(x.reshape(-1, *spec.leaf.shape) for x in stack), newest]
    features, recurrent = _features(policy, frames, previous_action, recurrent)
    head, hidden = policy.actor.head, emit(policy.actor.body, features)
    if isinstance(policy, ComposedPolicy):
        terms = [
            (q, _features(parent, frames, previous_action, None)[0], weight)
            for parent, q, weight in policy.q_functions()
        ]
        mode, sample = emit(head, hidden, None, terms)
    else:
        mode, sample = emit(head, hidden, mask if policy.behaviour.codec.branches else None)
    return Decision(mode, sample, policy, recurrent, frames)


def in_env_units(part: ActionPart, action: GraphAction) -> Value:
    """Convert one leaf of `action` to the environment's units, as `ActionCodec.decode` does.

    The result is `[batch, size]`: of the type that `output_type` gives.
    """
    leaf, half = part.leaf, action.discrete if part.leaf.kind == "discrete" else action.continuous
    assert half
    value = half.slice(part.columns.start, part.columns.stop)
    if leaf.kind == "discrete":
        value = value + value.graph.constant(part.offset, np.int64) if part.offset.any() else value
        if not leaf.levels:
            return value
        return value.graph.constant(part.levels, output_type(part)).op("Gather", value, rank=2)
    value = value * part.scale + part.offset
    low, high = (np.clip(bound, -_LARGEST, _LARGEST) for bound in leaf.bounds)
    value = (_rounded(value) if part.rounded else value).op("Max", low).op("Min", high)
    return value.astype(np.int64) if part.rounded else value


def output_type(part: ActionPart) -> type:
    """int64 for an action of whole numbers, and otherwise float32."""
    has_fractions = part.leaf.kind == "box" or part.leaf.levels
    return np.float32 if has_fractions and np.dtype(part.leaf.dtype).kind == "f" else np.int64


def _rounded(value: Value) -> Value:
    """Round as NumPy does, with halves to the even number. Opset 9 has no operator for rounding."""
    nearest = (value + 0.5).op("Floor")
    is_half = (2 * (nearest - value)).op("Floor").op("Relu")
    is_odd = nearest - 2 * (nearest / 2).op("Floor")
    return nearest - is_half * is_odd


def _features(
    policy: Policy, frames: Frames, previous_action: Value | None, recurrent: Value | None
) -> tuple[Value, Value | None]:
    """The actor's trunk features, and the LSTM's next state if there is an LSTM."""
    trunk, preprocessor = policy.actor.trunk, policy.preprocessor
    encoders, plan = policy.shared.by_leaf | trunk.encoders.by_leaf, policy.seen
    leaves = {x.name: prepared(x, preprocessor.moments.get(x.name), frames) for x in plan}
    leaves |= {name: emit(encoder, leaves[name]) for name, encoder in encoders.items()}
    if previous_action and policy.memory.previous_action:
        leaves[PREVIOUS_ACTION] = previous_action
    parts = [leaves[name] for name in trunk.vectors if name in leaves]
    if trunk.attention:
        rows = sum(spec.shape[0] for spec in plan if spec.form == "entities")
        parts.append(emit(trunk.attention, leaves, concat(parts) if parts else None, rows))
    if not trunk.lstm:
        return concat(parts), None
    output, recurrent = emit(trunk.lstm, concat(parts), recurrent)
    return concat([*parts, output]), recurrent
