"""The front of an actor or a critic: encoders, attention and memory, up to the dense layers."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.errors import SettingError, UsageError
from canter.core.tensors import static, stored
from canter.core.trees import PyTree, merge_leading
from canter.native import convolution as native
from canter.networks.attention import Attention
from canter.networks.encoders import (
    ConvEncoder,
    Encoder,
    Match3,
    Nature,
    NatureReLU,
    ResNet,
    Simple,
    WithDense,
)
from canter.networks.inputs import InputSpec
from canter.networks.kinds import ENCODERS
from canter.networks.layers import Dense, Initialiser, check_float32
from canter.networks.lstm import LSTM
from canter.networks.preprocessing import PREVIOUS_ACTION, Inputs, RawLeaf
from canter.networks.settings import NetworkSettings

_BLOCK_VALUES = 2**18
_NATIVE_ENCODERS = (Simple, Nature, NatureReLU, Match3, ResNet)


class Encoders(eqx.Module):
    """An encoder for each observation leaf that needs one, such as an image."""

    by_leaf: dict[str, Encoder] = stored("leaf")
    sizes: tuple[tuple[str, int], ...] = static()
    """The name of each encoded leaf, with the number of features that its encoder gives."""

    def __init__(self, plan: Iterable[InputSpec], rng: Initialiser) -> None:
        plan = [spec for spec in plan if spec.encoder]
        self.by_leaf = {spec.name: _build(spec, rng) for spec in plan}
        self.sizes = tuple((spec.name, _size(self.by_leaf[spec.name], spec)) for spec in plan)

    def __call__(self, inputs: Inputs) -> Inputs:
        """Return `inputs` with each encoder's features `[time, batch, size]` added to `leaves`."""
        leaves = dict(inputs.leaves)
        for name, size in self.sizes:
            features = _encoded(self.by_leaf[name], inputs.unencoded[name])
            leaves[name] = features.reshape(*inputs.first.shape, size)
        return inputs._replace(leaves=leaves)


def _encoded(encoder: Encoder, leaf: RawLeaf) -> jax.Array:
    """Preprocess and encode a raw leaf, giving `[time * batch, features]`.

    On a CPU the samples go through in blocks that fit the cache, and only the results of products
    and convolutions are kept for the gradient. Recomputing the other activations is quicker than
    fetching them from memory. An encoder that is all native kernels has no other activations.
    """
    if isinstance(encoder, WithDense):  # A dense layer is quickest on the whole batch at once.
        return encoder.finished(_encoded(encoder.encoder, leaf))
    is_native = type(encoder) in _NATIVE_ENCODERS and native.is_available()
    read: PyTree = leaf.as_bytes if is_native and leaf.raw.dtype == jnp.uint8 else leaf.prepared

    def encode(samples: jax.Array) -> jax.Array:
        return encoder(read(samples))

    samples = merge_leading(leaf.raw)
    count, most = len(samples), max(_BLOCK_VALUES // math.prod(leaf.spec.shape), 1)
    is_all_native = is_native and isinstance(encoder, ConvEncoder)
    if count <= most or is_all_native or jax.default_backend() != "cpu":
        return encode(samples)
    # The largest power of two, because it divides most batches.
    size = 1 << (most.bit_length() - 1)
    padded = jnp.pad(samples, [(0, -count % size)] + [(0, 0)] * (samples.ndim - 1))
    checkpointed = jax.checkpoint(encode, policy=_is_product, prevent_cse=False)
    return merge_leading(jax.lax.map(checkpointed, padded.reshape(-1, size, *samples.shape[1:])))[
        :count
    ]


def _is_product(primitive: PyTree, *_: object, **__: object) -> bool:
    return primitive.name in ("dot_general", "conv_general_dilated", native.TARGET)


def _build(spec: InputSpec, rng: Initialiser) -> Encoder:
    kind = ENCODERS[str(spec.encoder)]
    try:
        inspect.signature(kind.__init__).bind(None, spec.shape, rng, **spec.settings.options)
    except TypeError as error:
        problem = f"the options of {spec.name} do not fit the {spec.encoder} encoder: {error}."
        raise SettingError("network.inputs", problem) from None
    build: Callable[..., Encoder] = kind
    encoder = build(spec.shape, rng, **spec.settings.options)
    check_float32(encoder, f"the {spec.encoder} encoder")
    if not spec.features:
        return encoder
    return WithDense(encoder, Dense(_size(encoder, spec), spec.features, rng, math.sqrt(2)))


def _size(encoder: Encoder, spec: InputSpec) -> int:
    batch = jax.ShapeDtypeStruct((2, *spec.shape), jnp.float32)
    shape = jax.eval_shape(type(encoder).__call__, encoder, batch).shape
    if len(shape) != 2 or shape[0] != 2:
        raise UsageError(
            f"the {spec.encoder} encoder turned {list(batch.shape)} into {list(shape)}. "
            "It should give [batch, features]."
        )
    return shape[1]


class Trunk(eqx.Module):
    """Turns preprocessed inputs into one feature vector, for an actor's or a critic's MLP.

    The features are, in order: the goals, the other vectors and encodings, the attention's summary
    of the entities, and the LSTM's output. With vector inputs alone, a trunk has no weights and
    only concatenates.

    The LSTM reads all the other features, and they also bypass the LSTM, so the current observation
    need not be remembered to be used. A Q-function's action joins after the trunk, so one pass over
    a window serves every action that is scored.
    """

    encoders: Encoders = stored("encoder")
    attention: Attention | None = stored("attention")
    lstm: LSTM | None = stored("lstm")
    vectors: tuple[str, ...] = static()
    """The names of the leaves that are concatenated, in order."""
    goal_size: int = static()
    """How many of the leading features are goals."""
    size: int = static()

    def __init__(
        self,
        plan: Sequence[InputSpec],
        shared: Encoders,
        previous_action: int,
        settings: NetworkSettings,
        rng: Initialiser,
    ) -> None:
        """Build a trunk for the leaves in `plan`, with its own encoders where `shared` has none.

        `previous_action` is the width of the previous action as an input, or zero.
        """
        self.encoders = Encoders((spec for spec in plan if spec.name not in shared.by_leaf), rng)
        encoded = dict(shared.sizes + self.encoders.sizes)
        sizes = {
            spec.name: encoded.get(spec.name, spec.shape[0])
            for spec in sorted(plan, key=lambda spec: not spec.settings.goal)
            if spec.form != "entities"
        }
        sizes |= {PREVIOUS_ACTION: previous_action}
        self.vectors = tuple(sizes)
        self.goal_size = sum(sizes[spec.name] for spec in plan if spec.settings.goal)
        size = sum(sizes.values())
        entities = {spec.name: spec.shape[1] - 1 for spec in plan if spec.form == "entities"}
        self.attention = Attention(entities, size, settings.attention, rng) if entities else None
        size += settings.attention if entities else 0
        self.lstm = LSTM(size, settings.memory, rng) if settings.memory else None
        self.size = size + settings.memory

    @property
    def memory_size(self) -> int:
        """The width of the LSTM's state, or zero without an LSTM."""
        return 2 * self.lstm.units if self.lstm else 0

    def __call__(self, inputs: Inputs, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the features `[time * batch, size]`, and the LSTM's state after the last step.

        `memory[batch, memory_size]` is the LSTM's state before the first step.
        """
        leaves = merge_leading(self.encoders(inputs).leaves)
        features = jnp.concatenate([leaves[name] for name in self.vectors], axis=-1)
        if self.attention:
            features = jnp.concatenate([features, self.attention(leaves, features)], axis=-1)
        if self.lstm:
            sequences = features.reshape(*inputs.first.shape, -1)
            outputs, memory = self.lstm(sequences, memory, inputs.first)
            features = jnp.concatenate([features, merge_leading(outputs)], axis=-1)
        return features, memory
