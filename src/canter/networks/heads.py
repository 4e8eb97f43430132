"""Policy heads: the base class, and the heads whose output is an `ActionDistribution`."""

import abc
from typing import ClassVar, Generic, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.actions import ActionCodec
from canter.core.records import Action
from canter.core.tensors import static, stored
from canter.core.trees import filled
from canter.maths.distributions import ActionDistribution, Branches, Gaussian, by_branch, is_tied
from canter.networks.body import Body, new_body
from canter.networks.layers import Dense, Initialiser
from canter.networks.settings import NetworkSettings

LOG_STD_RANGE = (-10.0, 2.0)
_GAIN = 0.01
"""Small, so that a new policy has means near zero and nearly uniform choices in every state."""


Distribution = TypeVar("Distribution")


class Head(eqx.Module, Generic[Distribution]):
    """The last part of a policy, which turns features into a distribution over actions.

    A learner names its head's kind in `Learner.head`. A head's arrays are trained and saved, so
    they must be float32; every other field must be `static`. To be exported, a head needs an
    export rule, as `canter.export.heads` describes.
    """

    has_density: ClassVar[bool] = True
    """Whether the distribution has `log_prob`, which `Agent.log_prob` needs."""
    has_own_body: ClassVar[bool] = False
    """Whether the head holds the hidden layers itself, so that the actor's body is empty."""

    @abc.abstractmethod
    def __init__(
        self, features: int, codec: ActionCodec, settings: NetworkSettings, rng: Initialiser
    ) -> None:
        """Build a head for inputs of width `features`.

        `codec.continuous` is the number of continuous dimensions, and `codec.branches` holds the
        number of choices in each branch.
        """

    @classmethod
    def with_body(
        cls,
        features: int,
        goal_size: int,
        codec: ActionCodec,
        settings: NetworkSettings,
        rng: Initialiser,
    ) -> tuple[Body, Self]:
        """Build the actor's hidden layers and a head. `features` is the trunk's output width."""
        body = new_body(features, settings, rng, goal_size)
        return body, cls(body.size, codec, settings, rng)

    @abc.abstractmethod
    def __call__(self, features: jax.Array, mask: jax.Array) -> Distribution:
        """The action distribution for `features[sample, size]`, usually an `ActionDistribution`.

        `mask` is `bool[sample, choices]`, or has width zero if every choice is allowed. Acting
        needs only the distribution's `mode()` and `sample(key)`, which return an `Action`.
        """

    def ties(self, features: jax.Array, mask: jax.Array, tolerance: float) -> Action:
        """Return an `Action` of flags: true where the most likely action is nearly a tie.

        A part of the action is flagged if it beats the next best by a relative margin below
        `tolerance`. An exported model rounds differently and may choose otherwise there, so the
        export check ignores the flagged parts. The flags broadcast against the action. By default
        none is set.
        """
        return Action(jnp.array(False), jnp.array(False))


class StochasticHead(Head[ActionDistribution]):
    """A Gaussian over the continuous action, and a categorical distribution for each branch."""

    mean: Dense = stored("mean")
    log_std: Dense | jax.Array = stored("log_std")
    """A dense layer if the deviation depends on the state, and otherwise a vector."""
    logits: Dense = stored("logits")
    branches: tuple[int, ...] = static()
    squashed: bool = static()
    mean_scale: float = static()
    mean_clip: float | None = static()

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
        self.mean_clip = settings.mean_clip

    def __call__(self, features: jax.Array, mask: jax.Array) -> ActionDistribution:
        log_std = self.log_std
        if isinstance(log_std, Dense):
            log_std = jnp.clip(log_std(features), *LOG_STD_RANGE)
        mean = self.mean(features) * self.mean_scale
        if self.mean_clip:
            mean = jnp.clip(mean, -self.mean_clip, self.mean_clip)
        return ActionDistribution(
            Gaussian(mean, log_std, self.squashed),
            Branches.from_logits(self.logits(features), self.branches, mask),
        )

    def ties(self, features: jax.Array, mask: jax.Array, tolerance: float) -> Action:
        return _branch_ties(self.logits(features), self.branches, mask, tolerance)


class GreedyHead(Head[ActionDistribution]):
    """A deterministic action with exploration noise, for DQN, PQN, DDPG and TD3.

    Continuous actions get Gaussian noise, and discrete branches are epsilon-greedy. The learner
    sets the amount of noise with `Policy.with_noise`; no gradient trains it.
    """

    mean: Dense = stored("mean")
    logits: Dense = stored("logits")
    """The layer that outputs the Q-value of each discrete choice."""
    noise: jax.Array = stored("noise")
    """A scalar: the Gaussian noise's deviation, and also each branch's epsilon."""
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
            Branches.epsilon_greedy(self.logits(features), self.branches, mask, noise),
        )

    def ties(self, features: jax.Array, mask: jax.Array, tolerance: float) -> Action:
        return _branch_ties(self.logits(features), self.branches, mask, tolerance)


def _branch_ties(
    logits: jax.Array, branches: tuple[int, ...], mask: jax.Array, tolerance: float
) -> Action:
    logits = jnp.where(mask, logits, -jnp.inf) if mask.size else logits
    return Action(jnp.array(False), is_tied(by_branch(logits, branches, -jnp.inf), tolerance))
