"""The columns in which a row holds its agent's groupmates, for a centralised critic."""

from typing import Any

import jax
import numpy as np

from canter.core.behaviour import Behaviour

SEEN = "group.seen."
"""Before the name of each leaf: `[mate, *leaf.shape]`, the latest that each has observed."""
MEMORY, PRESENT = "group.memory", "group.present"
ACTION = "group.action"
"""`[mate, continuous + branches]`: what the mates of the row before this one went on to do."""
HAS_LEFT = "group.has_left"
"""The agent's own episode is over, and its group plays on."""


def group_columns(behaviour: Behaviour, memory: int, mates: int) -> dict[str, Any]:
    column, leaves = jax.ShapeDtypeStruct, behaviour.observation.leaves.items()
    return {SEEN + name: column((mates, *x.shape), x.stored_dtype) for name, x in leaves} | {
        MEMORY: column((mates, memory), np.float32),
        PRESENT: column((mates,), bool),
        ACTION: column((mates, behaviour.codec.width), np.float32),
        HAS_LEFT: column((), bool),
    }
