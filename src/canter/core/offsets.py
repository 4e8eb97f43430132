"""Offsets for observations that lie too far from zero for float32, in which Canter learns.

At 1e8, neighbouring float32 values are 8 apart, so a float64 reading that moves by 1 there would
look constant. Such an element gets an offset, which is subtracted while the reading is float64.
"""

from collections.abc import Mapping

import numpy as np

from canter.core.goals import ACHIEVED, DESIRED
from canter.core.spaces import Offsets, Space

_LARGE = 1e6
"""An element of at least this magnitude gets an offset even if it has not been seen to vary."""
NARROW = 1e-5
"""Float32 is too coarse for an element whose range is below this fraction of its magnitude."""


def is_wide(dtype: np.dtype) -> bool:
    """Whether `dtype` can hold numbers that float32 cannot."""
    return dtype.kind in "fiuO" and dtype.itemsize >= 4 and dtype != np.float32


def offsets_for(space: Space, samples: Mapping[str, np.ndarray]) -> Offsets:
    """Choose an offset for each leaf that needs one, from raw `samples[sample, *leaf.shape]`."""
    offsets = {}
    for name, leaf in space.leaves.items():
        if leaf.is_real and not leaf.ragged and is_wide(samples[name].dtype):
            values = samples[name].astype(np.float64).reshape(len(samples[name]), leaf.size)
            size, spread = np.abs(values[0]), np.ptp(values, axis=0)
            is_far = (spread < NARROW * size) & ((spread > 0) | (size >= _LARGE))
            if is_far.any():
                # A float32 offset can also be subtracted exactly by a model with float32 inputs.
                offsets[name] = tuple(np.where(is_far, values[0].astype("f"), 0).tolist())
    return _with_goals_alike(space, offsets)


def _with_goals_alike(space: Space, offsets: Offsets) -> Offsets:
    """Give achieved and desired goals the same offset, since hindsight swaps one for the other."""
    achieved, desired = (f"{space.name}.{key}" for key in (ACHIEVED, DESIRED))
    for name in (name for name in space.leaves if name.startswith(achieved)):
        twin = desired + name.removeprefix(achieved)
        if twin in space.leaves and (offset := offsets.get(name) or offsets.get(twin)):
            offsets[name] = offsets[twin] = offset
    return offsets
