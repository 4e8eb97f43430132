"""Random network distillation (Burda et al. 2019): a reward for rarely seen observations."""

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.records import Metrics
from canter.core.tensors import stored
from canter.networks.layers import Dense, Initialiser
from canter.networks.preprocessing import Inputs
from canter.rewards.base import Context
from canter.rewards.features import FeatureNetwork, Pairs
from canter.rewards.learned import LearnedSettings
from canter.rewards.novelty import Novelty

_FREQUENCY = 3


class Embedding(eqx.Module):
    """A network from an observation to a vector: RND's fixed target, or its trained predictor."""

    features: FeatureNetwork = stored("reader")
    head: Dense = stored("head")

    def __init__(self, context: Context, rng: Initialiser) -> None:
        self.features = FeatureNetwork(context, rng)
        self.head = Dense(self.features.body.size, self.features.body.size, rng)

    def __call__(self, inputs: Inputs) -> jax.Array:
        return self.head(self.features(inputs))


class RND(Novelty):
    """A reward that is the error of one network in predicting a fixed, random network."""

    @classmethod
    def build(
        cls, settings: LearnedSettings, context: Context, rng: Initialiser
    ) -> dict[str, Embedding]:
        return {name: Embedding(context, rng) for name in ("target", "predictor")}

    def raw(self, pairs: Pairs) -> jax.Array:
        inputs = self.scaler(pairs.after)
        # The sine makes the target equally hard to predict everywhere. A plain network is hardest
        # to predict where its inputs are largest, and so would reward extreme observations more
        # than novel ones.
        target = jax.lax.stop_gradient(jnp.sin(_FREQUENCY * self.networks["target"](inputs)))
        return jnp.square(self.networks["predictor"](inputs) - target).sum(-1)

    def loss(
        self, pairs: Pairs, demos: Pairs | None, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, Metrics]:
        errors = self.raw(pairs)
        return weighted_mean(errors, pairs.weights), errors, {}
