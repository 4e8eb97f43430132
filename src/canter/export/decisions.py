"""One decision of a policy in a graph: its memory, trunk and head, and its action's units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from canter.core.actions import ActionPart
from canter.export.graph import Value, concat
from canter.export.preprocessing import Frames, one_hot, prepared
from canter.export.rules import FORBIDDEN, emit, where
from canter.maths.distributions import MOST_CHANCE
from canter.networks.composed import ComposedPolicy
from canter.networks.heads import LOG_STD_RANGE, GreedyHead, StochasticHead
from canter.networks.layers import Dense
from canter.networks.policy import Policy
from canter.networks.preprocessing import PREVIOUS_ACTION
from canter.networks.sampler import PairedMLP, SamplerHead

_LARGEST = float(np.finfo(np.float32).max)


class GraphAction(NamedTuple):
    """An `Action`, with None for an empty half."""

    continuous: Value | None
    discrete: Value | None


@dataclass(frozen=True)
class Decision:
    """The model keeps only what its outputs need, so an unused `drawn` costs nothing."""

    likeliest: GraphAction
    drawn: GraphAction
    policy: Policy
    recurrent: Value | None
    frames: Frames

    def next_memory(self, taken: GraphAction) -> Value:
        """As `MemoryLayout` packs it."""
        layout, branches = self.policy.memory, self.policy.behaviour.codec.branches
        parts = [self.recurrent]
        if layout.previous_action:
            choices = taken.discrete and one_hot(taken.discrete.astype(np.float32), branches)
            parts += [taken.continuous, choices]
        frames = [
            frame.reshape(-1, each.leaf.size)
            for each in layout.stacked
            for frame in self.frames[each.name][1:]
        ]
        started = [frames[0].slice(0, 1) * 0 + 1] if frames else []
        return concat([part for part in (*parts, *started, *frames) if part])


def decide(
    policy: Policy, observation: Mapping[str, Value], mask: Value | None, memory: Value | None
) -> Decision:
    """From raw `float32[batch, *leaf.shape]`, a mask of 0 and 1, and `memory[batch, size]`."""
    frames = {name: [value] for name, value in observation.items()}
    recurrent = previous_action = None
    if memory:
        recurrent, previous_action, started, *earlier = memory.split(policy.memory.sizes)
        for each, flat in zip(policy.memory.stacked, earlier, strict=True):
            newest, size = observation[each.name], each.leaf.size
            stack = flat.split([size] * (each.frames - 1))
            stack = [where(started, frame, newest.reshape(-1, size)) for frame in stack]
            frames[each.name] = [*(x.reshape(-1, *each.leaf.shape) for x in stack), newest]
    features, recurrent = _features(policy, frames, previous_action, recurrent)
    head = policy.actor.head
    if not isinstance(head, SamplerHead):
        choices = _from_head(policy, head, emit(policy.actor.body, features), mask)
        return Decision(*choices, policy, recurrent, frames)
    terms: Any = [(head.q, features, 1.0)]
    if isinstance(policy, ComposedPolicy):
        terms = [
            (parent.actor.head.q, _features(parent, frames, previous_action, None)[0], share)  # type: ignore[union-attr]
            for parent, share in zip(policy.parents, policy.shares, strict=True)
        ]
    return Decision(*_from_sampler(head, features, terms), policy, recurrent, frames)


def in_world_units(part: ActionPart, choice: GraphAction) -> Value:
    """`ActionCodec.decode` for one leaf: `[batch, size]`, as float32, or int64 if it is whole."""
    leaf, half = part.leaf, choice.discrete if part.leaf.kind == "discrete" else choice.continuous
    assert half
    value = half.slice(part.columns.start, part.columns.stop)
    if leaf.kind == "discrete":
        return value + value.graph.constant(part.offset, np.int64) if part.offset.any() else value
    value = value * part.scale + part.offset
    low, high = (np.clip(bound, -_LARGEST, _LARGEST) for bound in leaf.bounds)
    value = (_rounded(value) if part.rounded else value).op("Max", low).op("Min", high)
    return value.astype(np.int64) if part.rounded else value


def _rounded(value: Value) -> Value:
    """With halves to the even side, like NumPy. The opset has no operator for it."""
    nearest = (value + 0.5).op("Floor")
    is_half = (2 * (nearest - value)).op("Floor").op("Relu")
    is_odd = nearest - 2 * (nearest / 2).op("Floor")
    return nearest - is_half * is_odd


def _features(
    policy: Policy, frames: Frames, previous_action: Value | None, recurrent: Value | None
) -> tuple[Value, Value | None]:
    """The trunk's, and the LSTM's next state if there is one."""
    trunk, preprocessor = policy.actor.trunk, policy.preprocessor
    encoders, plan = policy.shared.by_leaf | trunk.encoders.by_leaf, policy.seen
    leaves = {x.name: prepared(x, preprocessor.moments.get(x.name), frames) for x in plan}
    leaves |= {name: emit(encoder, leaves[name]) for name, encoder in encoders.items()}
    if previous_action and policy.memory.previous_action:
        leaves[PREVIOUS_ACTION] = previous_action
    parts = [leaves[name] for name in trunk.vectors if name in leaves]
    if trunk.attention:
        rows = sum(each.shape[0] for each in plan if each.form == "entities")
        parts.append(emit(trunk.attention, leaves, concat(parts) if parts else None, rows))
    if not trunk.lstm:
        return concat(parts), None
    output, recurrent = emit(trunk.lstm, concat(parts), recurrent)
    return concat([*parts, output]), recurrent


def _from_head(
    policy: Policy, head: StochasticHead | GreedyHead, hidden: Value, mask: Value | None
) -> tuple[GraphAction, GraphAction]:
    """The likeliest action, and a drawn one."""
    continuous = _gaussian(head, hidden) if policy.behaviour.codec.continuous else (None, None)
    discrete = _branches(head, hidden, mask) if head.branches else (None, None)
    return GraphAction(continuous[0], discrete[0]), GraphAction(continuous[1], discrete[1])


def _gaussian(head: StochasticHead | GreedyHead, hidden: Value) -> tuple[Value, Value]:
    mean = emit(head.mean, hidden)
    noise = mean.op("RandomNormalLike")
    if isinstance(head, GreedyHead):
        return mean.op("Tanh"), mean.op("Tanh") + noise * head.noise
    mean = mean if head.mean_scale == 1 else mean * head.mean_scale
    if isinstance(head.log_std, Dense):
        drawn = mean + noise * emit(head.log_std, hidden).clip(*LOG_STD_RANGE).op("Exp")
    else:
        drawn = mean + noise * np.exp(head.log_std)
    return (mean.op("Tanh"), drawn.op("Tanh")) if head.squashed else (mean, drawn)


def _branches(
    head: StochasticHead | GreedyHead, hidden: Value, mask: Value | None
) -> tuple[Value, Value]:
    scores = emit(head.logits, hidden)
    allowed = mask or scores * 0 + 1
    scores = where(mask, scores, FORBIDDEN) if mask else scores
    likeliest, drawn = [], []
    for size, own, flags in zip(
        head.branches, *(x.split(head.branches) for x in (scores, allowed)), strict=True
    ):
        likeliest.append(own.argmax())
        shares = own.softmax()
        if isinstance(head, GreedyHead):
            chance, best = min(float(head.noise), MOST_CHANCE), own.argmax().astype(np.float32)
            shares = (1 - chance) * one_hot(best, [size]) + chance * flags / flags.sum().clip(
                1, size
            )
        logits = (shares + 1e-30).op("Log")
        drawn.append(logits.op("Multinomial", dtype=np.dtype(np.int64), sample_size=1))
    return concat(likeliest), concat(drawn)


def _from_sampler(
    head: SamplerHead, features: Value, terms: Sequence[tuple[PairedMLP, Value, float]]
) -> tuple[GraphAction, GraphAction]:
    count, dimensions = head.fixed_noise.shape
    zero = features.slice(0, 1) * 0
    noise = (zero.reshape(-1, 1, 1) + head.fixed_noise).reshape(-1, dimensions)

    def paired(network: PairedMLP, features: Value, vectors: Value, repeats: int = count) -> Value:
        size = len((network.body.layers or [network.head])[0].weight) - dimensions
        repeated = features.reshape(-1, 1, size) + np.zeros((repeats, 1))
        return emit(network.head, emit(network.body, repeated.reshape(-1, size).concat(vectors)))

    candidates = paired(head.sampler, features, noise).op("Tanh")
    first, *others = (weight * paired(q, own, candidates) for q, own, weight in terms)
    best = sum(others, first).reshape(-1, count).argmax().astype(np.float32)
    picked = one_hot(best, [count]).reshape(-1, 1, count) @ candidates.reshape(
        -1, count, dimensions
    )
    drawn = paired(head.sampler, features, (zero + np.zeros(dimensions)).op("RandomNormalLike"), 1)
    return GraphAction(picked.reshape(-1, dimensions), None), GraphAction(drawn.op("Tanh"), None)
