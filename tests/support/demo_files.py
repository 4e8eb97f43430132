"""Writing .demo files, as Unity's recorder lays them out."""

import io

import numpy as np
from PIL import Image

from canter.unity.messages_pb2 import BehaviourSpec, DemoHeader, DemoRecord, Floats, Observation


def delimited(message):
    content, length = message.SerializeToString(), b""
    rest = len(content)
    while rest > 127:
        length, rest = length + bytes([rest & 127 | 128]), rest >> 7
    return length + bytes([rest]) + content


def floats(values, shape=None, **fields):
    values = np.asarray(values, np.float32)
    return Observation(
        shape=shape or values.shape,
        floats=Floats(values=values.ravel()).SerializeToString(),
        **fields,
    )


def png(pictures, shape, **fields):
    """`pictures` are `uint8[height, width, 3]`."""
    stream = io.BytesIO()
    for picture in pictures:
        Image.fromarray(picture).save(stream, "PNG")
    return Observation(shape=shape, compression="PNG", png=stream.getvalue(), **fields)


def record(*observations, action=None, **info):
    return DemoRecord(info={"observations": observations, **info}, action=action)


def demo_bytes(records, closed=True, **spec):
    """By default with one continuous action, described in the old fields."""
    header = DemoHeader(version=1, name="Test", records=len(records) * closed, episodes=1)
    spec = BehaviourSpec(name="Test", **spec or {"old_sizes": [1], "old_is_continuous": True})
    body = b"".join(map(delimited, [spec, *records]))
    return delimited(header).ljust(33, b"\0") + body + header.SerializeToString() * closed


def counting(count=6, ends=(2,)):
    """Record n sees n, holds the action (n + 1) / 10 and the reward n, and may end an episode."""
    return [
        record(floats([n]), action={"old_values": [(n + 1) / 10]}, reward=n, done=n in ends)
        for n in range(count)
    ]
