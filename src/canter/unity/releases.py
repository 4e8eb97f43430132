"""How the releases of Unity's package com.unity.ml-agents differ on the live link.

A release is given as the numbers of its version, such as `(2, 0, 1)`.
"""

import importlib.metadata
import math
import re

Version = tuple[int, ...]

SAMPLERS: Version = (1, 2)
"""The first release that draws environment parameters. Earlier ones ignore a sampler."""
AREAS: Version = (2, 2)
"""The first release that has an area replicator."""
CHANNELS_FIRST: Version = (3,)
"""The first release that declares an image as `[channel, height, width]`."""

_LAST_INTERLEAVED: Version = (4, 0, 0)
_ANY_TRAINER: Version = (1, 1)
_UNLIMITED_PLAYERS: Version = (1, 8)
_MOST_TIME_SCALE = 100


def parse_version(text: str) -> Version:
    """Parse a version into a tuple, such as (3, 0, 0) for `3.0.0-exp.1`."""
    return tuple(map(int, re.findall(r"\d{1,9}", text.partition("-")[0])))[:3]


def is_interleaved(package: Version) -> bool | None:
    """Whether an uncompressed channels-first image comes pixel by pixel, and not in planes.

    None for a release whose images are channels-last.
    """
    return package <= _LAST_INTERLEAVED if package >= CHANNELS_FIRST else None


def trainer_version(package: Version) -> str:
    """The version that the trainer gives as its own.

    Release 1.0 takes it for a version of `mlagents`. It warns of any outside 0.16.1 to 0.20.0, and
    1.0.8 refuses any from 0.26 on.
    """
    return "0.20.0" if package < _ANY_TRAINER else importlib.metadata.version("canter")


def time_scale_limits(package: Version, *, is_editor: bool) -> tuple[float, float]:
    """The lowest and highest time scale. Unity moves any other into this range without a word."""
    return 1, _MOST_TIME_SCALE if is_editor or package < _UNLIMITED_PLAYERS else math.inf
