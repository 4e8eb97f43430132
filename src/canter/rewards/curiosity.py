"""Curiosity (Pathak et al. 2017): it pays for steps whose outcome is hard to predict."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_means
from canter.core.records import Metrics
from canter.core.settings import Number, setting
from canter.core.tensors import stored
from canter.maths.distributions import Branches
from canter.networks.body import MLP
from canter.networks.layers import Dense, Initialiser, standardised
from canter.networks.settings import NetworkSettings
from canter.rewards.base import Context
from canter.rewards.novelty import Novelty, NoveltySettings
from canter.rewards.reader import Pairs, Reader


class CuriositySettings(NoveltySettings):
    forward_share: Number = setting(
        0.2, "The forward model's share of the loss. The inverse model has the rest.",
        traced=True, gt=0, lt=1,
    )  # fmt: skip


class Model(eqx.Module):
    body: MLP = stored("body")
    head: Dense = stored("head")

    def __init__(
        self, inputs: int, outputs: int, network: NetworkSettings, rng: Initialiser
    ) -> None:
        wide = network.model_copy(update={"hidden": (2 * network.hidden[-1],)})
        self.body = MLP(inputs, wide, rng)
        self.head = Dense(self.body.size, outputs, rng)

    def __call__(self, *parts: jax.Array) -> jax.Array:
        return self.head(self.body(jnp.concatenate(parts, axis=-1)))


class Curiosity(Novelty):
    """It predicts features, which an inverse model keeps to what the agent's actions can change."""

    Settings = CuriositySettings

    @classmethod
    def build(cls, settings: Any, context: Context, rng: Initialiser) -> dict[str, Any]:
        network, width = context.network, context.action_size
        size = network.hidden[-1]
        return {
            "features": Reader(context, rng),
            "forward": Model(size + width, size, network, rng),
            "inverse": Model(2 * size, width, network, rng),
        }

    def raw(self, pairs: Pairs) -> jax.Array:
        return self._surprise(pairs, *self._features(pairs))

    def loss(
        self, pairs: Pairs, shown: Pairs | None, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, Metrics]:
        features, action, codec = self._features(pairs), pairs.action, self.eye.behaviour.codec
        # Through the features, the forward loss would be least if they said nothing at all.
        surprise = self._surprise(pairs, *jax.lax.stop_gradient(features))
        guess = self.networks["inverse"](*features)
        continuous, logits = jnp.split(guess, [action.continuous.shape[1]], axis=1)
        choices = Branches.from_logits(logits, codec.branches, logits[:, :0])
        errors = jnp.square(continuous - jnp.clip(action.continuous, *codec.limits)).sum(-1)
        terms = {
            "forward_loss": surprise,
            "inverse_loss": errors - choices.log_prob(action.discrete),
        }
        means, share = weighted_means(terms, pairs.weights), self.settings.forward_share
        return share * means["forward_loss"] + (1 - share) * means["inverse_loss"], surprise, means

    def _features(self, pairs: Pairs) -> list[jax.Array]:
        """Of one size everywhere, or the surprise would be greatest where inputs are largest."""
        read = self.networks["features"]
        return [standardised(read(self.eye(seen))) for seen in (pairs.before, pairs.after)]

    def _surprise(self, pairs: Pairs, before: jax.Array, after: jax.Array) -> jax.Array:
        predicted = self.networks["forward"](before, self.eye.action(pairs.action))
        return jnp.square(after - predicted).sum(-1) / 2
