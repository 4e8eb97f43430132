"""What ended an episode of a wrapped environment: the task, `env.max_steps`, or a wrapper.

An episode's length does not tell, since a wrapper may take several steps for each of its own.
"""

import enum
from collections.abc import Mapping

ENDED_BY = "canter.ended_by"
"""The entry of an episode's last `info` that holds an `EndedBy`."""


class EndedBy(enum.Enum):
    """What ended an episode. `UNKNOWN` means that no wrapper of Canter's has said."""

    UNKNOWN = 0
    TASK = 1
    MAX_STEPS = 2
    WRAPPER = 3


def ending_of(info: Mapping[str, object]) -> int:
    """The value of the `EndedBy` in an episode's last `info`."""
    return EndedBy(info.get(ENDED_BY, EndedBy.UNKNOWN)).value
