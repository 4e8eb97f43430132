"""Operations on pytrees and arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.core.trees import all_finite, concatenated, indices_where


@pytest.mark.parametrize("width", [3, 2**15])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenation_is_numpys_at_every_size(width, axis):
    rng = np.random.default_rng(0)
    parts = [rng.integers(9, size=(2, width)).astype(kind) for kind in (np.int32, np.float32, bool)]
    found = jax.jit(concatenated, static_argnums=1)(parts, axis)
    assert found.dtype == np.float32
    assert np.array_equal(found, np.concatenate(parts, axis))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("place", ["scalar", "small", "large"])
def test_a_value_that_is_not_finite_is_found_in_an_array_of_any_size(place, value):
    shapes = {"scalar": (), "small": (3, 2), "large": (70, 70), "empty": (0, 4)}
    tree = {name: np.full(shape, 3e38, np.float32) for name, shape in shapes.items()}
    tree[place].flat[-1] = value
    assert jax.jit(all_finite)([tree, np.arange(3)]) == np.isfinite(value)


@pytest.mark.parametrize("size", [2, 4, 9])
def test_the_indices_of_flags_are_those_of_nonzero(size):
    flags = jnp.array([0, 1, 1, 0, 0, 1, 1], bool)
    assert indices_where(flags, size).tolist() == jnp.nonzero(flags, size=size)[0].tolist()
