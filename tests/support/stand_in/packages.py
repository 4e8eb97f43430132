"""What each release of Unity's package com.unity.ml-agents does on the wire.

Releases up to 3.0.0 follow their source. Those of 4.x follow the package's changelog.
"""

import math
import re

from canter.unity.messages_pb2 import Capabilities

RELEASES = ("1.0.8", "1.9.1-preview", "2.0.1", "3.0.0", "4.0.0", "4.1.0")
"""One release for each way of talking to a trainer."""

_PROTOCOLS = {
    (1, 0): "1.0.0",
    (1, 4): "1.1.0",
    (1, 5): "1.2.0",
    (1, 7): "1.3.0",
    (1, 8): "1.4.0",
    (1, 9): "1.5.0",
}
_SINCE = {
    # The capabilities of the handshake.
    "base": (1, 0),
    "joined_pngs": (1, 4),
    "channel_mapping": (1, 5),
    "hybrid_actions": (1, 7),
    "analytics": (1, 8),
    "entities": (1, 9),
    "groups": (1, 9),
    # What the handshake does not mention.
    "samplers": (1, 2),
    "last_actions": (1, 4),
    "stacked_images": (1, 5),
    "fast_players": (1, 8),
    "names": (1, 9),
    "goals": (2, 0),
    "all_axis_properties": (2, 0),
    "areas": (2, 2),
    "channels_first": (3, 0),
    "planes": (4, 0, 1),
    "whole_blank_frames": (4, 1),
}


def numbers(version):
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


class Package:
    """A release in a game, and what the trainer has said that it can read."""

    def __init__(self, version):
        self.version, self.number = version, numbers(version)
        self.protocol = [x for since, x in _PROTOCOLS.items() if self.number >= since][-1]
        self.capabilities = {x.name: self.has(x.name) for x in Capabilities.DESCRIPTOR.fields}
        self.trainer = Capabilities(**dict.fromkeys(self.capabilities, True))

    def has(self, feature):
        return self.number >= _SINCE[feature]

    def need(self, feature):
        if not (self.has(feature) and getattr(self.trainer, feature, True)):
            raise SystemExit(f"package {self.version} and this trainer have no {feature}")

    def accept(self, welcome):
        """Take the trainer's first reply, and return the warnings that Unity would log."""
        if not welcome.HasField("capabilities"):
            raise SystemExit("the trainer has sent no capabilities")
        self.trainer, trainer = welcome.capabilities, numbers(welcome.package)
        if self.number == (1, 0, 8) and trainer > (0, 25, 999):
            raise SystemExit(f"package 1.0.8 refuses the trainer {welcome.package}")
        warnings = [] if self.trainer.base else ["the trainer lacks the base capabilities"]
        if (1, 0, 6) <= self.number < (1, 1) and not (0, 16, 1) <= trainer <= (0, 20, 0):
            warnings.append(f"the trainer {welcome.package} is not supported")
        if self.number < (1, 7) and numbers(welcome.protocol)[:2] != numbers(self.protocol)[:2]:
            warnings.append(f"the trainer speaks protocol {welcome.protocol}")
        return warnings

    def time_scale(self, asked, is_editor):
        return min(max(asked, 1), math.inf if self.has("fast_players") and not is_editor else 100)

    def action_spec(self, continuous, branches):
        """The fields of a `BehaviourSpec` that describe the actions."""
        if self.has("hybrid_actions") and self.trainer.hybrid_actions:
            sizes = {"continuous": continuous, "branch_count": len(branches), "branches": branches}
            return {"actions": sizes}
        if continuous and branches:
            self.need("hybrid_actions")
        return {"old_sizes": branches or [continuous], "old_is_continuous": not branches}

    def read_action(self, action, continuous):
        """The continuous values and the choices that an agent gets from a message."""
        if self.has("hybrid_actions"):
            return list(action.continuous), list(action.discrete)
        return action.old_values[:continuous], list(map(int, action.old_values[continuous:]))

    def recorded_action(self, continuous, discrete):
        """The fields of an `AgentAction` in a .demo file."""
        if self.has("hybrid_actions"):
            return {"continuous": continuous, "discrete": discrete}
        return {"old_values": [*continuous, *discrete]}
