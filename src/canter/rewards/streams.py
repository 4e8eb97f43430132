"""A behaviour's reward streams. Each has its own weight, discount and value head."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp

from canter.core.records import Batch, Steps, Window
from canter.core.settings import Section
from canter.core.tensors import stored
from canter.core.trees import updated
from canter.rewards.extrinsic import Extrinsic, ExtrinsicSettings


class RewardSettings(Section):
    extrinsic: ExtrinsicSettings = ExtrinsicSettings()

    @property
    def names(self) -> list[str]:
        """Of the streams that are in use."""
        return ["extrinsic"]


class RewardStreams(eqx.Module):
    streams: dict[str, Extrinsic] = stored("streams")

    def __init__(self, settings: RewardSettings, lanes: int) -> None:
        self.streams = {"extrinsic": Extrinsic(settings.extrinsic, lanes)}

    @property
    def names(self) -> list[str]:
        """In the order of the stream axis."""
        return sorted(self.streams)

    def including(self, steps: Steps) -> Self:
        """With each stream's statistics updated by fresh steps."""
        streams = {name: stream.including(steps) for name, stream in self.streams.items()}
        return updated(self, streams=streams)

    def __call__(self, window: Window) -> Batch:
        """Add rewards as a window is read, so that they always reflect the latest statistics."""
        pairs = [self.streams[name](window) for name in self.names]
        rewards, discounts = (jnp.stack(parts, -1) for parts in zip(*pairs, strict=True))
        return Batch(
            window.rows, window.valid, rewards, discounts, window.weights, window.imitation
        )
