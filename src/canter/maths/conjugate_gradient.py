"""The conjugate gradient method, for a linear system whose matrix is known only by its products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

_Carry = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]

_TOLERANCE = 1e-10
"""The solver stops once the squared residual is this share of its initial value."""


def conjugate_gradient(
    multiply: Callable[[jax.Array], jax.Array], target: jax.Array, steps: int
) -> tuple[jax.Array, jax.Array]:
    """Solve `multiply(x) = target` approximately, for a positive semi-definite matrix.

    Returns `x` after at most `steps` iterations, and `x @ multiply(x)`, which costs no further
    product. Unlike JAX's own solver, this one returns the solution so far when it meets a direction
    with no curvature.
    """

    def advance(carry: _Carry) -> _Carry:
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
        (jnp.asarray(0), jnp.zeros_like(target), target, target, initial),
    )
    return solution, solution @ (target - residual)
