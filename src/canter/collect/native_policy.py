"""Packs a small policy into a `NativeActor`, which acts without the overhead of a JAX call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import numpy as np

from canter.core.trees import PyTree, updated
from canter.maths.optimiser import size_of
from canter.native.actor import ACTIVATIONS, PADDING, NativeActor
from canter.native.library import kernels
from canter.networks.body import MLP
from canter.networks.heads import GreedyHead
from canter.networks.inputs import InputSpec
from canter.networks.layers import Dense
from canter.networks.policy import Policy

if TYPE_CHECKING:
    from canter.collect.acting_policy import ActingPolicy

_Source = int | np.ndarray
"""The position of an array among a policy's pytree leaves, or a constant array."""

_MOST_WEIGHTS = 500_000
"""Above this, the arithmetic outweighs a call's overhead, and XLA can use more threads for it."""
_EXACT_IN_FLOAT32 = 2**24


class Packer:
    """Packs the pytree leaves of policies that have one structure and the same shapes.

    A replay learner's policy changes every few steps, so all that it can do once is done here.
    """

    def __init__(self, acting_policy: "ActingPolicy") -> None:
        policy, held_noise = acting_policy.policy, acting_policy.held_noise
        codec, specs, body = policy.behaviour.codec, policy.seen, policy.actor.body
        head: PyTree = policy.actor.head
        assert isinstance(body, MLP)
        columns, self._fixed = _inputs(specs)
        is_greedy = isinstance(head, GreedyHead)
        layout = [
            *(sum(spec.leaf.size for spec in specs), columns.shape[1], len(body.layers)),
            *(ACTIVATIONS.index(body.activation), any(body.norms)),
            is_greedy,
            not is_greedy and head.squashed,
            not is_greedy and isinstance(head.log_std, Dense),
            *(codec.continuous, len(codec.branches), sum(codec.branches)),
            held_noise.longest if held_noise else 0,
            *(len(layer.bias) for layer in body.layers),
            *codec.branches,
        ]
        self._template = NativeActor(
            np.array(layout, np.int32).tobytes() + columns.tobytes(),
            b"",
            tuple(spec.name for spec in specs),
            codec.width,
            holds_noise=held_noise is not None,
        )
        # In this copy, each array is replaced by its position among the pytree leaves.
        structure: PyTree = jax.tree.structure(acting_policy)
        numbered = jax.tree.unflatten(structure, range(structure.num_leaves))
        self._before, self._after = _sources(numbered)
        self._moments = [(x.shape, numbered.policy.preprocessor.moments.get(x.name)) for x in specs]

    def __call__(self, leaves: Sequence[jax.Array]) -> NativeActor:
        """A snapshot of the policy that has these pytree `leaves`."""

        def read(source: _Source) -> np.ndarray:
            array = np.asarray(leaves[source]) if isinstance(source, int) else source
            return array if array.itemsize == 4 else array.astype(np.float32)

        means, divisors = [], []
        for shape, moments in self._moments:
            if moments:
                moments = updated(moments, mean=read(moments.mean), variance=read(moments.variance))
            means.append(moments.mean if moments else np.zeros(shape, np.float32))
            divisors.append(moments.divisor if moments else np.ones(shape, np.float32))
        arrays = *map(read, self._before), self._fixed, *means, *divisors, *map(read, self._after)
        weights = b"".join([*(array.tobytes() for array in arrays), PADDING])
        return replace(self._template, weights=weights)


def _sources(numbered: PyTree) -> tuple[list[_Source], list[_Source]]:
    """Where the kernel's `Constants` come from, and where its layers' weights do."""
    body, head = numbered.policy.actor.body, numbered.policy.actor.head
    held_noise = numbered.held_noise
    is_greedy, zero = isinstance(head, GreedyHead), np.zeros((), np.float32)
    constants = [
        np.array(1 if is_greedy else head.mean_scale, np.float32),
        np.array(np.inf if is_greedy else head.mean_clip or np.inf, np.float32),
        head.noise if is_greedy else zero,
        zero - 1 if numbered.random_share is None else numbered.random_share,
        *((held_noise.strength, held_noise.seed) if held_noise else [zero] * 3),
    ]
    unused = np.zeros(numbered.policy.behaviour.codec.continuous, np.float32)
    layers = [*zip(body.layers, body.norms, strict=True), head.mean, head.logits]
    return constants, jax.tree.leaves([layers, unused if is_greedy else head.log_std])


def can_pack(policy: Policy) -> bool:
    """Whether the policy is built-in dense layers over vectors, and the kernels are there."""
    if not kernels() or policy.head_kind not in ("stochastic", "greedy") or policy.memory.size:
        return False
    if not all(map(_is_plain_vector, policy.seen)) or size_of(policy.actor) > _MOST_WEIGHTS:
        return False
    # A plugin's learner may have replaced any layer, so compare with what the settings build.
    usual = Policy(policy.behaviour, policy.settings, None, policy.head_kind)
    return isinstance(usual.actor.body, MLP) and _outline(policy) == _outline(usual)


def _is_plain_vector(spec: InputSpec) -> bool:
    is_exact = spec.leaf.kind == "box" or max(map(abs, spec.leaf.low)) < _EXACT_IN_FLOAT32
    return spec.form == "vector" and not (spec.encoder or spec.settings.goal) and is_exact


def _outline(policy: Policy) -> tuple[object, list[tuple[int, ...]]]:
    """The classes and static fields of all of the policy's parts, and the shapes of its arrays."""
    leaves, structure = jax.tree.flatten(policy)
    return structure, [leaf.shape for leaf in leaves]


def _inputs(specs: tuple[InputSpec, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Describe how each input of the first layer follows from the leaves' values, laid end to end.

    The first result is `int32[2, input]`: the index of the input's value, and of the value to
    subtract from it, or -1. The second is `float32[3, input]`: the choice that a one-hot input
    stands for, or NaN; the scale to divide by; and the limit to clip at after standardising.
    """
    ends = np.cumsum([spec.leaf.size for spec in specs])
    indices = {x.name: np.arange(ends[n] - x.leaf.size, ends[n]) for n, x in enumerate(specs)}
    parts = []
    for spec in specs:
        leaf, source, choice = spec.leaf, indices[spec.name], np.array(np.nan)
        if leaf.kind == "discrete":
            source = np.repeat(source, leaf.choices)
            choice = np.concatenate(list(map(np.arange, leaf.bounds[0], leaf.bounds[1] + 1)))
        origin = indices[spec.origin] if spec.origin else -1
        limit = spec.clip if spec.normalize else np.inf
        parts.append(np.broadcast_arrays(source, origin, choice, spec.scale, limit))
    table = np.concatenate(parts, axis=1)
    return table[:2].astype(np.int32), table[2:].astype(np.float32)
