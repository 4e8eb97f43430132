"""A behaviour: the contract between one policy and the agents that it controls."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from canter.core.actions import ActionCodec
from canter.core.atari import AtariSettings
from canter.core.columns import TableColumns
from canter.core.masks import MASK_KEY
from canter.core.spaces import Leaf, Space


@dataclass(frozen=True)
class Behaviour:
    """The observation and action spaces of one policy, and the settings that define them.

    A Gymnasium environment has exactly one behaviour. The field names are keys in the JSON of agent
    files and checkpoints, so they must not change.
    """

    observation: Space
    action: Space
    masked: bool = False
    """Whether the environment says which discrete actions are allowed."""
    action_repeat: int = 1
    """Simulator steps for which each decision is held."""
    frame_stack: int = 1
    """How many of the latest observations the policy sees."""
    dropped: tuple[str, ...] = ()
    """Paths of the environment's observation that the policy does not see."""
    name: str = "agent"
    keeps_normalizers: bool = True
    """Whether the policy reads the output of a `NormalizeObservation` wrapper, or raw values.

    The default is for the agent files of 0.1.0, which lack this key.
    """
    image_size: int | None = None
    """The `env.image_size` by which large images were shrunk."""
    atari: AtariSettings | None = None
    """The preprocessing that gives the policy's observations, if it plays an Atari game."""
    columns: TableColumns | None = None
    """The columns behind the spaces, if the policy was first trained from a table alone."""
    wider_action: Space | None = None
    """The environment's own action space, if `action` is the part of it that `columns` cover."""

    @cached_property
    def codec(self) -> ActionCodec:
        return ActionCodec(self.action)

    @property
    def env_action(self) -> Space:
        """The action space as the environment declares it."""
        return self.wider_action or self.action

    @property
    def column_places(self) -> dict[str, object]:
        """Under the key `columns`, where each column of a table lies in the spaces. Or else {}."""
        if not self.columns:
            return {}
        return {"columns": self.columns.places(self.observation, self.action)}

    @property
    def mask_size(self) -> int:
        """The number of flags in an action mask, or zero if the environment provides no masks."""
        return sum(self.codec.branches) if self.masked else 0

    @cached_property
    def view_dtype(self) -> np.dtype:
        """The NumPy record of what an agent sees: one field per observation leaf, and the mask."""
        fields = [(name, x.stored_dtype, x.shape) for name, x in self.observation.leaves.items()]
        return np.dtype([*fields, (MASK_KEY, bool, (self.mask_size,))], align=True)

    @property
    def env_settings(self) -> dict[str, object]:
        """The `env` settings that an environment needs for this policy to act in it."""
        rows = [leaf.shape[0] for leaf in self.observation.leaves.values() if leaf.ragged]
        return {
            **({"max_entities": rows[0]} if rows else {}),
            # The backend's default for an Atari game would change the observations.
            **({"atari": self.atari.model_dump()} if self.atari else {"backend": "gymnasium"}),
            "action_repeat": self.action_repeat,
            "frame_stack": self.frame_stack,
            "image_size": self.image_size,
            "drop": self.dropped,
            "keep_normalizers": self.keeps_normalizers,
            "offsets": self.observation.offsets,
            **({"columns": self.columns.model_dump()} if self.columns else {}),
        }

    def conflict_with(self, other: "Behaviour", ignoring: Container[str] = ()) -> str | None:
        """Why a policy made for this behaviour cannot play `other`, or None if it can.

        `ignoring` names the observation leaves that the policy does not read, which may differ.
        """
        if _comparable_leaves(self.observation, ignoring) != _comparable_leaves(
            other.observation, ignoring
        ):
            advice = "\nTo train in this environment's spaces, name it beside the table, as env.id."
            difference = _describe_difference(self.observation, other.observation)
            return difference + advice * bool(self.columns and other.wider_action)
        if self.observation.offsets != other.observation.offsets:
            return f"it needs env.offsets to be {self.observation.offsets}."
        # Equal columns give equal actions, however an environment's space groups them.
        if self.action != other.action and not (self.columns and self.columns == other.columns):
            return _describe_difference(self.action, other.action)
        return None


def _comparable_leaves(space: Space, ignoring: Container[str]) -> dict[str, Leaf | tuple[int, ...]]:
    # Only a Box's shape is compared. `Policy.conflict_with` decides if its bounds may differ.
    return {
        name: leaf.shape if leaf.kind == "box" else leaf
        for name, leaf in space.leaves.items()
        if name not in ignoring
    }


def _describe_difference(ours: Space, theirs: Space) -> str:
    return f"the {ours.name} spaces differ.\n  agent:       {ours}\n  environment: {theirs}"
