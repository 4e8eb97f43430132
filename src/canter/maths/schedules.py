"""Values that change over a run. `progress` goes from 0 at its start to 1 at its end."""

from typing import Literal

import jax
import jax.numpy as jnp

Shape = Literal["constant", "linear", "cosine"]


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
