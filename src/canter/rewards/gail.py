"""Adversarial imitation (Ho and Ermon 2016), with an optional bottleneck (Peng et al. 2019)."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean, weighted_means
from canter.core.hyperparameters import is_nonzero
from canter.core.records import Metrics, Window
from canter.core.settings import Count, Number, setting
from canter.core.tensors import stored
from canter.core.trees import filled, updated
from canter.experience.demonstrations import DemoSettings
from canter.networks.layers import Dense, Initialiser
from canter.networks.preprocessing import Inputs
from canter.rewards.base import Context
from canter.rewards.learned import LearnedReward, LearnedSettings, pairs_of
from canter.rewards.reader import Pairs, Reader, as_floats

_DUAL_RATE, _ENDINGS_RATE = 5e-4, 0.01
_ROOMY = 12
"""With fewer observed values the two sides lie close, and only a steeper slope parts them."""


class GAILSettings(DemoSettings, LearnedSettings):
    actions: bool = setting(
        True, "It judges actions too, and not just where they lead.", fixed=True
    )
    gradient_penalty: Number = setting(
        10.0, "The weight of the penalty on a discriminator that is too steep.",
        traced="unless zero", ge=0,
    )  # fmt: skip
    steepest: Number | None = setting(
        None, "The slope of its log-odds above which that begins. Null: 1, or more for few inputs.",
        traced=True, gt=0,
    )  # fmt: skip
    endings: bool = setting(
        True, "Pay for terminating as the demonstrations do. Otherwise survival always pays."
    )
    bottleneck: Count = setting(
        0, "The width of VAIL's noisy code. 0 turns it off.", fixed=True, ge=0, le=2**16
    )
    information: Number = setting(
        0.5, "The KL divergence that this code is held to.", traced=True, gt=0
    )


class Bottleneck(eqx.Module):
    mean: Dense = stored("mean")
    log_std: jax.Array = stored("log_std")
    price: jax.Array = stored("price")
    """The weight of its divergence in the loss, which dual ascent sets."""

    def divergence(self, means: jax.Array) -> jax.Array:
        """Twice that of the codes from a standard normal, as ML-Agents counts it."""
        return (jnp.square(means) + jnp.expm1(2 * self.log_std) - 2 * self.log_std).sum(-1)


class Endings(eqx.Module):
    """The log-odds that a termination is a demonstration's, and not the agent's."""

    shares: jax.Array = stored("shares")
    """Of the agent's steps and of demonstrated ones, how many terminate, of late."""
    place: Dense = stored("place")
    """Terminations are too rare to learn much from, so it only adds what their place says."""

    def __call__(self, hidden: jax.Array) -> jax.Array:
        # Nor may they bend the features that all other steps are judged by.
        hidden, (ours, theirs) = jax.lax.stop_gradient((hidden, jnp.log(self.shares + 1e-6)))
        return self.place(hidden)[:, 0] + theirs - ours


class Discriminator(eqx.Module):
    reader: Reader = stored("reader")
    bottleneck: Bottleneck | None = stored("bottleneck")
    head: Dense = stored("head")
    """The log-odds that a step is a demonstration's."""
    endings: Endings = stored("endings")

    def code(self, hidden: jax.Array) -> jax.Array:
        return self.bottleneck.mean(hidden) if self.bottleneck else hidden

    def log_odds(self, hidden: jax.Array, key: jax.Array | None = None) -> jax.Array:
        code = self.code(hidden)
        if self.bottleneck and key is not None:
            code += jnp.exp(self.bottleneck.log_std) * jax.random.normal(key, code.shape)
        return self.head(code)[:, 0]


class GAIL(LearnedReward):
    """A step earns -log(1 - D), which is positive, so that by itself it pays for staying alive.

    So a termination leads to an absorbing state (Kostrikov et al. 2019) that earns for ever: the
    usual reward if both sides end there equally often, and from none to twice that if not.
    """

    Settings = GAILSettings
    replay_defaults: ClassVar[dict[str, Any]] = {"unit": "raw", "updates_per_step": 0.06}

    @classmethod
    def build(cls, settings: GAILSettings, context: Context, rng: Initialiser) -> Discriminator:
        width, size = settings.bottleneck, context.network.hidden[-1]
        reader = Reader(context, rng, beside=context.action_size * settings.actions)
        bottleneck = Bottleneck(Dense(size, width, rng, 0.1), filled(0, width), filled(0))
        head = Dense(width or size, 1, rng, 0.2)
        endings = Endings(filled(0, 2), Dense(size, 1, rng, 0))
        return Discriminator(reader, bottleneck if width else None, head, endings)

    def __call__(self, window: Window) -> jax.Array:
        pairs, gamma = pairs_of(window), self.settings.gamma
        hidden = self._hidden(pairs)
        rewards = self.scaled(jax.nn.softplus(self.networks.log_odds(hidden)))
        if self.settings.endings:
            absorbed = 2 * self.scaled(self.usual) * jax.nn.sigmoid(self.networks.endings(hidden))
            rewards += pairs.terminal * gamma / (1 - gamma) * absorbed
        return rewards.reshape(window.valid.shape)

    def raw(self, pairs: Pairs) -> jax.Array:
        return jax.nn.softplus(self.networks.log_odds(self._hidden(pairs)))

    def loss(
        self, pairs: Pairs, shown: Pairs | None, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, Metrics]:
        assert shown
        networks, (noise_key, mix_key) = self.networks, jax.random.split(key)
        both = jax.tree.map(lambda *halves: jnp.concatenate(halves), pairs, shown)
        is_shown = jnp.repeat(jnp.array([False, True]), len(pairs.weights))
        signs, hidden = jnp.where(is_shown, -1, 1), self._hidden(both)
        log_odds = networks.log_odds(hidden, noise_key)
        total = 2 * weighted_mean(jax.nn.softplus(signs * log_odds), both.weights)
        endings = jax.nn.softplus(signs * networks.endings(hidden))
        total += weighted_mean(endings, both.weights * both.terminal)
        terms = {"estimate": jax.nn.sigmoid(log_odds), "endings": both.terminal}
        metrics: Metrics = {}
        for side, is_own in (("agent", ~is_shown), ("expert", is_shown)):
            means = weighted_means(terms, both.weights * is_own)
            metrics |= {f"{side}_{name}": mean for name, mean in means.items()}
        if is_nonzero(self.settings.gradient_penalty):
            metrics["penalty"] = self._penalty(pairs, shown, mix_key)
            total += self.settings.gradient_penalty * metrics["penalty"]
        if bottleneck := networks.bottleneck:
            metrics["kl"] = weighted_mean(
                bottleneck.divergence(networks.code(hidden)), both.weights
            )
            metrics["kl_weight"] = jax.lax.stop_gradient(bottleneck.price)
            total += metrics["kl_weight"] * (metrics["kl"] - self.settings.information)
        return total, jax.nn.softplus(networks.log_odds(hidden[: len(pairs.weights)])), metrics

    def after_step(self, metrics: Metrics) -> Self:
        endings, bottleneck = self.networks.endings, self.networks.bottleneck
        seen = jnp.stack([metrics["agent_endings"], metrics["expert_endings"]])
        endings = updated(endings, shares=endings.shares + _ENDINGS_RATE * (seen - endings.shares))
        if bottleneck:
            price = bottleneck.price + _DUAL_RATE * (metrics["kl"] - self.settings.information)
            bottleneck = updated(bottleneck, price=jnp.maximum(price, 0))
        return updated(
            self, networks=updated(self.networks, endings=endings, bottleneck=bottleneck)
        )

    def _hidden(self, pairs: Pairs) -> jax.Array:
        return self.networks.reader(*self._judged(pairs))

    def _judged(self, pairs: Pairs) -> tuple[Inputs, jax.Array]:
        action = self.eye.action(pairs.action)
        if self.settings.actions:
            return self.eye(pairs.before), action
        return self.eye(pairs.after), action[:, :0]

    def _penalty(self, pairs: Pairs, shown: Pairs, key: jax.Array) -> jax.Array:
        """At random points between the two sides, over every input (Gulrajani et al. 2017)."""
        share, networks = jax.random.uniform(key, pairs.weights.shape), self.networks

        def mixed(ours: jax.Array, theirs: jax.Array) -> jax.Array:
            return ours + jnp.expand_dims(share, range(1, ours.ndim)) * (theirs - ours)

        sides = (
            (as_floats(inputs), action) for inputs, action in map(self._judged, (pairs, shown))
        )
        slopes = jax.grad(lambda x: networks.log_odds(networks.reader.from_floats(*x)).sum())(
            jax.tree.map(mixed, *sides)
        )
        squared = sum(jnp.square(x).sum(range(1, x.ndim)) for x in jax.tree.leaves(slopes))
        inputs = sum(x[0].size for x in slopes[0].values())
        steepest = self.settings.steepest
        steepest = max(_ROOMY / inputs, 1) if steepest is None else steepest
        excess = jnp.sqrt(jnp.maximum(squared / steepest**2, 1)) - 1
        return weighted_mean(jnp.square(excess), pairs.weights * shown.weights)
