"""Values that change over a run. `progress` goes from 0 at its start to 1 at its end."""

from typing import Literal

import jax
import jax.numpy as jnp

Shape = Literal["constant", "linear", "cosine"]
Points = tuple[tuple[float, float], ...]
"""Pairs of a time and a value, in order of time."""


def anneal(
    start: float, end: float | None, shape: Shape, progress: jax.Array | float
) -> jax.Array | float:
    """Return the value at `progress` of a schedule from `start` to `end`.

    If `end` is None or `shape` is "constant", the value is always `start`.
    """
    if end is None or shape == "constant":
        return start
    covered = progress if shape == "linear" else (1 - jnp.cos(jnp.pi * progress)) / 2
    return start + (end - start) * covered


def progress_since(start: float, progress: jax.Array | float) -> jax.Array:
    """Return the progress through the part of the run that begins at `start`. Before it, 0."""
    return jnp.maximum(progress - start, 0) / jnp.where(start < 1, 1 - start, 1)


def interpolate(points: Points, time: jax.Array | float) -> jax.Array:
    """Return the value at `time` on straight lines between `points`, which go on level outside."""
    times, values = jnp.array(points, jnp.float32).T
    return jnp.interp(time, times, values)
