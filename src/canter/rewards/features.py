"""Preprocessing and feature networks for learned rewards, which share no policy weights."""

from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.records import Action, Observation
from canter.core.tensors import static, stored
from canter.core.trees import merge_leading, take, updated
from canter.networks.body import MLP
from canter.networks.layers import Initialiser
from canter.networks.memory import encode_action
from canter.networks.preprocessing import Inputs, Preprocessor
from canter.networks.trunk import Encoders, Trunk
from canter.rewards.base import Context


class Pairs(NamedTuple):
    """One-step transitions along one `[sample]` axis. Padding has a weight of zero."""

    before: Observation
    action: Action
    after: Observation
    terminal: jax.Array
    weights: jax.Array


class InputScaler(eqx.Module):
    """Normalises observations and encodes actions for a learned reward. No gradient trains it."""

    preprocessor: Preprocessor = stored("normaliser")
    behaviour: Behaviour = static()

    def __call__(self, observation: Observation) -> Inputs:
        """Return normalised inputs `[1, sample]` for `[sample]` observations."""
        count = len(next(iter(observation.values())))
        first = jnp.zeros((1, count), bool)
        return self.preprocessor(take(observation, None), jnp.zeros((1, count, 0)), first)

    def action(self, action: Action) -> jax.Array:
        """Return `[sample, size]` actions, clipped to their bounds and with one-hot choices."""
        codec = self.behaviour.codec
        taken = updated(action, continuous=jnp.clip(action.continuous, *codec.limits))
        return encode_action(taken, codec.branches)

    def including(self, pairs: Pairs) -> Self:
        """Return the scaler with its statistics updated by the transitions' next observations."""
        is_stacked = self.preprocessor.plan[0].frames > 1
        newest = take(pairs.after, (slice(None), -1)) if is_stacked else pairs.after
        preprocessor = self.preprocessor.including(*take((newest, pairs.weights > 0), None))
        return updated(self, preprocessor=preprocessor)


class FeatureNetwork(eqx.Module):
    """A learned reward's network body: encoders, attention and dense layers, with no memory."""

    encoders: Encoders = stored("encoder")
    trunk: Trunk = stored("trunk")
    body: MLP = stored("body")

    def __init__(self, context: Context, rng: Initialiser, beside: int = 0) -> None:
        """`beside` is the width of an extra input to the dense layers, such as an action."""
        plan, network = context.plan, context.network
        self.encoders = Encoders(plan, rng)
        self.trunk = Trunk(plan, self.encoders, 0, network, rng)
        self.body = MLP(self.trunk.size + beside, network, rng)

    def __call__(self, inputs: Inputs, *beside: jax.Array) -> jax.Array:
        """Return the features `[sample, body.size]`."""
        return self._from_encoded(self.encoders(inputs), *beside)

    def from_floats(self, leaves: dict[str, jax.Array], *beside: jax.Array) -> jax.Array:
        """Return the features `[sample, body.size]` for `leaves` that came from `as_floats`.

        Unlike `__call__`, this can be differentiated with respect to the observation.
        """
        encoded = {name: encoder(leaves[name]) for name, encoder in self.encoders.by_leaf.items()}
        first = jnp.zeros((1, len(next(iter(leaves.values())))), bool)
        return self._from_encoded(Inputs(take(leaves | encoded, None), {}, first), *beside)

    def _from_encoded(self, inputs: Inputs, *beside: jax.Array) -> jax.Array:
        features, _ = self.trunk(inputs, jnp.zeros((inputs.first.size, 0)))
        return self.body(jnp.concatenate([features, *beside], axis=-1))


def as_floats(inputs: Inputs) -> dict[str, jax.Array]:
    """Return every leaf of `inputs`, images included, as preprocessed `float32[sample, ...]`."""
    images = {
        name: leaf.prepared(merge_leading(leaf.raw)) for name, leaf in inputs.unencoded.items()
    }
    return merge_leading(inputs.leaves) | images
