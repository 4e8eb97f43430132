"""Muon's orthogonal steps."""

import jax
import numpy as np
import pytest
from pytest import approx

from canter.maths.muon import Muon, orthogonalised
from canter.maths.optimiser import Adam


@pytest.mark.parametrize("is_wide", [True, False])
def test_singular_values_move_towards_one_and_keep_their_directions(is_wide):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.standard_normal((size, 4)))[0] for size in (4, 9))
    left, right = (left, right) if is_wide else (right, left)
    result = orthogonalised(np.float32(left * [1000, 300, 100, 30] @ right.T))
    values = left.T @ result @ right
    assert values == approx(np.diag(np.diag(values)), abs=1e-3)
    assert np.diag(values) == approx(np.ones(4), abs=0.45)


def test_a_gradient_of_zero_gives_no_step():
    assert not orthogonalised(np.zeros((3, 3), "f")).any()


def test_only_the_named_matrices_differ_from_adam():
    weights = {name: np.zeros((2, 2), "f") for name in ("hidden", "output")}
    gradient = dict.fromkeys(weights, np.float32([[3, 2], [2, 3]]))
    muon, adam = (
        jax.jit(type(each).step)(each, weights, gradient, 1.0)[0]
        for each in (Muon(weights, ["hidden"], None), Adam(weights))
    )
    assert muon["output"] == approx(adam["output"])
    # Adam steps every weight alike. The nearest orthogonal matrix to the gradient is the identity.
    assert muon["hidden"] == approx(-0.2 * np.sqrt(2) * np.eye(2), abs=0.1)
