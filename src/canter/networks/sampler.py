"""Soft Q-learning's head: a sampler with no density, and the Q-function that it follows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.records import Action
from canter.core.tensors import stored
from canter.core.trees import filled
from canter.networks.body import MLP
from canter.networks.layers import Dense, Initialiser
from canter.networks.settings import NetworkSettings

CANDIDATES = 32
"""The fixed samples of which the deterministic action is the best."""


class PairedMLP(eqx.Module):
    """A network over a state's features, each paired with several vectors: actions, or noise."""

    body: MLP = stored("body")
    head: Dense = stored("head")

    def __call__(self, features: jax.Array, vectors: jax.Array) -> jax.Array:
        """From `[sample, size]` and `[sample, particle, width]` to `[sample, particle, output]`."""
        return self.head(self.hidden(features, vectors))

    def hidden(self, features: jax.Array, vectors: jax.Array) -> jax.Array:
        repeated = jnp.repeat(features, vectors.shape[1], axis=0)
        pairs = jnp.concatenate([repeated, vectors.reshape(len(repeated), -1)], axis=-1)
        return self.body(pairs).reshape(*vectors.shape[:2], -1)


class QTerm(NamedTuple):
    """One of the Q-functions whose weighted sum a sampler follows."""

    network: PairedMLP
    features: jax.Array
    weight: float = 1.0


class ImplicitDistribution(NamedTuple):
    """A distribution over `[sample]` actions that can only be drawn from."""

    sampler: PairedMLP
    features: jax.Array
    fixed_noise: jax.Array
    terms: Sequence[QTerm]

    def particles(self, key: jax.Array, count: int) -> jax.Array:
        """`[sample, count, dimension]`, before tanh."""
        shape = (len(self.features), count, self.fixed_noise.shape[-1])
        return self.sampler(self.features, jax.random.normal(key, shape))

    def values(self, actions: jax.Array) -> jax.Array:
        """From `[sample, particle, dimension]` to `[sample, particle]`."""
        values = [weight * network(x, actions)[..., 0] for network, x, weight in self.terms]
        return jnp.stack(values).sum(0)

    def sample(self, key: jax.Array) -> Action:
        return _action(jnp.tanh(self.particles(key, 1)[:, 0]))

    def candidates(self) -> jax.Array:
        """`[sample, CANDIDATES, dimension]`: the actions that the fixed noise gives."""
        noise = jnp.broadcast_to(self.fixed_noise, (len(self.features), *self.fixed_noise.shape))
        return jnp.tanh(self.sampler(self.features, noise))

    def mode(self) -> Action:
        actions = self.candidates()
        return _action(actions[jnp.arange(len(actions)), self.values(actions).argmax(1)])


class SamplerHead(eqx.Module):
    """Noise and actions must pass through every dense layer, so it holds those itself."""

    sampler: PairedMLP = stored("sampler")
    q: PairedMLP | None = stored("q")
    """None in a composed policy, which follows those of its parents."""
    fixed_noise: jax.Array = stored("fixed_noise")

    def __init__(
        self,
        features: int,
        goal_size: int,
        dimensions: int,
        settings: NetworkSettings,
        rng: Initialiser,
    ) -> None:
        def paired(outputs: int, gain: float) -> PairedMLP:
            body = MLP(features + dimensions, settings, rng, goal_size)
            return PairedMLP(body, Dense(body.size, outputs, rng, gain))

        self.sampler, self.q = paired(dimensions, gain=0.5), paired(1, gain=0.1)
        shape = CANDIDATES, dimensions
        noise: Any = rng.standard_normal(shape, np.float32) if rng else filled(0, *shape)
        self.fixed_noise = noise

    def __call__(self, features: jax.Array, mask: jax.Array) -> Any:
        """An `ImplicitDistribution`, which has `mode` and `sample` but no density."""
        terms = [QTerm(self.q, features)] if self.q else []
        return ImplicitDistribution(self.sampler, features, self.fixed_noise, terms)


def _action(continuous: jax.Array) -> Action:
    return Action(continuous, jnp.zeros((len(continuous), 0), jnp.int32))
