"""Adversarial imitation (Ho and Ermon 2016), with an optional bottleneck (Peng et al. 2019)."""

from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean, weighted_means
from canter.core.hyperparameters import is_nonzero, traced
from canter.core.records import Metrics, Window
from canter.core.settings import Count, Number, Values, setting
from canter.core.tensors import stored
from canter.core.trees import filled, updated
from canter.experience.demonstrations import DemoSettings
from canter.networks.layers import Dense, Initialiser
from canter.networks.preprocessing import Inputs
from canter.rewards.base import Context
from canter.rewards.features import FeatureNetwork, Pairs, as_floats
from canter.rewards.learned import LearnedReward, LearnedSettings, pairs_of

_DUAL_RATE, _ENDINGS_RATE = 5e-4, 0.01
_FEW_INPUTS = 12
"""With fewer observed values than this, the default slope limit of the penalty is raised.

Agent and expert samples then lie close together, and need a steeper discriminator.
"""


class GAILSettings(DemoSettings, LearnedSettings):
    """The section of a `gail` reward."""

    actions: bool = setting(
        True, "The discriminator sees observations and actions, not next observations.", fixed=True
    )
    gradient_penalty: Number = setting(
        10.0, "The weight of the penalty on a discriminator that is too steep.",
        traced="unless zero", ge=0,
    )  # fmt: skip
    steepest: Number | None = setting(
        None, "The log-odds' slope at which the penalty begins. Null: 1, or more for few inputs.",
        traced=True, gt=0,
    )  # fmt: skip
    endings: bool = setting(
        True,
        "Reward the agent for terminating as the demonstrations do. Without this, a longer "
        "episode always earns more.",
    )
    bottleneck: Count = setting(
        0, "The width of VAIL's noisy code. 0 turns it off.", fixed=True, ge=0, le=2**16
    )
    information: Number = setting(
        0.5, "The KL divergence that the code is held to.", traced=True, gt=0
    )


class Bottleneck(eqx.Module):
    """VAIL's variational bottleneck: a Gaussian code between the features and the output."""

    mean: Dense = stored("mean")
    log_std: jax.Array = stored("log_std")
    kl_weight: jax.Array = stored("price")
    """The weight of the code's KL divergence in the loss, which dual ascent sets."""

    def divergence(self, means: jax.Array) -> jax.Array:
        """Return twice each code's KL divergence from a standard normal, as ML-Agents counts it."""
        return (jnp.square(means) + jnp.expm1(2 * self.log_std) - 2 * self.log_std).sum(-1)


class TerminationHead(eqx.Module):
    """Predicts the log-odds that a terminal step is the expert's, and not the agent's."""

    shares: jax.Array = stored("shares")
    """`[2]`: moving averages of the share of steps that terminate, the agent's and the expert's."""
    place: Dense = stored("place")
    """A linear term in the step's features. Terminations are too rare to fit a larger model."""

    def __call__(self, hidden: jax.Array) -> jax.Array:
        # Rare terminations must not train the features that all other steps are judged by.
        hidden, (ours, theirs) = jax.lax.stop_gradient((hidden, jnp.log(self.shares + 1e-6)))
        return self.place(hidden)[:, 0] + theirs - ours


class Discriminator(eqx.Module):
    """The network that tells demonstrated steps from the agent's steps."""

    features: FeatureNetwork = stored("reader")
    bottleneck: Bottleneck | None = stored("bottleneck")
    head: Dense = stored("head")
    """The output layer: the log-odds that a step is the expert's."""
    endings: TerminationHead = stored("endings")

    def code(self, hidden: jax.Array) -> jax.Array:
        """Return the mean of the bottleneck's code, or `hidden` if there is no bottleneck."""
        return self.bottleneck.mean(hidden) if self.bottleneck else hidden

    def log_odds(self, hidden: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """Return the log-odds `[sample]` that each step is the expert's, from its features.

        With a `key`, the bottleneck's code is sampled. Otherwise its mean is used.
        """
        code = self.code(hidden)
        if self.bottleneck and key is not None:
            code += jnp.exp(self.bottleneck.log_std) * jax.random.normal(key, code.shape)
        return self.head(code)[:, 0]


class GAIL(LearnedReward):
    """The reward -log(1 - D), where D is a discriminator's probability that a step is expert.

    This reward is always positive, so alone it would favour long episodes. With `settings.endings`,
    a terminal step therefore also gets the discounted return of an absorbing state (Kostrikov et
    al. 2019). That state's reward per step is the mean reward if the agent and the expert terminate
    there equally often. It approaches twice the mean if only the expert does, and zero if only the
    agent does.
    """

    Settings = GAILSettings
    replay_defaults: ClassVar[Values] = {"unit": "raw", "updates_per_step": 0.06}

    networks: Discriminator = stored("networks")
    settings: GAILSettings = traced()

    @classmethod
    def build(cls, settings: GAILSettings, context: Context, rng: Initialiser) -> Discriminator:
        width, size = settings.bottleneck, context.network.hidden[-1]
        features = FeatureNetwork(context, rng, beside=context.action_size * settings.actions)
        bottleneck = Bottleneck(Dense(size, width, rng, 0.1), filled(0, width), filled(0))
        head = Dense(width or size, 1, rng, 0.2)
        endings = TerminationHead(filled(0, 2), Dense(size, 1, rng, 0))
        return Discriminator(features, bottleneck if width else None, head, endings)

    def __call__(self, window: Window) -> jax.Array:
        pairs = pairs_of(window)
        hidden = self._hidden(pairs)
        rewards = self.scaled(jax.nn.softplus(self.networks.log_odds(hidden)))
        if self.settings.endings:
            absorbed = (
                2 * self.scaled(self.mean_reward) * jax.nn.sigmoid(self.networks.endings(hidden))
            )
            rewards += pairs.terminal * self.later_steps * absorbed
        return rewards.reshape(window.valid.shape)

    def raw(self, pairs: Pairs) -> jax.Array:
        return jax.nn.softplus(self.networks.log_odds(self._hidden(pairs)))

    def loss(
        self, pairs: Pairs, demos: Pairs | None, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, Metrics]:
        assert demos
        networks, (noise_key, mix_key) = self.networks, jax.random.split(key)
        both = jax.tree.map(lambda *halves: jnp.concatenate(halves), pairs, demos)
        is_expert = jnp.repeat(jnp.array([False, True]), len(pairs.weights))
        signs, hidden = jnp.where(is_expert, -1, 1), self._hidden(both)
        log_odds = networks.log_odds(hidden, noise_key)
        total = 2 * weighted_mean(jax.nn.softplus(signs * log_odds), both.weights)
        endings = jax.nn.softplus(signs * networks.endings(hidden))
        total += weighted_mean(endings, both.weights * both.terminal)
        terms = {"estimate": jax.nn.sigmoid(log_odds), "endings": both.terminal}
        metrics: Metrics = {}
        for side, is_own in (("agent", ~is_expert), ("expert", is_expert)):
            means = weighted_means(terms, both.weights * is_own)
            metrics |= {f"{side}_{name}": mean for name, mean in means.items()}
        if is_nonzero(self.settings.gradient_penalty):
            metrics["penalty"] = self._penalty(pairs, demos, mix_key)
            total += self.settings.gradient_penalty * metrics["penalty"]
        if bottleneck := networks.bottleneck:
            metrics["kl"] = weighted_mean(
                bottleneck.divergence(networks.code(hidden)), both.weights
            )
            metrics["kl_weight"] = jax.lax.stop_gradient(bottleneck.kl_weight)
            total += metrics["kl_weight"] * (metrics["kl"] - self.settings.information)
        return total, jax.nn.softplus(networks.log_odds(hidden[: len(pairs.weights)])), metrics

    def after_step(self, metrics: Metrics) -> Self:
        endings, bottleneck = self.networks.endings, self.networks.bottleneck
        seen = jnp.stack([metrics["agent_endings"], metrics["expert_endings"]])
        endings = updated(endings, shares=endings.shares + _ENDINGS_RATE * (seen - endings.shares))
        if bottleneck:
            kl_weight = bottleneck.kl_weight + _DUAL_RATE * (
                metrics["kl"] - self.settings.information
            )
            bottleneck = updated(bottleneck, kl_weight=jnp.maximum(kl_weight, 0))
        return updated(
            self, networks=updated(self.networks, endings=endings, bottleneck=bottleneck)
        )

    def _hidden(self, pairs: Pairs) -> jax.Array:
        return self.networks.features(*self._inputs(pairs))

    def _inputs(self, pairs: Pairs) -> tuple[Inputs, jax.Array]:
        """Return the discriminator's inputs: each step's observation and encoded action.

        Without `settings.actions`, these are the next observation and an action of width zero.
        """
        action = self.scaler.action(pairs.action)
        if self.settings.actions:
            return self.scaler(pairs.before), action
        return self.scaler(pairs.after), action[:, :0]

    def _penalty(self, pairs: Pairs, demos: Pairs, key: jax.Array) -> jax.Array:
        """Return the gradient penalty between agent and expert steps (Gulrajani et al. 2017)."""
        share, networks = jax.random.uniform(key, pairs.weights.shape), self.networks

        def mixed(ours: jax.Array, theirs: jax.Array) -> jax.Array:
            return ours + jnp.expand_dims(share, range(1, ours.ndim)) * (theirs - ours)

        sides = (
            (as_floats(inputs), action) for inputs, action in map(self._inputs, (pairs, demos))
        )
        slopes = jax.grad(lambda x: networks.log_odds(networks.features.from_floats(*x)).sum())(
            jax.tree.map(mixed, *sides)
        )
        squared = sum(jnp.square(x).sum(range(1, x.ndim)) for x in jax.tree.leaves(slopes))
        inputs = sum(x[0].size for x in slopes[0].values())
        steepest = self.settings.steepest
        steepest = max(_FEW_INPUTS / inputs, 1) if steepest is None else steepest
        excess = jnp.sqrt(jnp.maximum(squared / steepest**2, 1)) - 1
        return weighted_mean(jnp.square(excess), pairs.weights * demos.weights)
