"""The numeric values in a step's `info`, which hindsight stores for `compute_reward`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from canter.envs.aliases import Info
from canter.envs.wrappers.own_reward import OWN_REWARD, VECTOR_REWARD

MAX_VALUES = 256
"""The largest `info` array that is stored. A larger one is probably a picture, not a reward's
input."""


class InfoEntry(NamedTuple):
    """The shape and type of one numeric key of `info`. It is stored as float32, or 0 if absent."""

    shape: tuple[int, ...]
    kind: str
    """NumPy's letter for the entry's original type: "f", "i", "u" or "b"."""

    @property
    def jax_type(self) -> type:
        """The Python type to which compiled code casts the stored values."""
        return {"f": float, "b": bool}.get(self.kind, int)

    def restored(self, values: np.ndarray) -> np.ndarray:
        """Cast stored float32 `values` back to float64, int64 or bool, according to `kind`.

        If any value is fractional, the result is float64 whatever `kind` says.
        """
        if self.kind == "f" or (values % 1).any():
            return values.astype(np.float64)
        return values.astype(bool if self.kind == "b" else np.int64)


InfoLayout = dict[str, InfoEntry]


def layout_of(info: Info, named: Iterable[str]) -> InfoLayout:
    """Return an `InfoEntry` for each numeric key of `info`, sorted by key.

    A key in `named` that `info` lacks is included as a float scalar.
    """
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
