"""A network's encoders: one for each leaf that needs one."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.errors import SettingError, UsageError
from canter.core.tensors import named_leaves, static, stored
from canter.core.trees import merge_leading
from canter.networks.encoder import Encoder
from canter.networks.inputs import Input
from canter.networks.kinds import ENCODERS
from canter.networks.layers import Initialiser
from canter.networks.preprocessing import Inputs, Unread

_BLOCK_VALUES = 2**18


class Encoders(eqx.Module):
    by_leaf: dict[str, Encoder] = stored("leaf")
    sizes: tuple[tuple[str, int], ...] = static()
    """How many features each gives."""

    def __init__(self, plan: Iterable[Input], rng: Initialiser) -> None:
        plan = [each for each in plan if each.encoder]
        self.by_leaf = {each.name: _build(each, rng) for each in plan}
        self.sizes = tuple((each.name, _size(self.by_leaf[each.name], each)) for each in plan)

    def __call__(self, inputs: Inputs) -> Inputs:
        """With the features of the leaves that these encoders read."""
        leaves = dict(inputs.leaves)
        for name, size in self.sizes:
            features = _encoded(self.by_leaf[name], inputs.unread[name])
            leaves[name] = features.reshape(*inputs.first.shape, size)
        return inputs._replace(leaves=leaves)


def _encoded(encoder: Encoder, leaf: Unread) -> jax.Array:
    """`[time * batch, features]`.

    A CPU takes the samples in blocks that fit its cache, and for the gradient it keeps only the
    results of matrix products. Working the rest out again is quicker than fetching it from memory.
    """

    def encode(samples: jax.Array) -> jax.Array:
        return encoder(leaf.prepared(samples))

    samples = merge_leading(leaf.raw)
    count, most = len(samples), max(_BLOCK_VALUES // math.prod(leaf.input.shape), 1)
    if count <= most or jax.default_backend() != "cpu":
        return encode(samples)
    # The largest power of two, because it divides most batches.
    size = 1 << (most.bit_length() - 1)
    padded = jnp.pad(samples, [(0, -count % size)] + [(0, 0)] * (samples.ndim - 1))
    lean = jax.checkpoint(encode, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)
    return merge_leading(jax.lax.map(lean, padded.reshape(-1, size, *samples.shape[1:])))[:count]


def _build(each: Input, rng: Initialiser) -> Encoder:
    kind: Any = ENCODERS[str(each.encoder)]
    try:
        inspect.signature(kind.__init__).bind(None, each.shape, rng, **each.settings.options)
    except TypeError as error:
        problem = f"the options of {each.name} do not fit the {each.encoder} encoder: {error}."
        raise SettingError("network.inputs", problem) from None
    encoder = kind(each.shape, rng, **each.settings.options)
    for name, leaf in named_leaves(encoder).items():
        if getattr(leaf, "dtype", None) != jnp.float32:
            raise UsageError(
                f"the {each.encoder} encoder's field {name} is not a float32 array. "
                "Make it one, or declare it with `static()`."
            )
    return encoder


def _size(encoder: Encoder, each: Input) -> int:
    batch = jax.ShapeDtypeStruct((2, *each.shape), jnp.float32)
    shape = jax.eval_shape(type(encoder).__call__, encoder, batch).shape
    if len(shape) != 2 or shape[0] != 2:
        raise UsageError(
            f"the {each.encoder} encoder turned {list(batch.shape)} into {list(shape)}. "
            "It should give [batch, features]."
        )
    return shape[1]
