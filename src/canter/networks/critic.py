"""Value networks."""

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.tensors import stored
from canter.networks.layers import MLP, Dense, Initialiser
from canter.networks.settings import NetworkSettings


class Critic(eqx.Module):
    """One value for each reward stream: of a state, or of a state and an action."""

    body: MLP = stored("body")
    head: Dense = stored("head")

    def __init__(
        self, inputs: int, streams: int, settings: NetworkSettings, rng: Initialiser
    ) -> None:
        self.body = MLP(inputs, settings, rng)
        self.head = Dense(self.body.size, streams, rng)

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        """From arrays `[..., width]`, which are joined, to `[..., stream]`."""
        return self.head(self.body(jnp.concatenate(inputs, axis=-1)))
