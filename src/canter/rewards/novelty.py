"""The base of curiosity and RND, the two rewards for exploration."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from canter.core.hyperparameters import traced
from canter.core.records import Rows, Window
from canter.core.settings import Count, Values, setting
from canter.core.tensors import stored
from canter.core.trees import PyTree, filled, select, take, updated
from canter.experience.tape import row_bytes
from canter.networks.layers import Initialiser
from canter.rewards.base import Context
from canter.rewards.features import Pairs
from canter.rewards.learned import LearnedReward, LearnedSettings

_MOST_BYTES, _FRESH_SHARE = 2**26, 0.25


class NoveltySettings(LearnedSettings):
    """The section of an `rnd` reward, which a `curiosity` reward's section extends."""

    remembers: Count = setting(
        16384,
        "Steps from the whole run that are kept to train the reward on, up to 64 MB.",
        fixed=True,
        ge=0,
    )


class Novelty(LearnedReward):
    """A learned reward for unfamiliar steps, which trains on a sample of the whole run.

    When an episode ends, for any reason, its last step gets a bonus equal to receiving the mean
    reward for ever, and is not bootstrapped. So the agent neither seeks nor avoids ending an
    episode. Bootstrapping would fail: no step starts from a final state, so nothing corrects that
    state's value, and the policy learns to go where the value is overestimated.
    """

    Settings: ClassVar[type[NoveltySettings]] = NoveltySettings
    replay_defaults: ClassVar[Values] = {"unit": "step", "weight": 0.05, "remembers": 0}

    settings: NoveltySettings = traced()
    reservoir: Pairs | None = stored("past", default=None, kw_only=True)
    """A uniform sample of all steps so far, or None if none are kept.

    Without it, states that the agent no longer visits would soon seem novel again.
    """

    @classmethod
    def create(cls, settings: LearnedSettings, context: Context, rng: Initialiser) -> Self:
        assert isinstance(settings, NoveltySettings)
        row, frames = Rows.layout(context.behaviour, 0, 0), context.behaviour.frame_stack
        count = min(settings.remembers, _MOST_BYTES // (2 * frames * row_bytes(row)))

        def blank(columns: PyTree, *stack: int) -> PyTree:
            return jax.tree.map(
                lambda x: filled(0, count, *stack, *x.shape, dtype=x.dtype), columns
            )

        seen = blank(row.policy_input.observation, *[frames] * (frames > 1))
        past = Pairs(seen, blank(row.action), seen, blank(row.terminal), blank(row.reward))
        return updated(super().create(settings, context, rng), reservoir=past if count else None)

    def batch_from(self, fresh: Pairs, key: jax.Array) -> tuple[Self, Pairs]:
        if self.reservoir is None:
            return self, fresh
        room, batch = len(self.reservoir.weights), len(fresh.weights)
        slot_key, draw_key = jax.random.split(key)
        # Reservoir sampling (Vitter 1985): a step whose random slot is beyond the reservoir's
        # capacity is dropped.
        offered = (self.optimiser.count + 1.0) * batch
        is_filling, shares = offered <= room, jax.random.uniform(slot_key, (batch,))
        slots = jnp.where(is_filling, offered - batch + jnp.arange(batch), shares * offered)
        slots = jnp.minimum(slots, room).astype(jnp.int32)
        past = jax.tree.map(lambda x, new: x.at[slots].set(new, mode="drop"), self.reservoir, fresh)
        held = jnp.minimum(offered, room).astype(jnp.int32)
        old = take(past, jax.random.randint(draw_key, (batch,), 0, held))
        return updated(self, reservoir=past), select(
            jnp.arange(batch) < _FRESH_SHARE * batch, fresh, old
        )

    def __call__(self, window: Window) -> jax.Array:
        ever_after = self.later_steps * self.scaled(self.mean_reward)
        return super().__call__(window) + _ends(window) * ever_after

    def discounts(self, window: Window) -> jax.Array:
        return jnp.where(_ends(window), 0, jnp.float32(self.settings.gamma))


def _ends(window: Window) -> jax.Array:
    return (window.rows.last | window.rows.terminal)[1:]
