"""Calls actor.cc: a small policy as two plain buffers, which a worker can use without JAX."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.native.library import kernels

ACTIVATIONS = ("tanh", "relu", "elu", "swish", "gelu", "leaky_relu")
"""The activations, in the order of their numbers in actor.cc."""
PADDING = bytes(64)
"""What follows the last weight, because the kernel reads 16 floats at a time."""

_NO_KEY, _SHARED_KEY, _KEY_PER_LANE, _HELD_NOISE = range(4)


@dataclass(frozen=True)
class NativeActor:
    """An `ActingPolicy` without memory, in the form that the kernel reads.

    A lane's action does not depend on which other lanes are in the same call. So lanes can be
    divided among workers, and give the same actions, bit for bit.
    """

    layout: bytes
    """`int32`: the fields of `Layout` in actor.cc, and then the four arrays that follow them."""
    weights: bytes
    """The fields of `Constants`, the floats in the order that `Network` takes them, and PADDING."""
    leaves: tuple[str, ...]
    """The observation leaves, whose values are laid end to end in this order."""
    width: int
    """The length of an action: its continuous dimensions and its branches."""
    holds_noise: bool
    first_lane: int = 0
    """The number of a call's first lane among all lanes, which matters if they share a key."""

    def __call__(
        self,
        observation: Mapping[str, np.ndarray],
        mask: np.ndarray,
        memory: np.ndarray,
        key: np.ndarray | None,
    ) -> np.ndarray:
        """Return the actions, `float32[lane, width]`. The arguments are those of `HostPolicy`."""
        lanes = len(raw := observation[self.leaves[0]])
        if len(self.leaves) > 1:
            columns = [observation[name].reshape(lanes, -1) for name in self.leaves]
            raw = np.concatenate(columns, axis=1, dtype=np.float32, casting="unsafe")
        if key is None:
            kind = _NO_KEY
        else:
            kind = _HELD_NOISE if self.holds_noise else (_SHARED_KEY, _KEY_PER_LANE)[key.ndim - 1]
        # Bytes cost far less to pass than the address of an array.
        actions: Any = (ctypes.c_float * (lanes * self.width))()
        _act()(
            self.layout,
            self.weights,
            raw.astype(np.float32, copy=False).tobytes(),
            mask.tobytes() if mask.size else None,
            None if key is None else key.tobytes(),
            kind,
            self.first_lane,
            lanes,
            actions,
        )
        return np.ndarray((lanes, self.width), np.float32, actions)


@functools.cache
def _act() -> Callable[..., None]:
    library = kernels()
    assert library
    library.canter_act.restype = None
    return library.canter_act
