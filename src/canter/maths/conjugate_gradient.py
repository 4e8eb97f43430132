"""Solving a linear system whose matrix is known only by its products."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

_TOLERANCE = 1e-10
"""Of the squared residual, against that at the start."""


def conjugate_gradient(
    multiply: Callable[[jax.Array], jax.Array], target: jax.Array, steps: int
) -> tuple[jax.Array, jax.Array]:
    """An `x` with `multiply(x)` near `target`, for a symmetric matrix that is not negative.

    Also gives `x @ multiply(x)`, which comes free. Unlike JAX's own solver it stops, with the
    solution so far, at a direction that has no curvature.
    """

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, solution, residual, direction, error = carry
        product = multiply(direction)
        curvature = direction @ product
        rate = jnp.where(curvature > 0, error / curvature, 0)
        solution, residual = solution + rate * direction, residual - rate * product
        remaining = residual @ residual
        direction = residual + remaining / error * direction
        return jnp.where(curvature > 0, count + 1, steps), solution, residual, direction, remaining

    initial = target @ target
    _, solution, residual, _, _ = jax.lax.while_loop(
        lambda carry: (carry[0] < steps) & (carry[-1] > _TOLERANCE * initial),
        advance,
        (0, jnp.zeros_like(target), target, target, initial),
    )
    return solution, solution @ (target - residual)
