"""The numeric entries of a step's `info`, which hindsight stores for `compute_reward`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from canter.envs.wrappers.own_reward import OWN_REWARD, VECTOR_REWARD

MAX_VALUES = 256
"""A larger entry is more likely a picture than something that a reward depends on."""


class InfoEntry(NamedTuple):
    """It is stored as float32, and is zero at a step that lacks it."""

    shape: tuple[int, ...]
    kind: str
    """NumPy's letter for the type in which it came."""

    @property
    def jax_type(self) -> type:
        return {"f": float, "b": bool}.get(self.kind, int)

    def restored(self, values: np.ndarray) -> np.ndarray:
        """In that type again, unless later steps gave fractions."""
        if self.kind == "f" or (values % 1).any():
            return values.astype(np.float64)
        return values.astype(bool if self.kind == "b" else np.int64)


InfoLayout = dict[str, InfoEntry]


def layout_of(info: Mapping[Any, Any], named: Iterable[str]) -> InfoLayout:
    """The numeric entries of one step, and a number for each that is `named` and not among them."""
    layout = dict.fromkeys(named, InfoEntry((), "f"))
    for name, value in info.items():
        try:
            array = value if hasattr(value, "dtype") else np.asarray(value)
            kind = np.dtype(array.dtype).kind
        except (ValueError, TypeError):
            continue
        is_named = isinstance(name, str) and name not in ("", OWN_REWARD, VECTOR_REWARD)
        if is_named and kind in "fiub" and 0 < array.size <= MAX_VALUES:
            layout[name] = InfoEntry(tuple(array.shape), kind)
    return dict(sorted(layout.items()))
