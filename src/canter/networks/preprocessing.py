"""From raw observations to a network's inputs. Nothing here is learned by gradient."""

from collections.abc import Container
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.devices import weighted_mean
from canter.core.records import Observation
from canter.core.spaces import Leaf
from canter.core.tensors import static, stored
from canter.core.trees import select, updated
from canter.maths.distributions import one_hot
from canter.maths.moments import Normalizer, RunningMoments
from canter.native.convolution import ByteImages
from canter.networks.inputs import InputSpec

_BACKGROUND_FRAMES = 64
"""About how many of a rollout's frames update the background. Successive frames hardly differ."""

PREVIOUS_ACTION = "previous_action"
"""The key of the previous action in `Inputs.leaves`."""


class RawLeaf(eqx.Module):
    """An observation leaf that is preprocessed only when its encoder reads it.

    Images would take four times the memory as floats, so they stay bytes until then.
    """

    raw: jax.Array
    moments: RunningMoments | None
    spec: InputSpec = static()

    def prepared(self, samples: jax.Array) -> jax.Array:
        """Preprocess some `samples` of `raw`, giving `float32[sample, *spec.shape]`."""
        return _prepared(self.spec, self.moments, samples[None])[0]

    def as_bytes(self, samples: jax.Array) -> ByteImages:
        """Like `prepared`, for an image of bytes, in the form that the native convolution reads."""
        spec, (height, width, channels) = self.spec, self.spec.shape
        is_planar = spec.channels_first or len(spec.leaf.shape) == 2
        inner = 1 if is_planar else spec.leaf.shape[-1]
        values = samples.reshape(len(samples), -1, height, width, inner)
        if not self.moments:
            return ByteImages(values, 0.0, 1 / spec.scale, np.inf)

        def of_all_frames(statistic: jax.Array) -> jax.Array:
            own = jnp.broadcast_to(statistic, (*statistic.shape[:-1], channels // spec.frames))
            return jnp.tile(own, spec.frames) * spec.scale

        centres, divisors = map(of_all_frames, (self.moments.mean, self.moments.divisor))
        return ByteImages(values, centres, 1 / divisors, spec.clip)


class Inputs(NamedTuple):
    """The preprocessed observations of a window, as trunks read them, each `[time, batch, ...]`."""

    leaves: dict[str, jax.Array]
    """By name, as float32: vectors and entities, the previous action, and encoders' features."""
    unencoded: dict[str, RawLeaf]
    """By name, the leaves that need an encoder."""
    first: jax.Array
    """True where an episode starts, so that an LSTM's state goes back to zero."""


class Preprocessor(eqx.Module):
    """Scales and standardises each observation leaf, and lays it out as its `InputSpec` says.

    A vector has running statistics for each element, an image for each channel, and entities for
    each feature. With `subtracts_background`, an image has a mean for each pixel, and a single
    deviation. The stacked frames of a leaf share one set of statistics, unless its settings say
    `per_frame`.
    """

    moments: dict[str, RunningMoments] = stored("moments")
    plan: tuple[InputSpec, ...] = static()

    def __init__(
        self, plan: tuple[InputSpec, ...], normalizer: Normalizer, *, ignores_constants: bool = True
    ) -> None:
        def empty(spec: InputSpec) -> RunningMoments:
            moments = RunningMoments.empty(
                *_statistics_shape(spec), normalizer=normalizer, ignores_constants=ignores_constants
            )
            return moments.pooled() if spec.subtracts_background else moments

        self.plan = plan
        self.moments = {spec.name: empty(spec) for spec in plan if spec.normalize}

    def __call__(
        self, observation: Observation, previous_action: jax.Array, first: jax.Array
    ) -> Inputs:
        """Preprocess raw leaves, each `[time, batch, (frame,) *leaf.shape]`.

        A leaf that `observation` lacks is left out of the result.
        """
        inputs = Inputs({PREVIOUS_ACTION: previous_action}, {}, first)
        for spec in (spec for spec in self.plan if spec.name in observation):
            raw, moments = _relative(spec, observation), self.moments.get(spec.name)
            if spec.encoder:
                inputs.unencoded[spec.name] = RawLeaf(raw, moments, spec)
            else:
                inputs.leaves[spec.name] = _prepared(spec, moments, raw)
        return inputs

    def including(
        self, observation: Observation, present: jax.Array, only: Container[str] | None = None
    ) -> Self:
        """A copy whose statistics also cover the observations where `present[time, lane]` is set.

        `observation` holds single frames. If `only` is given, only the leaves named in it are
        updated.
        """
        moments = dict(self.moments)
        for spec in self.plan:
            if not spec.normalize or (only is not None and spec.name not in only):
                continue
            frames = _relative(spec, observation)[:, :, None]
            values, is_counted = _scaled(spec, frames), present[:, :, None]
            if spec.form == "entities":
                is_counted = is_counted[..., None] & _is_real(frames)
            elif has_moments_per_frame(spec):
                values = jnp.repeat(values[:, :, None], spec.frames, axis=3)
            elif spec.subtracts_background:
                step = max(present.size // _BACKGROUND_FRAMES, 1)
                values, is_counted = values[::step], is_counted[::step]
            elif spec.form == "image":
                # Subsample the pixels: neighbours are nearly equal, and a rollout has many
                # millions.
                step = max(min(values.shape[3:5]) // 16, 1)
                values = values[:, :, :, ::step, ::step]
                is_counted = jnp.broadcast_to(is_counted[..., None, None], values.shape[:-1])
            moments[spec.name] = self.moments[spec.name].including(values, is_counted)
        return updated(self, moments=moments)

    def or_else(self, other: Self) -> Self:
        """Return a copy that takes `other`'s statistics for each leaf that has seen no data.

        Only robust statistics are replaced. Plain ones are always kept.
        """
        moments = {
            name: select(own.count > 0, own, other.moments[name]) if own.is_robust else own
            for name, own in self.moments.items()
        }
        return updated(self, moments=moments)

    def raw_size(self, observation: Observation, present: jax.Array) -> jax.Array | None:
        """Return the largest mean magnitude of any real element that is not normalised.

        Images are left out. Returns None if there is no such element. `observation` holds single
        frames, `[time, lane]`.
        """
        sizes = [
            weighted_mean(jnp.abs(_relative(spec, observation)), present).max() / spec.scale
            for spec in self.plan
            if spec.leaf.is_real and spec.form != "image" and not spec.normalize
        ]
        return jnp.stack(sizes).max() if sizes else None


def _relative(spec: InputSpec, observation: Observation) -> jax.Array:
    raw = observation[spec.name]
    return raw - observation[spec.origin] if spec.origin else raw


def _prepared(spec: InputSpec, moments: RunningMoments | None, raw: jax.Array) -> jax.Array:
    frames = raw if spec.frames > 1 else raw[:, :, None]
    if spec.form == "vector" and spec.leaf.kind == "discrete":
        values = _one_hot(spec.leaf, frames.reshape(*frames.shape[:3], spec.leaf.size))
    else:
        values = _scaled(spec, frames)
    if moments:
        values = jnp.clip((values - moments.mean) / moments.divisor, -spec.clip, spec.clip)
    if spec.form == "image":
        values = jnp.moveaxis(values, 2, -2)
    elif spec.form == "entities":
        values = _tagged(values, _is_real(frames))
    return values.reshape(*raw.shape[:2], *spec.shape)


def has_moments_per_frame(spec: InputSpec) -> bool:
    """Whether the leaf's statistics are `[frame, *leaf.shape]`."""
    return spec.settings.per_frame and spec.form == "vector" and spec.frames > 1


def _statistics_shape(spec: InputSpec) -> tuple[int, ...]:
    if has_moments_per_frame(spec):
        return spec.frames, *spec.leaf.shape
    if spec.form == "image":
        height, width, channels = spec.shape
        return (height, width) * spec.subtracts_background + (channels // spec.frames,)
    return spec.leaf.shape[-1:] if spec.form == "entities" else spec.leaf.shape


def _scaled(spec: InputSpec, frames: jax.Array) -> jax.Array:
    """`frames` as scaled floats. Images become `[time, batch, frame, height, width, channel]`."""
    values = frames.astype(jnp.float32) / spec.scale
    if spec.form != "image":
        return values
    if len(spec.leaf.shape) == 2:
        return values[..., None]
    if spec.channels_first:
        values = jnp.moveaxis(values, -3, -1)
    if len(spec.leaf.shape) == 4:  # The environment stacks frames of its own.
        values = jnp.moveaxis(values, 3, -2)
    return values.reshape(*values.shape[:5], -1)


def _is_real(entities: jax.Array) -> jax.Array:
    return (entities != 0).any(-1)


def _tagged(entities: jax.Array, real: jax.Array) -> jax.Array:
    """Append to `entities[time, batch, frame, row, feature]` the frame's age and a `real` flag."""
    frames = entities.shape[2]
    age = np.linspace(1, 0, frames, dtype=np.float32)[:, None]
    tags = [jnp.broadcast_to(age, real.shape)] * (frames > 1) + [real]
    return jnp.concatenate([entities, jnp.stack(tags, -1, dtype=jnp.float32)], axis=-1)


def _one_hot(leaf: Leaf, values: jax.Array) -> jax.Array:
    """One-hot encode a discrete leaf's `values[..., size]` as `[..., sum(choices)]`."""
    return one_hot(values - leaf.bounds[0].astype(np.int32), leaf.choices)
