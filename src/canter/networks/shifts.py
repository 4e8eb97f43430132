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
        corners = jax.random.randint(own_key, shape, 0, 2 * most + 1)
        shift = jax.vmap(jax.vmap(functools.partial(_shifted, spec, most)))
        corners = jnp.broadcast_to(corners, (ticks, windows, 2))
        observation[spec.name] = shift(observation[spec.name], corners)
    return updated(rows, policy_input=updated(rows.policy_input, observation=observation))


def _shifted(spec: InputSpec, most: int, image: jax.Array, corner: jax.Array) -> jax.Array:
    """Pad one row's `image` by `most`, and crop it to its own size from the `corner[2]`."""
    margins, starts = [(0, 0)] * image.ndim, [jnp.int32(0)] * image.ndim
    for axis, start in zip(spec.side_axes, corner, strict=True):
        margins[axis], starts[axis] = (most, most), start
    return jax.lax.dynamic_slice(jnp.pad(image, margins, "edge"), starts, image.shape)
