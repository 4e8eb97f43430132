"""Tells from uncompressed images themselves whether they come pixel by pixel or in planes.

Both orders are declared as channels-first, and a .demo file does not say which release wrote it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from canter.unity.messages_pb2 import AgentInfo, Observation
from canter.unity.sensors import Sensor

_SAMPLES = 32
_CLEARLY_SMOOTHER = 0.75
"""The right order has at most this share of the other's differences between neighbouring pixels."""
_LEAST_EDGES = 200
"""Fewer pairs of differing neighbours than this could favour the wrong order by chance."""


class OrderEvidence(NamedTuple):
    """What some agents' images say about their order."""

    matters: bool
    """Whether the two orders give different images."""
    is_interleaved: bool | None
    """None unless one order is clearly smoother, both down and across."""


def order_evidence(sensors: Sequence[Sensor], infos: Sequence[AgentInfo]) -> OrderEvidence:
    """Compare both orders on a sample of `infos`. Raises a `ValueError` for a malformed one."""
    matters, verdicts = False, set()
    for index, sensor in enumerate(sensors):
        if not sensor.channels_first or sensor.shape[2] < 2:
            continue
        own = [info.observations[index] for info in infos]
        own = [message for message in own if message.compression == Observation.NONE]
        if own := own[:: max(len(own) // _SAMPLES, 1)]:
            planes, pixels = (sensor.read_all(own, interleaved=x) for x in (False, True))
            matters = matters or not np.array_equal(planes, pixels)
            if _is_smoother(pixels, planes):
                verdicts.add(True)
            elif _is_smoother(planes, pixels):
                verdicts.add(False)
    return OrderEvidence(matters, verdicts.pop() if len(verdicts) == 1 else None)


def _is_smoother(images: np.ndarray, others: np.ndarray) -> bool:
    """Both are `[image, height, width, channel]`. Edges wrap, so that all pixels count alike."""
    for axis in (1, 2):
        own, other = (np.abs(x - np.roll(x, 1, axis)) for x in (images, others))
        is_clear = own.sum() < _CLEARLY_SMOOTHER * other.sum()
        if not is_clear or np.count_nonzero(np.unique(other, axis=0)) < _LEAST_EDGES:
            return False
    return True
