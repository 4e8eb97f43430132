"""Operations on pytrees and arrays."""

import jax
import numpy as np
import pytest

from canter.core.trees import concatenated


@pytest.mark.parametrize("width", [3, 2**15])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenation_is_numpys_at_every_size(width, axis):
    rng = np.random.default_rng(0)
    parts = [rng.integers(9, size=(2, width)).astype(kind) for kind in (np.int32, np.float32, bool)]
    found = jax.jit(concatenated, static_argnums=1)(parts, axis)
    assert found.dtype == np.float32
    assert np.array_equal(found, np.concatenate(parts, axis))
