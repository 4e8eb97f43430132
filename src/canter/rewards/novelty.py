"""What curiosity and RND share."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from canter.core.records import Rows, Window
from canter.core.settings import Count, setting
from canter.core.tensors import stored
from canter.core.trees import filled, select, take, updated
from canter.experience.tape import row_bytes
from canter.networks.layers import Initialiser
from canter.rewards.base import Context
from canter.rewards.learned import LearnedReward, LearnedSettings
from canter.rewards.reader import Pairs

_MOST_BYTES, _FRESH_SHARE = 2**26, 0.25


class NoveltySettings(LearnedSettings):
    remembers: Count = setting(
        16384, "Steps from the whole run that it goes on training on, up to 64 MB of them.",
        fixed=True, ge=0,
    )  # fmt: skip


class Novelty(LearnedReward):
    """An episode's end, for whatever reason, is worth the usual reward for ever after.

    So it is neither sought nor shunned. The critic's own estimate there would not do: no step
    starts from such a state, so nothing corrects it, and the policy learns to go where it is high.
    """

    Settings: ClassVar[type[NoveltySettings]] = NoveltySettings
    replay_defaults: ClassVar[dict[str, Any]] = {"unit": "step", "weight": 0.05, "remembers": 0}

    past: Any = stored("past", default=None, kw_only=True)
    """An even sample of all steps. Without it, whatever the agent leaves soon seems new again."""

    @classmethod
    def create(cls, settings: Any, context: Context, rng: Initialiser) -> Self:
        row, frames = Rows.layout(context.behaviour, 0, 0), context.behaviour.frame_stack
        count = min(settings.remembers, _MOST_BYTES // (2 * frames * row_bytes(row)))

        def blank(columns: Any, *stack: int) -> Any:
            return jax.tree.map(
                lambda x: filled(0, count, *stack, *x.shape, dtype=x.dtype), columns
            )

        seen = blank(row.policy_input.observation, *[frames] * (frames > 1))
        past = Pairs(seen, blank(row.action), seen, blank(row.terminal), blank(row.reward))
        return updated(super().create(settings, context, rng), past=past if count else None)

    def batch_from(self, fresh: Pairs, key: jax.Array) -> tuple[Self, Pairs]:
        if self.past is None:
            return self, fresh
        room, batch = len(self.past.weights), len(fresh.weights)
        slot_key, draw_key = jax.random.split(key)
        # Reservoir sampling (Vitter 1985): a step that falls past the room is dropped.
        offered = (self.optimiser.count + 1.0) * batch
        is_filling, shares = offered <= room, jax.random.uniform(slot_key, (batch,))
        slots = jnp.where(is_filling, offered - batch + jnp.arange(batch), shares * offered)
        slots = jnp.minimum(slots, room).astype(jnp.int32)
        past = jax.tree.map(lambda x, new: x.at[slots].set(new, mode="drop"), self.past, fresh)
        held = jnp.minimum(offered, room).astype(jnp.int32)
        old = take(past, jax.random.randint(draw_key, (batch,), 0, held))
        return updated(self, past=past), select(
            jnp.arange(batch) < _FRESH_SHARE * batch, fresh, old
        )

    def __call__(self, window: Window) -> jax.Array:
        gamma = self.settings.gamma
        ever_after = gamma / (1 - gamma) * self.scaled(self.usual)
        return super().__call__(window) + _ends(window) * ever_after

    def discounts(self, window: Window) -> jax.Array:
        return jnp.where(_ends(window), 0, jnp.float32(self.settings.gamma))


def _ends(window: Window) -> jax.Array:
    return (window.rows.last | window.rows.terminal)[1:]
