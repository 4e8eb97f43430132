"""Muon (Jordan et al. 2024): momentum whose step is made orthogonal, one weight matrix at a time.

A weight matrix's gradient is dominated by a few directions. Muon gives every direction about the
same step, so a small network learns more from each batch than it does with Adam.
"""

import math
from collections.abc import Collection
from typing import Literal

import jax
import jax.numpy as jnp

from canter.core.tensors import named_leaves, static
from canter.core.trees import PyTree, concatenated
from canter.maths.optimiser import MOMENTUM, Adam

_STEP_SIZE = 0.2
"""The root mean square of a step at a learning rate of 1. Adam's is about the same, so the two can
share a learning rate (Liu et al. 2025, arXiv 2502.16982)."""
_WEIGHT_DECAY = 0.1
"""Muon's steps never shrink, so without a decay the weights would grow without limit."""
_NEWTON_SCHULZ = ((4.0848, -6.8946, 2.9270), (3.7418, -5.5913, 2.3037), (2.8366, -3.0525, 1.2012))
"""Each iteration's coefficients. Five iterations are usual, but cost more than the gradient."""


def orthogonalised(matrix: jax.Array) -> jax.Array:
    """Return `matrix` with its singular values moved close to 1, except those that are tiny."""
    if matrix.shape[0] > matrix.shape[1]:  # The square matrix below is then the smaller one.
        return orthogonalised(matrix.T).T
    matrix /= jnp.maximum(jnp.linalg.norm(matrix), 1e-18)
    for linear, cubic, quintic in _NEWTON_SCHULZ:
        square = matrix @ matrix.T
        matrix = linear * matrix + (cubic * square + quintic * square @ square) @ matrix
    return matrix


class Muon(Adam):
    """Steps some matrices by Muon, and all other weights by Adam. It stores the same as `Adam`."""

    matrices: frozenset[str] = static()
    """The stored names of the weights that Muon steps. A filter is a column of its matrix."""

    def __init__(self, weights: PyTree, matrices: Collection[str], max_norm: float | None) -> None:
        super().__init__(weights, max_norm)
        self.matrices = frozenset(matrices)

    def _reshaped(self, direction: jax.Array, gradient: jax.Array, weights: PyTree) -> jax.Array:
        nesterov = MOMENTUM * self.first_moment + (1 - MOMENTUM) * gradient
        parts, start = [], 0
        for name, leaf in sorted(named_leaves(weights).items()):
            own, start = slice(start, start + leaf.size), start + leaf.size
            if name in self.matrices:
                step = orthogonalised(nesterov[own].reshape(-1, leaf.shape[-1]))
                step *= _STEP_SIZE * math.sqrt(max(step.shape))
                parts.append(step.ravel() + _WEIGHT_DECAY * leaf.ravel())
            else:
                parts.append(direction[own])
        return concatenated(parts)


def new_optimiser(
    kind: Literal["adam", "muon"], weights: PyTree, max_norm: float | None, hidden: set[str]
) -> Adam:
    """An optimiser for `weights`. Muon steps the matrices of the modules that `hidden` names."""
    if kind == "adam":
        return Adam(weights, max_norm)
    leaves = named_leaves(weights).items()
    matrices = [name for name, x in leaves if x.ndim > 1 and hidden.intersection(name.split("."))]
    return Muon(weights, matrices, max_norm)
