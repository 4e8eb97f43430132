"""The environment's own reward."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.records import Steps, Window
from canter.core.settings import setting
from canter.core.tensors import static, stored
from canter.core.trees import filled, updated
from canter.maths.moments import RunningMoments
from canter.networks.layers import Initialiser
from canter.rewards.base import Context, Reward, RewardSettings

CLIP = 10.0
"""A normalised reward is kept within this many deviations of the return."""


class ExtrinsicSettings(RewardSettings):
    normalize: bool = setting(
        True, "Divide rewards by the running deviation of the discounted return.", fixed=True
    )
    past_time_limits: bool = setting(
        True, "Values go on where time runs out. Turn it off if observations tell the time."
    )


class Extrinsic(Reward):
    Settings = ExtrinsicSettings
    replay_defaults: ClassVar[dict[str, Any]] = {"normalize": False}

    moments: RunningMoments = stored("moments")
    """Of the discounted return, each lane's running sum of which is `running`."""
    running: jax.Array = stored("running_return")
    settings: ExtrinsicSettings = static()

    @classmethod
    def create(cls, settings: ExtrinsicSettings, context: Context, rng: Initialiser) -> Self:
        return cls(
            settings=settings, moments=RunningMoments.empty(), running=filled(0, context.lanes)
        )

    @property
    def unit(self) -> jax.Array | float:
        """What one unit of normalised reward is worth in the environment's own units."""
        if not self.settings.normalize:
            return 1.0
        # The floor matters when every episode earns the same: the variance is then zero.
        return jnp.maximum(self.moments.deviation, jnp.abs(self.moments.mean) / CLIP)

    def with_lanes(self, lanes: int) -> Self:
        # A new lane opens an episode, which forgets whatever it is given here.
        return updated(self, running=np.resize(self.running, lanes))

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

    def discounts(self, window: Window) -> jax.Array:
        is_cut = window.rows.last[1:] & (not self.settings.past_time_limits)
        return jnp.where(is_cut, 0, super().discounts(window))

    def __call__(self, window: Window) -> jax.Array:
        rewards = window.rows.reward[1:]
        return jnp.clip(rewards / self.unit, -CLIP, CLIP) if self.settings.normalize else rewards
