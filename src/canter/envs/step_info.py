"""The numeric entries of a step's `info`, which hindsight stores for `compute_reward`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from canter.envs.aliases import Info
from canter.envs.wrappers.own_reward import OWN_REWARD, VECTOR_REWARD

MAX_VALUES = 256
"""A larger entry is more likely a picture than something that a reward depends on."""


class InfoEntry(NamedTuple):
    """One numeric entry of `info`. It is stored as float32, and as zero if a step lacks it."""

    shape: tuple[int, ...]
    kind: str
    """NumPy's letter for the entry's original type: "f", "i", "u" or "b"."""

    @property
    def jax_type(self) -> type:
        """The Python type to which compiled code casts the stored values."""
        return {"f": float, "b": bool}.get(self.kind, int)

    def restored(self, values: np.ndarray) -> np.ndarray:
        """Stored `values` in their original kind of type, or as floats if any is a fraction."""
        if self.kind == "f" or (values % 1).any():
            return values.astype(np.float64)
        return values.astype(bool if self.kind == "b" else np.int64)


InfoLayout = dict[str, InfoEntry]


def layout_of(info: Info, named: Iterable[str]) -> InfoLayout:
    """The numeric entries of one `info`, plus a float for each `named` entry that it lacks."""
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
