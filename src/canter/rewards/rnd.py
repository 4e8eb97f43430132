"""Random network distillation (Burda et al. 2019): it pays for what is rarely seen."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.records import Metrics
from canter.core.tensors import stored
from canter.networks.layers import Dense, Initialiser
from canter.networks.preprocessing import Inputs
from canter.rewards.base import Context
from canter.rewards.novelty import Novelty
from canter.rewards.reader import Pairs, Reader

_FREQUENCY = 3


class Embedding(eqx.Module):
    reader: Reader = stored("reader")
    head: Dense = stored("head")

    def __init__(self, context: Context, rng: Initialiser) -> None:
        self.reader = Reader(context, rng)
        self.head = Dense(self.reader.body.size, self.reader.body.size, rng)

    def __call__(self, inputs: Inputs) -> jax.Array:
        return self.head(self.reader(inputs))


class RND(Novelty):
    """The error with which one network predicts another, which is random and never trained."""

    @classmethod
    def build(cls, settings: Any, context: Context, rng: Initialiser) -> dict[str, Embedding]:
        return {name: Embedding(context, rng) for name in ("target", "predictor")}

    def raw(self, pairs: Pairs) -> jax.Array:
        inputs = self.eye(pairs.after)
        # Waves are equally hard to predict everywhere. A plain network is hardest where its inputs
        # are largest, and so would pay for extremes more than for news.
        target = jax.lax.stop_gradient(jnp.sin(_FREQUENCY * self.networks["target"](inputs)))
        return jnp.square(self.networks["predictor"](inputs) - target).sum(-1)

    def loss(
        self, pairs: Pairs, shown: Pairs | None, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, Metrics]:
        errors = self.raw(pairs)
        return weighted_mean(errors, pairs.weights), errors, {}
