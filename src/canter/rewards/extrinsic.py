"""The environment's own reward."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.records import Steps, Window
from canter.core.settings import Number, Section, setting
from canter.core.tensors import static, stored
from canter.core.trees import filled, updated
from canter.maths.moments import RunningMoments

CLIP = 10.0
"""A normalised reward is kept within this many deviations of the return."""


class ExtrinsicSettings(Section):
    weight: Number = setting(1.0, "The reward scale, applied after any normalisation.")
    gamma: Number = setting(0.99, "The discount for each decision.", ge=0, le=1)
    normalize: bool = setting(
        True, "Divide rewards by the running deviation of the discounted return.", fixed=True
    )


class Extrinsic(eqx.Module):
    moments: RunningMoments = stored("moments")
    """Of the discounted return, each lane's running sum of which is `running`."""
    running: jax.Array = stored("running_return")
    settings: ExtrinsicSettings = static()

    def __init__(self, settings: ExtrinsicSettings, lanes: int) -> None:
        self.settings = settings
        self.moments = RunningMoments.empty()
        self.running = filled(0, lanes)

    @property
    def unit(self) -> jax.Array | float:
        """What one unit of normalised reward is worth in the environment's own units."""
        if not self.settings.normalize:
            return 1.0
        # The floor matters when every episode earns the same: the variance is then zero.
        return jnp.maximum(self.moments.deviation, jnp.abs(self.moments.mean) / CLIP)

    def including(self, steps: Steps) -> Self:
        """With the statistics updated by fresh steps."""
        if not self.settings.normalize:
            return self

        def add(running: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            reward, first, kept = step
            running = jnp.where(first, 0, running)
            running = jnp.where(kept, self.settings.gamma * running + reward, running)
            return running, running

        running, returns = jax.lax.scan(add, self.running, (steps.reward, steps.first, steps.kept))
        return updated(self, moments=self.moments.including(returns, steps.kept), running=running)

    def __call__(self, window: Window) -> tuple[jax.Array, jax.Array]:
        """Rewards and discounts, both `[length, batch]`."""
        rewards = window.rows.reward[1:]
        if self.settings.normalize:
            rewards = jnp.clip(rewards / self.unit, -CLIP, CLIP)
        discounts = jnp.where(window.rows.terminal[1:], 0, jnp.float32(self.settings.gamma))
        return self.settings.weight * rewards, discounts
