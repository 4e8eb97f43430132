"""Curiosity (Pathak et al. 2017): a reward for steps whose outcome is hard to predict."""

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_means
from canter.core.hyperparameters import traced
from canter.core.records import Metrics
from canter.core.settings import Number, setting
from canter.core.tensors import stored
from canter.maths.distributions import Branches
from canter.networks.body import MLP
from canter.networks.layers import Dense, Initialiser, standardised
from canter.networks.settings import NetworkSettings
from canter.rewards.base import Context
from canter.rewards.features import FeatureNetwork, Pairs
from canter.rewards.learned import LearnedSettings
from canter.rewards.novelty import Novelty, NoveltySettings


class CuriositySettings(NoveltySettings):
    """The section of a `curiosity` reward."""

    forward_share: Number = setting(
        0.2, "The forward model's share of the loss. The inverse model has the rest.",
        traced=True, gt=0, lt=1,
    )  # fmt: skip


class PredictionNetwork(eqx.Module):
    """An MLP over several concatenated inputs: curiosity's forward or inverse model."""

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
    """The intrinsic curiosity module: the reward is a forward model's error in feature space.

    An inverse model trains the features to predict the action, so they hold only what the agent's
    actions can change.
    """

    Settings = CuriositySettings

    settings: CuriositySettings = traced()

    @classmethod
    def build(
        cls, settings: LearnedSettings, context: Context, rng: Initialiser
    ) -> dict[str, eqx.Module]:
        network, width = context.network, context.action_size
        size = network.hidden[-1]
        return {
            "features": FeatureNetwork(context, rng),
            "forward": PredictionNetwork(size + width, size, network, rng),
            "inverse": PredictionNetwork(2 * size, width, network, rng),
        }

    def raw(self, pairs: Pairs) -> jax.Array:
        return self._forward_error(pairs, *self._features(pairs))

    def loss(
        self, pairs: Pairs, demos: Pairs | None, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, Metrics]:
        features, action, codec = self._features(pairs), pairs.action, self.scaler.behaviour.codec
        # The forward loss must not train the features, since constant features would minimise it.
        error = self._forward_error(pairs, *jax.lax.stop_gradient(features))
        guess = self.networks["inverse"](*features)
        continuous, logits = jnp.split(guess, [action.continuous.shape[1]], axis=1)
        choices = Branches.from_logits(logits, codec.branches, logits[:, :0])
        errors = jnp.square(continuous - jnp.clip(action.continuous, *codec.limits)).sum(-1)
        terms = {
            "forward_loss": error,
            "inverse_loss": errors - choices.log_prob(action.discrete),
        }
        means, share = weighted_means(terms, pairs.weights), self.settings.forward_share
        return share * means["forward_loss"] + (1 - share) * means["inverse_loss"], error, means

    def _features(self, pairs: Pairs) -> list[jax.Array]:
        """Return the features of the observations before and after each step, standardised.

        Otherwise the forward error would be greatest wherever the inputs are largest.
        """
        read = self.networks["features"]
        return [standardised(read(self.scaler(seen))) for seen in (pairs.before, pairs.after)]

    def _forward_error(self, pairs: Pairs, before: jax.Array, after: jax.Array) -> jax.Array:
        predicted = self.networks["forward"](before, self.scaler.action(pairs.action))
        return jnp.square(after - predicted).sum(-1) / 2
