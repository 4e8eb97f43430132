"""TRPO's adaptive KL bound, which widens while returns improve and narrows when they fall."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import sum_over_devices
from canter.core.records import Batch
from canter.core.tensors import stored
from canter.core.trees import filled, select, updated

PERIOD = 10
"""The number of updates between two comparisons of the mean return."""


class KLSchedule(eqx.Module):
    """Tracks the mean return of training episodes, and adjusts the KL bound by its trend."""

    offset: jax.Array = stored("offset")
    """The current bound minus `learner.target_kl`."""
    open_returns: jax.Array = stored("open_returns")
    """`[lane]`: the return so far of each unfinished episode."""
    totals: jax.Array = stored("totals")
    """`[3]`: updates, finished episodes and the sum of their returns, since the last comparison."""
    previous: jax.Array = stored("previous")
    """The mean return at the last comparison."""

    def __init__(self, lanes: int) -> None:
        self.offset = filled(0)
        self.open_returns = filled(0, lanes)
        self.totals = filled(0, 3)
        self.previous = filled(jnp.finfo(jnp.float32).min)

    def after(self, batch: Batch, step: float, lowest: float, highest: float) -> Self:
        """Return the schedule after counting the episodes in one rollout.

        Every `PERIOD` updates, `offset` falls by `step` if the mean return has fallen, and
        otherwise rises by `step`. It stays between `lowest` and `highest`. The comparison waits
        until at least one episode has finished.
        """

        def add(returns: jax.Array, tick: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            first, reward, valid = tick
            returns = jnp.where(first & valid, 0, returns) + jnp.where(valid, reward, 0)
            return returns, returns

        rows, ends = batch.rows, batch.valid & batch.rows.last[1:]
        ticks = (rows.first[:-1], rows.reward[1:], batch.valid)
        open_returns, returns = jax.lax.scan(add, self.open_returns, ticks)
        totals = self.totals + jnp.stack(
            [1, *sum_over_devices((ends.sum(), (returns * ends).sum()))]
        )
        waiting = updated(self, open_returns=open_returns, totals=totals)

        updates, episodes, total = totals
        mean = total / jnp.maximum(episodes, 1)
        offset = jnp.clip(
            self.offset + jnp.where(mean < self.previous, -step, step), lowest, highest
        )
        compared = updated(waiting, offset=offset, totals=jnp.zeros(3), previous=mean)
        return select((updates >= PERIOD) & (episodes > 0), compared, waiting)
