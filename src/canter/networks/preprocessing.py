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
from canter.networks.inputs import InputSpec

CLIP = 10.0
"""A standardised value is kept within this many deviations of the mean."""

PREVIOUS_ACTION = "previous_action"


class RawLeaf(eqx.Module):
    """A leaf that waits for its encoder. It stays raw until then: as floats, images are large."""

    raw: jax.Array
    moments: RunningMoments | None
    input: InputSpec = static()

    def prepared(self, samples: jax.Array) -> jax.Array:
        """Some of `raw`, along one axis, as `float32[sample, *input.shape]`."""
        return _prepared(self.input, self.moments, samples[None])[0]


class Inputs(NamedTuple):
    """What the networks read, with the leading axes `[time, batch]`."""

    leaves: dict[str, jax.Array]
    """`float32`: vectors and entities in their `InputSpec.shape`, and what encoders have given."""
    unread: dict[str, RawLeaf]
    first: jax.Array
    """Where an episode opens, and memory starts from zero."""


class Preprocessor(eqx.Module):
    """Scales and standardises each leaf, and lays it out as its `InputSpec` says.

    A vector has statistics for each element, an image for each channel, and entities for each
    feature. Stacked frames share theirs.
    """

    moments: dict[str, RunningMoments] = stored("moments")
    plan: tuple[InputSpec, ...] = static()

    def __init__(
        self, plan: tuple[InputSpec, ...], normalizer: Normalizer, *, ignores_constants: bool = True
    ) -> None:
        self.plan = plan
        self.moments = {
            each.name: RunningMoments.empty(
                *_statistics_shape(each), normalizer=normalizer, ignores_constants=ignores_constants
            )
            for each in plan
            if each.normalize
        }

    def __call__(
        self, observation: Observation, previous_action: jax.Array, first: jax.Array
    ) -> Inputs:
        """From `[time, batch, (frame,) *leaf.shape]`. Leaves that are absent stay absent."""
        inputs = Inputs({PREVIOUS_ACTION: previous_action}, {}, first)
        for each in (each for each in self.plan if each.name in observation):
            raw, moments = _relative(each, observation), self.moments.get(each.name)
            if each.encoder:
                inputs.unread[each.name] = RawLeaf(raw, moments, each)
            else:
                inputs.leaves[each.name] = _prepared(each, moments, raw)
        return inputs

    def including(
        self, observation: Observation, present: jax.Array, only: Container[str] | None = None
    ) -> Self:
        """With the statistics updated by the single frames that are `present`, `[time, lane]`."""
        moments = dict(self.moments)
        for each in self.plan:
            if not each.normalize or (only is not None and each.name not in only):
                continue
            frames = _relative(each, observation)[:, :, None]
            values, counts = _scaled(each, frames), present[:, :, None]
            if each.form == "entities":
                counts = counts[..., None] & _is_real(frames)
            elif each.form == "image":
                # Neighbouring pixels say nearly the same, and a rollout has many millions.
                step = max(min(values.shape[3:5]) // 16, 1)
                values = values[:, :, :, ::step, ::step]
                counts = jnp.broadcast_to(counts[..., None, None], values.shape[:-1])
            moments[each.name] = self.moments[each.name].including(values, counts)
        return updated(self, moments=moments)

    def or_else(self, other: Self) -> Self:
        """With the statistics of `other` for each robust leaf that has seen no observation yet."""
        moments = {
            name: select(own.count > 0, own, other.moments[name]) if own.is_robust else own
            for name, own in self.moments.items()
        }
        return updated(self, moments=moments)

    def raw_size(self, observation: Observation, present: jax.Array) -> jax.Array | None:
        """The mean size of the largest Box element that reaches a network unnormalised.

        None if there is no such element. `observation` holds single frames, `[time, lane]`.
        """
        sizes = [
            weighted_mean(jnp.abs(_relative(each, observation)), present).max() / each.scale
            for each in self.plan
            if each.leaf.is_real and each.form != "image" and not each.normalize
        ]
        return jnp.stack(sizes).max() if sizes else None


def _relative(each: InputSpec, observation: Observation) -> jax.Array:
    raw = observation[each.name]
    return raw - observation[each.origin] if each.origin else raw


def _prepared(each: InputSpec, moments: RunningMoments | None, raw: jax.Array) -> jax.Array:
    frames = raw if each.frames > 1 else raw[:, :, None]
    if each.form == "vector" and each.leaf.kind == "discrete":
        values = _one_hot(each.leaf, frames.reshape(*frames.shape[:3], each.leaf.size))
    else:
        values = _scaled(each, frames)
    if moments:
        values = jnp.clip((values - moments.mean) / moments.divisor, -CLIP, CLIP)
    if each.form == "image":
        values = jnp.moveaxis(values, 2, -2)
    elif each.form == "entities":
        values = _tagged(values, _is_real(frames))
    return values.reshape(*raw.shape[:2], *each.shape)


def _statistics_shape(each: InputSpec) -> tuple[int, ...]:
    if each.form == "image":
        return (each.shape[-1] // each.frames,)
    return each.leaf.shape[-1:] if each.form == "entities" else each.leaf.shape


def _scaled(each: InputSpec, frames: jax.Array) -> jax.Array:
    """As floats. An image becomes `[time, batch, frame, height, width, channel]`."""
    values = frames.astype(jnp.float32) / each.scale
    if each.form != "image":
        return values
    if len(each.leaf.shape) == 2:
        return values[..., None]
    if each.channels_first:
        values = jnp.moveaxis(values, -3, -1)
    if len(each.leaf.shape) == 4:  # The environment stacks frames of its own.
        values = jnp.moveaxis(values, 3, -2)
    return values.reshape(*values.shape[:5], -1)


def _is_real(entities: jax.Array) -> jax.Array:
    return (entities != 0).any(-1)


def _tagged(entities: jax.Array, real: jax.Array) -> jax.Array:
    """`[time, batch, frame, row, feature]`, with each row's age and whether it is `real`."""
    frames = entities.shape[2]
    age = np.linspace(1, 0, frames, dtype=np.float32)[:, None]
    tags = [jnp.broadcast_to(age, real.shape)] * (frames > 1) + [real]
    return jnp.concatenate([entities, jnp.stack(tags, -1, dtype=jnp.float32)], axis=-1)


def _one_hot(leaf: Leaf, values: jax.Array) -> jax.Array:
    """From `[..., size]` to `[..., sum(choices)]`."""
    return one_hot(values - leaf.bounds[0].astype(np.int32), leaf.choices)
