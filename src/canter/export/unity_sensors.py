"""How the leaves of an observation correspond to a Unity agent's sensors."""

import math
from dataclasses import dataclass

import numpy as np

from canter.core.spaces import Leaf
from canter.export.graph import Value
from canter.export.preprocessing import is_real, shrunk, without_offset
from canter.networks.inputs import InputSpec
from canter.networks.policy import Policy


@dataclass(frozen=True)
class LeafSensor:
    """The sensor that gives one leaf of the observation."""

    number: int
    """The sensor's position among the agent's sensors."""
    name: str
    leaf: Leaf
    shape: tuple[int, ...]
    """The shape of one observation in a model's input. An image's channels are first."""
    has_channels_last: bool
    """Whether the leaf is an image with its channels on the last axis."""

    def written(self, stored: np.ndarray) -> np.ndarray:
        """What the sensor gives, `[batch, *shape]`, for a batch of the leaf's stored values."""
        values = self.leaf.as_given(stored)
        values = values[..., :-1] if self.leaf.ragged else values
        values = np.moveaxis(values, -1, -3) if self.has_channels_last else values
        return values.reshape(-1, *self.shape) / self._brightest

    def read(self, value: Value) -> Value:
        """The inverse of `written`, as nodes of a graph."""
        shape = self.leaf.given_shape
        value = value * self._brightest if self._brightest != 1 else value
        if self.leaf.ragged:
            value = value.concat(is_real(value))
        elif not self.has_channels_last:
            value = value.reshape(-1, *shape)
        elif len(shape) == 4:
            value = value.reshape(-1, shape[0], shape[3], *shape[1:3]).transpose(0, 1, 3, 4, 2)
        else:
            value = value.transpose(0, 2, 3, 1)
        return shrunk(self.leaf, without_offset(self.leaf, value))

    @property
    def meaning(self) -> str:
        layout = ", channels first, from 0 to 1" * (len(self.shape) == 3)
        return f"{self.name}{layout}: {self.leaf}"

    @property
    def _brightest(self) -> int:
        """The raw pixel value that a Unity camera reports as 1."""
        return 255 if len(self.shape) == 3 and self.leaf.high == (255,) else 1


def leaf_sensors(policy: Policy, *, is_from_unity: bool) -> list[LeafSensor]:
    """The sensor of each leaf that holds values, whether or not the actor reads it.

    If the policy `is_from_unity`, a leaf with three axes came from a visual sensor, channels last,
    however the network reads it.
    """
    space, specs = policy.behaviour.observation, {x.name: x for x in policy.preprocessor.plan}
    # A plain Tuple is a list of sensors, in which a dropped one keeps its number.
    is_list = all(len(path) == 1 and isinstance(path[0], int) for path in space.paths.values())
    sensors = []
    for position, (name, path) in enumerate(space.paths.items()):
        if (leaf := space.leaves[name]).size:
            number = int(path[0]) if is_list else position
            layout = _layout(leaf, specs.get(name), is_from_unity)
            sensors.append(LeafSensor(number, name, leaf, *layout))
    return sensors


def _layout(
    leaf: Leaf, spec: InputSpec | None, is_from_unity: bool
) -> tuple[tuple[int, ...], bool]:
    """The `shape` and `has_channels_last` of a leaf's sensor."""
    shape = leaf.given_shape
    if is_from_unity and len(shape) == 3:
        return (shape[2], *shape[:2]), True
    if spec and spec.form == "image" and not is_from_unity:
        sides = (shape[axis] for axis in spec.side_axes)
        return (spec.shape[-1] // spec.frames, *sides), len(shape) > 2 and not spec.channels_first
    return (shape[0], shape[1] - leaf.ragged) if len(shape) == 2 else (math.prod(shape),), False
