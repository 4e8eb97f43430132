"""The export rules of the built-in policy heads.

A head's rule takes the head, its input `features[batch, size]`, and the action mask, which is
`float32[batch, choices]` or None. It returns two `GraphAction`s: the distribution's mode, and a
random sample.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from canter.export.graph import Value, concat
from canter.export.preprocessing import one_hot
from canter.export.rules import FORBIDDEN, emit, export_rule, where
from canter.maths.distributions import MAX_EPSILON
from canter.networks.heads import LOG_STD_RANGE, GreedyHead, StochasticHead
from canter.networks.layers import Dense
from canter.networks.sampler import PairedMLP, SamplerHead


class GraphAction(NamedTuple):
    """A batch of actions in an ONNX graph. A field is None if there are no actions of its kind."""

    continuous: Value | None
    """`float32[batch, dimensions]`, in the policy's units, in which the bounds are -1 and 1."""
    discrete: Value | None
    """`int64[batch, branches]`, counted from zero."""


@export_rule(StochasticHead)
def _stochastic(
    head: StochasticHead, features: Value, mask: Value | None
) -> tuple[GraphAction, GraphAction]:
    best, chosen = _choices(head, features, mask, lambda logits, _, __: logits.softmax())
    if not head.mean.bias.size:
        return GraphAction(None, best), GraphAction(None, chosen)
    mean = emit(head.mean, features)
    mean = mean if head.mean_scale == 1 else mean * head.mean_scale
    mean = mean.clip(-head.mean_clip, head.mean_clip) if head.mean_clip else mean
    if isinstance(head.log_std, Dense):
        deviation = emit(head.log_std, features).clip(*LOG_STD_RANGE).op("Exp")
    else:
        deviation = np.exp(head.log_std)
    sample = mean + mean.op("RandomNormalLike") * deviation
    if head.squashed:
        mean, sample = mean.op("Tanh"), sample.op("Tanh")
    return GraphAction(mean, best), GraphAction(sample, chosen)


@export_rule(GreedyHead)
def _greedy(
    head: GreedyHead, features: Value, mask: Value | None
) -> tuple[GraphAction, GraphAction]:
    epsilon = min(float(head.noise), MAX_EPSILON)

    def epsilon_greedy(values: Value, allowed: Value, size: int) -> Value:
        is_best = one_hot(values.argmax().astype(np.float32), [size])
        return (1 - epsilon) * is_best + epsilon * allowed / allowed.sum().clip(1, size)

    best, chosen = _choices(head, features, mask, epsilon_greedy)
    if not head.mean.bias.size:
        return GraphAction(None, best), GraphAction(None, chosen)
    mean = emit(head.mean, features).op("Tanh")
    sample = mean + mean.op("RandomNormalLike") * head.noise
    return GraphAction(mean, best), GraphAction(sample, chosen)


def _choices(
    head: StochasticHead | GreedyHead,
    features: Value,
    mask: Value | None,
    probabilities: Callable[[Value, Value, int], Value],
) -> tuple[Value | None, Value | None]:
    """The best choice and a sampled choice of each branch, or two Nones if there are no branches.

    `probabilities` takes one branch's masked logits, its mask and its number of choices, and
    returns the probabilities to sample from.
    """
    if not head.branches:
        return None, None
    logits = emit(head.logits, features)
    allowed = mask or logits * 0 + 1
    logits = where(mask, logits, FORBIDDEN) if mask else logits
    best, sampled = [], []
    for branch_logits, branch_mask, size in zip(
        logits.split(head.branches), allowed.split(head.branches), head.branches, strict=True
    ):
        best.append(branch_logits.argmax())
        log_probs = (probabilities(branch_logits, branch_mask, size) + 1e-30).op("Log")
        sampled.append(log_probs.op("Multinomial", dtype=np.dtype(np.int64), sample_size=1))
    return concat(best), concat(sampled)


@export_rule(SamplerHead)
def _sampler(
    head: SamplerHead,
    features: Value,
    mask: Value | None,
    terms: Sequence[tuple[PairedMLP, Value, float]] = (),
) -> tuple[GraphAction, GraphAction]:
    """Return the best candidate action and a sampled action of a `SamplerHead`.

    A composed policy passes `terms`: each parent's Q-network, features and weight.
    """
    count, dimensions = head.fixed_noise.shape
    zero = features.slice(0, 1) * 0
    noise = (zero.reshape(-1, 1, 1) + head.fixed_noise).reshape(-1, dimensions)

    def paired(network: PairedMLP, features: Value, vectors: Value, repeats: int = count) -> Value:
        size = len((network.body.layers or [network.head])[0].weight) - dimensions
        repeated = features.reshape(-1, 1, size) + np.zeros((repeats, 1))
        return emit(network.head, emit(network.body, repeated.reshape(-1, size).concat(vectors)))

    terms = [(head.q, features, 1.0)] if head.q else terms
    candidates = paired(head.sampler, features, noise).op("Tanh")
    first, *others = (weight * paired(q, own, candidates) for q, own, weight in terms)
    best = sum(others, first).reshape(-1, count).argmax().astype(np.float32)
    is_best = one_hot(best, [count]).reshape(-1, count, 1)
    mode = (is_best * candidates.reshape(-1, count, dimensions)).sum(1).reshape(-1, dimensions)
    fresh_noise = (zero + np.zeros(dimensions)).op("RandomNormalLike")
    sample = paired(head.sampler, features, fresh_noise, 1).op("Tanh")
    return GraphAction(mode, None), GraphAction(sample, None)
