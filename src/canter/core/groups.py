"""The extra tape columns that describe an agent's groupmates, for POCA's centralised critic."""

import jax
import numpy as np

from canter.core.behaviour import Behaviour

SEEN = "group.seen."
"""Followed by a leaf's name: each groupmate's latest observation, `[mate, *leaf.shape]`."""
MEMORY, PRESENT = "group.memory", "group.present"
ACTION = "group.action"
"""The actions that the previous row's groupmates took next, `[mate, continuous + branches]`."""
HAS_LEFT = "group.has_left"
"""True once the agent's own episode is over while its POCA group plays on."""


def group_columns(behaviour: Behaviour, memory: int, mates: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shape and type of each group column, for `mates` groupmates with LSTM size `memory`."""
    column, leaves = jax.ShapeDtypeStruct, behaviour.observation.leaves.items()
    return {SEEN + name: column((mates, *x.shape), x.stored_dtype) for name, x in leaves} | {
        MEMORY: column((mates, memory), np.float32),
        PRESENT: column((mates,), bool),
        ACTION: column((mates, behaviour.codec.width), np.float32),
        HAS_LEFT: column((), bool),
    }
