"""From features to a distribution over actions."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.actions import ActionCodec
from canter.core.tensors import static, stored
from canter.core.trees import filled
from canter.maths.distributions import ActionDistribution, Branches, Gaussian
from canter.networks.layers import Dense, Initialiser
from canter.networks.settings import NetworkSettings

LOG_STD_RANGE = (-10.0, 2.0)
_GAIN = 0.01
"""Small, so that a new policy is centred and uniform whatever it sees."""


class StochasticHead(eqx.Module):
    """A Gaussian for the continuous half and a categorical for each branch."""

    mean: Dense = stored("mean")
    log_std: Dense | jax.Array = stored("log_std")
    logits: Dense = stored("logits")
    branches: tuple[int, ...] = static()
    squashed: bool = static()
    mean_scale: float = static()

    def __init__(
        self, features: int, codec: ActionCodec, settings: NetworkSettings, rng: Initialiser
    ) -> None:
        self.mean = Dense(features, codec.continuous, rng, _GAIN)
        self.log_std = (
            Dense(features, codec.continuous, rng, _GAIN, bias=settings.log_std)
            if settings.deviation == "state"
            else filled(settings.log_std, codec.continuous)
        )
        self.logits = Dense(features, sum(codec.branches), rng, _GAIN)
        self.branches = codec.branches
        self.squashed, self.mean_scale = settings.squash, settings.mean_scale

    def __call__(self, features: jax.Array, mask: jax.Array) -> ActionDistribution:
        log_std = self.log_std
        if isinstance(log_std, Dense):
            log_std = jnp.clip(log_std(features), *LOG_STD_RANGE)
        return ActionDistribution(
            Gaussian(self.mean(features) * self.mean_scale, log_std, self.squashed),
            Branches.from_logits(self.logits(features), self.branches, mask),
        )


class GreedyHead(eqx.Module):
    """One best action, and exploration around it that the learner sets and no gradient trains."""

    mean: Dense = stored("mean")
    logits: Dense = stored("logits")
    """Each choice's value."""
    noise: jax.Array = stored("noise")
    """The deviation of a continuous action, and the chance that a branch chooses at random."""
    branches: tuple[int, ...] = static()

    def __init__(
        self, features: int, codec: ActionCodec, settings: NetworkSettings, rng: Initialiser
    ) -> None:
        self.mean = Dense(features, codec.continuous, rng, _GAIN)
        self.logits = Dense(features, sum(codec.branches), rng, _GAIN)
        self.noise = filled(0)
        self.branches = codec.branches

    def __call__(self, features: jax.Array, mask: jax.Array) -> ActionDistribution:
        noise = jax.lax.stop_gradient(self.noise)
        log_std = jnp.maximum(jnp.log(noise), LOG_STD_RANGE[0])
        return ActionDistribution(
            Gaussian(jnp.tanh(self.mean(features)), log_std, squashed=False),
            Branches.nearly_greedy(self.logits(features), self.branches, mask, noise),
        )


HeadKind = Literal["stochastic", "greedy", "sampler"]
HEADS: dict[str, type[StochasticHead | GreedyHead]] = {
    "stochastic": StochasticHead,
    "greedy": GreedyHead,
}
