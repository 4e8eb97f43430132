"""The environment's own reward."""

from typing import ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from canter.core.devices import max_over_devices
from canter.core.hyperparameters import traced
from canter.core.records import Steps, Window
from canter.core.settings import Values, setting
from canter.core.tensors import stored
from canter.core.trees import filled, updated
from canter.maths.moments import Normalizer, RunningMoments
from canter.maths.outliers import NEGLIGIBLE, OutlierLimit
from canter.networks.layers import Initialiser
from canter.rewards.base import Context, Reward, RewardSettings

CLIP = 10.0
"""With `unit: return`, normalised rewards are clipped to plus or minus this."""
_OUTLIER_GROWTH = 100.0
"""The largest factor by which one batch of new rewards may raise the outlier limit.

It is large enough that a big reward still stands out the first time that it is received.
"""
_PROVISIONAL_BATCHES, _DISPROVING_RATIO = 3, 1e4


class ExtrinsicSettings(RewardSettings):
    """The `rewards.extrinsic` section."""

    normalize: bool = setting(
        True, "Divide rewards by a running measure of their size, which `unit` names.", fixed=True
    )
    unit: Literal["return", "step"] = setting(
        "return",
        "What rewards are divided by: the standard deviation of the discounted `return`, or the "
        "root mean square of the `step` rewards that are not zero.",
        fixed=True,
    )
    normalizer: Normalizer = setting(
        "robust",
        "`robust` suits any units, and limits a reward that dwarfs all before it. "
        "`plain` adds 1e-8 to the variance.",
        fixed=True,
    )
    past_time_limits: bool | None = setting(
        None, "Bootstrap values at a time limit. Null: do so unless the observation tells the time."
    )


class Extrinsic(Reward):
    """The environment's reward, normalised by running statistics and with outliers clipped.

    The tape holds raw rewards, which are normalised as they are read. So a replay's old rewards and
    its new ones always have the same scale.
    """

    Settings = ExtrinsicSettings
    replay_defaults: ClassVar[Values] = {"unit": "step"}

    moments: RunningMoments = stored("moments")
    """The moments of the discounted returns or of the nonzero rewards, as `settings.unit` says."""
    running: jax.Array = stored("running_return")
    """`[lane]`: the discounted sum of the rewards of each unfinished episode."""
    limit: OutlierLimit | None = stored("limit")
    paid_batches: jax.Array | None = stored("paid_batches")
    """How many batches of new rewards held a nonzero one. None if there is no `limit`."""
    settings: ExtrinsicSettings = traced()

    @classmethod
    def create(cls, settings: ExtrinsicSettings, context: Context, rng: Initialiser) -> Self:
        is_limited = settings.normalize and settings.normalizer == "robust"
        return cls(
            settings=settings,
            # The rewards are limited before they reach the moments.
            moments=updated(RunningMoments.empty(normalizer=settings.normalizer), limit=None),
            running=filled(0, context.lanes),
            limit=OutlierLimit(growth=_OUTLIER_GROWTH) if is_limited else None,
            paid_batches=filled(0) if is_limited else None,
        )

    @property
    def unit(self) -> jax.Array | float:
        """The number that raw rewards are divided by, or 1 without normalisation."""
        if not self.settings.normalize:
            return 1.0
        if self.settings.unit == "step":
            return jnp.hypot(self.moments.deviation, self.moments.mean)
        # The floor matters when every episode earns the same: the variance is then zero.
        return jnp.maximum(self.moments.deviation, jnp.abs(self.moments.mean) / CLIP)

    def unnormalised(self) -> Self:
        """Return a copy that neither normalises nor clips the rewards."""
        settings = self.settings.model_copy(update={"normalize": False})
        return updated(self, settings=settings, limit=None)

    def with_lanes(self, lanes: int) -> Self:
        # A new lane opens an episode, which resets its return.
        return updated(self, running=np.resize(self.running, lanes))

    def including(self, steps: Steps) -> Self:
        """Return the stream with all its statistics updated by newly collected steps."""
        stream = self.including_rewards(steps.reward, steps.kept)
        if not self.settings.normalize or self.settings.unit == "step":
            return stream

        def add(running: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            reward, first, kept = step
            running = jnp.where(first, 0, running)
            running = jnp.where(kept, self.settings.gamma * running + reward, running)
            return running, running

        rewards = stream._limited(steps.reward)
        running, returns = jax.lax.scan(add, stream.running, (rewards, steps.first, steps.kept))
        moments = stream.moments.including(returns, steps.kept)
        return updated(stream, moments=moments, running=running)

    def including_rewards(self, rewards: jax.Array, present: jax.Array) -> Self:
        """Return the stream with its per-step statistics updated by `rewards` where `present`.

        The statistics of returns need whole episodes, and stay as they are.
        """
        stream = self._without_first_glitch(rewards, present)
        stream = updated(stream, limit=stream.limit and stream.limit.including(rewards, present))
        if not (self.settings.normalize and self.settings.unit == "step"):
            return stream
        # Without the zeros, a sparse reward has the same size however rarely it is found.
        rewards = stream._limited(rewards)
        is_paid = present & (jnp.abs(rewards) > NEGLIGIBLE)
        return updated(stream, moments=stream.moments.including(rewards, is_paid))

    def discounts(self, window: Window) -> jax.Array:
        is_cut = window.rows.last[1:] & (self.settings.past_time_limits is False)
        return jnp.where(is_cut, 0, super().discounts(window))

    def __call__(self, window: Window) -> jax.Array:
        rewards = self._limited(window.rows.reward[1:])
        if not self.settings.normalize:
            return rewards
        scaled = rewards / self.unit
        # With `unit: step`, a rare large reward may be worth many ordinary steps, and clipping it
        # would change the optimal policy.
        return scaled if self.settings.unit == "step" else jnp.clip(scaled, -CLIP, CLIP)

    def _without_first_glitch(self, rewards: jax.Array, present: jax.Array) -> Self:
        """Return the stream, with its statistics reset if its first rewards prove to be outliers.

        In a sparse task, the first nonzero reward may be a glitch, with nothing to compare it with.
        So during the first few batches with a nonzero reward, the statistics are reset if the
        outlier limit is over `_DISPROVING_RATIO` times the largest of the new `rewards`.
        """
        if self.limit is None or self.paid_batches is None:
            return self
        peak = max_over_devices(jnp.where(present, jnp.abs(rewards), 0).max())
        is_paid, is_provisional = peak > NEGLIGIBLE, self.paid_batches <= _PROVISIONAL_BATCHES
        is_disproved = is_paid & is_provisional & (_DISPROVING_RATIO * peak < self.limit.largest)
        statistics = self.moments, self.running, self.limit
        moments, running, limit = jax.tree.map(lambda x: jnp.where(is_disproved, 0, x), statistics)
        count = self.paid_batches + is_paid
        return updated(self, moments=moments, running=running, limit=limit, paid_batches=count)

    def _limited(self, rewards: jax.Array) -> jax.Array:
        return self.limit(rewards) if self.limit else rewards
