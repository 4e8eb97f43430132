"""Soft Q-learning's head: a sampler with no density, and the Q-function that trains it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.core.actions import ActionCodec
from canter.core.errors import SettingError
from canter.core.records import Action
from canter.core.tensors import stored
from canter.core.trees import filled
from canter.maths.distributions import is_tied
from canter.networks.body import MLP
from canter.networks.heads import Head
from canter.networks.layers import Dense, Initialiser
from canter.networks.settings import NetworkSettings

CANDIDATES = 32
"""The number of fixed noise vectors. The deterministic action is the best one sampled from them."""


class PairedMLP(eqx.Module):
    """An MLP that reads a state's features concatenated with an action or noise vector.

    Each state is paired with several such vectors, called particles.
    """

    body: MLP = stored("body")
    head: Dense = stored("head")

    def __call__(self, features: jax.Array, vectors: jax.Array) -> jax.Array:
        """The outputs `[sample, particle, output]` for each pair of a state and a vector.

        `features` is `[sample, size]`, and `vectors` is `[sample, particle, width]`.
        """
        return self.head(self.hidden(features, vectors))

    def hidden(self, features: jax.Array, vectors: jax.Array) -> jax.Array:
        """The last hidden layer's output for each pair, `[sample, particle, units]`."""
        repeated = jnp.repeat(features, vectors.shape[1], axis=0)
        pairs = jnp.concatenate([repeated, vectors.reshape(len(repeated), -1)], axis=-1)
        return self.body(pairs).reshape(*vectors.shape[:2], -1)


class QTerm(NamedTuple):
    """One term of the weighted sum of Q-functions that a sampler targets, with its input."""

    network: PairedMLP
    features: jax.Array
    weight: float = 1.0


class ImplicitDistribution(NamedTuple):
    """A distribution over continuous actions that can be sampled but has no density.

    A sample is the sampler network's output for Gaussian noise, passed through tanh.
    """

    sampler: PairedMLP
    features: jax.Array
    fixed_noise: jax.Array
    terms: Sequence[QTerm]

    def particles(self, key: jax.Array, count: int) -> jax.Array:
        """`count` samples for each state, before tanh: `[sample, count, dimension]`."""
        shape = (len(self.features), count, self.fixed_noise.shape[-1])
        return self.sampler(self.features, jax.random.normal(key, shape))

    def values(self, actions: jax.Array) -> jax.Array:
        """The Q-values `[sample, particle]` of `actions[sample, particle, dimension]`."""
        values = [weight * network(x, actions)[..., 0] for network, x, weight in self.terms]
        return jnp.stack(values).sum(0)

    def sample(self, key: jax.Array) -> Action:
        return _action(jnp.tanh(self.particles(key, 1)[:, 0]))

    def candidates(self) -> jax.Array:
        """Return the action for each fixed noise vector, `[sample, CANDIDATES, dimension]`."""
        noise = jnp.broadcast_to(self.fixed_noise, (len(self.features), *self.fixed_noise.shape))
        return jnp.tanh(self.sampler(self.features, noise))

    def mode(self) -> Action:
        """The candidate action with the highest Q-value."""
        actions = self.candidates()
        return _action(actions[jnp.arange(len(actions)), self.values(actions).argmax(1)])

    def ties(self, tolerance: float) -> Action:
        """Flag each whole action whose two best candidates nearly tie in value. See `Head.ties`."""
        return Action(is_tied(self.values(self.candidates()), tolerance)[:, None], jnp.array(False))


class SamplerHead(Head[ImplicitDistribution]):
    """Soft Q-learning's head: a network that turns noise into actions, and a Q-network.

    Noise and actions must pass through every hidden layer, so each network has its own layers.
    """

    has_density = False
    has_own_body = True

    sampler: PairedMLP = stored("sampler")
    q: PairedMLP | None = stored("q")
    """The Q-network. None in a composed policy, which uses the Q-networks of its parents."""
    fixed_noise: jax.Array = stored("fixed_noise")
    """`[CANDIDATES, dimensions]`, drawn once, so that the deterministic action is repeatable."""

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

    @classmethod
    def with_body(
        cls,
        features: int,
        goal_size: int,
        codec: ActionCodec,
        settings: NetworkSettings,
        rng: Initialiser,
    ) -> tuple[MLP, Self]:
        if settings.residual:
            problem = "soft Q's networks have no residual blocks. Turn this off, or use sac."
            raise SettingError("network.residual", problem)
        empty = MLP(features, NetworkSettings(hidden=()), rng)
        return empty, cls(features, goal_size, codec.continuous, settings, rng)

    def __call__(self, features: jax.Array, mask: jax.Array) -> ImplicitDistribution:
        terms = [QTerm(self.q, features)] if self.q else []
        return ImplicitDistribution(self.sampler, features, self.fixed_noise, terms)

    def ties(self, features: jax.Array, mask: jax.Array, tolerance: float) -> Action:
        return self(features, mask).ties(tolerance)


def _action(continuous: jax.Array) -> Action:
    return Action(continuous, jnp.zeros((len(continuous), 0), jnp.int32))
