"""Random shifts of replayed images (Kostrikov et al. 2021), against overfitting."""

import functools

import jax
import jax.numpy as jnp

from canter.core.records import Rows
from canter.core.trees import updated
from canter.networks.inputs import InputSpec
from canter.networks.policy import Policy


def with_shifted_images(rows: Rows, policy: Policy, most: int, key: jax.Array) -> Rows:
    """Return `[time, batch]` rows with each image shifted by up to `most` pixels along each side.

    Edge pixels fill the gap. Each row has a shift of its own, which its stacked frames share. With
    an LSTM all rows of a window share one, since the LSTM would take a change for motion.
    """
    observation, (ticks, windows) = dict(rows.policy_input.observation), rows.first.shape
    specs = [spec for spec in policy.preprocessor.plan if spec.form == "image"]
    shape = (1 if policy.settings.has_memory else ticks, windows, 2)
    for spec, own_key in zip(specs, jax.random.split(key, len(specs)), strict=True):
        shifts = jax.random.randint(own_key, shape, -most, most + 1)
        shift = jax.vmap(jax.vmap(functools.partial(_shifted, spec)))
        shifts = jnp.broadcast_to(shifts, (ticks, windows, 2))
        observation[spec.name] = shift(observation[spec.name], shifts)
    return updated(rows, policy_input=updated(rows.policy_input, observation=observation))


def _shifted(spec: InputSpec, image: jax.Array, shift: jax.Array) -> jax.Array:
    """Move one row's `image` by `shift[2]` pixels. On a CPU, padding and cropping is far slower."""
    for axis, pixels in zip(spec.side_axes, shift, strict=True):
        image = jnp.take(image, jnp.arange(image.shape[axis]) + pixels, axis, mode="clip")
    return image
