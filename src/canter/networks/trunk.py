"""The front of an actor or a critic: encoders, attention and memory, up to the dense layers."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.errors import SettingError, UsageError
from canter.core.tensors import named_leaves, static, stored
from canter.core.trees import merge_leading
from canter.networks.attention import Attention
from canter.networks.encoders import Encoder
from canter.networks.inputs import InputSpec
from canter.networks.kinds import ENCODERS
from canter.networks.layers import Initialiser
from canter.networks.lstm import LSTM
from canter.networks.preprocessing import PREVIOUS_ACTION, Inputs, RawLeaf
from canter.networks.settings import NetworkSettings

_BLOCK_VALUES = 2**18


class Encoders(eqx.Module):
    by_leaf: dict[str, Encoder] = stored("leaf")
    sizes: tuple[tuple[str, int], ...] = static()
    """How many features each gives."""

    def __init__(self, plan: Iterable[InputSpec], rng: Initialiser) -> None:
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


def _encoded(encoder: Encoder, leaf: RawLeaf) -> jax.Array:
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


def _build(each: InputSpec, rng: Initialiser) -> Encoder:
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


def _size(encoder: Encoder, each: InputSpec) -> int:
    batch = jax.ShapeDtypeStruct((2, *each.shape), jnp.float32)
    shape = jax.eval_shape(type(encoder).__call__, encoder, batch).shape
    if len(shape) != 2 or shape[0] != 2:
        raise UsageError(
            f"the {each.encoder} encoder turned {list(batch.shape)} into {list(shape)}. "
            "It should give [batch, features]."
        )
    return shape[1]


class Trunk(eqx.Module):
    """For vectors alone it has no weights, and only joins them.

    The features are the goals, the other vectors and encodings, the summary of the entities, and
    the LSTM's output. The LSTM reads all that comes before it, which also goes past it, so the
    present need not be remembered to be used. A Q-function's action joins after the trunk, so one
    pass over a window serves every action that is scored.
    """

    encoders: Encoders = stored("encoder")
    attention: Attention | None = stored("attention")
    lstm: LSTM | None = stored("lstm")
    vectors: tuple[str, ...] = static()
    goal_size: int = static()
    size: int = static()

    def __init__(
        self,
        plan: Sequence[InputSpec],
        shared: Encoders,
        previous_action: int,
        settings: NetworkSettings,
        rng: Initialiser,
    ) -> None:
        """It reads the leaves in `plan`, which the `shared` encoders have been over already."""
        self.encoders = Encoders((each for each in plan if each.name not in shared.by_leaf), rng)
        encoded = dict(shared.sizes + self.encoders.sizes)
        sizes = {
            each.name: encoded.get(each.name, each.shape[0])
            for each in sorted(plan, key=lambda each: not each.settings.goal)
            if each.form != "entities"
        }
        sizes |= {PREVIOUS_ACTION: previous_action}
        self.vectors = tuple(sizes)
        self.goal_size = sum(sizes[each.name] for each in plan if each.settings.goal)
        size = sum(sizes.values())
        entities = {each.name: each.shape[1] - 1 for each in plan if each.form == "entities"}
        self.attention = Attention(entities, size, settings.attention, rng) if entities else None
        size += settings.attention if entities else 0
        self.lstm = LSTM(size, settings.memory, rng) if settings.memory else None
        self.size = size + settings.memory

    @property
    def memory_size(self) -> int:
        return 2 * self.lstm.units if self.lstm else 0

    def __call__(self, inputs: Inputs, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Features `[time * batch, size]`, and the `memory[batch, memory_size]` after them."""
        leaves = merge_leading(self.encoders(inputs).leaves)
        features = jnp.concatenate([leaves[name] for name in self.vectors], axis=-1)
        if self.attention:
            features = jnp.concatenate([features, self.attention(leaves, features)], axis=-1)
        if self.lstm:
            in_time = features.reshape(*inputs.first.shape, -1)
            outputs, memory = self.lstm(in_time, memory, inputs.first)
            features = jnp.concatenate([features, merge_leading(outputs)], axis=-1)
        return features, memory
