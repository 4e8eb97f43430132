"""The base of GAIL, curiosity and RND: rewards from networks that train beside the learner."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp

from canter.core.devices import per_device, weighted_mean
from canter.core.hyperparameters import traced
from canter.core.records import Metrics, Window
from canter.core.repetition import repeat
from canter.core.settings import Count, Number, Values, setting
from canter.core.tensors import stored
from canter.core.trees import PyTree, filled, merge_leading, take, updated
from canter.experience.demonstrations import Demonstrations
from canter.experience.tape import Tape
from canter.maths.optimiser import Adam
from canter.networks.layers import Initialiser
from canter.networks.preprocessing import Preprocessor
from canter.networks.settings import Activation, Width
from canter.rewards.base import Context, Reward, RewardSettings
from canter.rewards.features import InputScaler, Pairs

CLIP = 10.0
"""A normalised reward is at most this many times the mean reward."""
_MEMORY = 20
"""The number of gradient steps over which the mean reward is averaged."""


class LearnedSettings(RewardSettings):
    """The keys that the sections of `gail`, `curiosity` and `rnd` share."""

    gamma: Number = setting(0.99, "The discount for each decision.", traced=True, ge=0, lt=1)
    unit: Literal["return", "step", "raw"] = setting(
        "return",
        "What is scaled to about 1: the discounted `return`, each `step`'s reward, or nothing.",
    )
    hidden: tuple[Width, ...] = setting(
        (64, 64), "Widths of the reward's dense layers.", fixed=True, min_length=1, max_length=64
    )
    activation: Activation = setting("relu", "The activation after each dense layer.", fixed=True)
    normalize: bool = setting(True, "Standardise the Box observations that are read.", fixed=True)
    learning_rate: Number = setting(1e-3, "Adam's step size.", traced=True, ge=0)
    batch: Count = setting(256, "Decisions in each gradient step.", ge=1)
    updates_per_step: Number = setting(
        0.004, "Gradient steps for each agent decision, rounded up in each iteration.",
        traced=True, gt=0,
    )  # fmt: skip


class LearnedReward(Reward):
    """A reward that is computed by `networks`, which minimise a loss on the agent's transitions.

    A subclass defines `build`, `raw` and `loss`. This class trains the networks and scales the
    reward.
    """

    replay_defaults: ClassVar[Values] = {"unit": "step"}

    scaler: InputScaler = stored("eye")
    networks: PyTree = stored("networks")
    optimiser: Adam = stored("optimiser")
    mean_reward: jax.Array = stored("usual")
    """A moving average of the raw reward, by which `scaled` divides."""
    settings: LearnedSettings = traced()

    @classmethod
    def create(cls, settings: LearnedSettings, context: Context, rng: Initialiser) -> Self:
        own = settings.model_dump(include={"hidden", "activation", "normalize"})
        plain = {"memory": 0, "layer_norm": False, "image_features": 0}
        network = context.network.model_copy(update=own | plain)
        context = dataclasses.replace(context, network=network)
        networks = cls.build(settings, context, rng)
        # An element that is constant in the demonstrations may be the very one that distinguishes
        # the agent from the expert, so constants are not ignored.
        preprocessor = Preprocessor(context.plan, network.normalizer, ignores_constants=False)
        scaler = InputScaler(preprocessor, context.behaviour)
        return cls(
            settings=settings,
            scaler=scaler,
            networks=networks,
            optimiser=Adam(networks),
            mean_reward=filled(0),
        )

    @classmethod
    @abc.abstractmethod
    def build(cls, settings: Any, context: Context, rng: Initialiser) -> PyTree:
        """Return new `networks`, of the sizes in `context.network`."""

    @abc.abstractmethod
    def raw(self, pairs: Pairs) -> jax.Array:
        """Return the unscaled rewards `[sample]`, which are never negative."""

    @abc.abstractmethod
    def loss(
        self, pairs: Pairs, demos: Pairs | None, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, Metrics]:
        """Return the scalar loss, the raw rewards of `pairs`, and metrics.

        `demos` is a batch of demonstrated transitions, if this reward has demonstrations.
        """

    def batch_from(self, fresh: Pairs, key: jax.Array) -> tuple[Self, Pairs]:
        """Return the updated reward object, and the transitions for one gradient step.

        `fresh` was just sampled from the tape, and by default is returned as it is. A subclass may
        mix in transitions that it has stored.
        """
        return self, fresh

    def after_step(self, metrics: Metrics) -> Self:
        """Return the reward object with any non-gradient state updated. By default there is none.

        This is called after each gradient step, with that step's `metrics`.
        """
        return self

    def __call__(self, window: Window) -> jax.Array:
        return self.scaled(self.raw(pairs_of(window))).reshape(window.valid.shape)

    @property
    def later_steps(self) -> jax.Array:
        """The sum of the discounts of all later steps: gamma / (1 - gamma)."""
        gamma = self.settings.gamma
        return gamma / jnp.maximum(1 - gamma, 1e-8)  # In float32, a gamma below 1 may round to 1.

    def scaled(self, raw: jax.Array) -> jax.Array:
        """Scale `raw` rewards so that a step or a return is about 1, as `settings.unit` says."""
        unit, gamma = self.settings.unit, self.settings.gamma
        if unit == "raw":
            return raw
        relative = jnp.minimum(raw / jnp.maximum(self.mean_reward, 1e-20), CLIP)
        return relative * (1 - gamma if unit == "return" else 1)

    def trained(
        self,
        tape: Tape,
        demonstrations: Demonstrations | None,
        decisions: jax.Array,
        key: jax.Array,
    ) -> tuple[Self, Metrics]:
        settings = self.settings

        def draw(tape: Tape, key: jax.Array) -> Pairs:
            return pairs_of(tape.window(*tape.ring.draw(key, per_device(settings.batch)), 1))

        def step(reward: Self, index: jax.Array) -> tuple[Self, Metrics]:
            own_key, other_key, loss_key = jax.random.split(jax.random.fold_in(key, index), 3)
            demos = draw(demonstrations.tape, other_key) if demonstrations else None
            reward, pairs = reward.batch_from(draw(tape, own_key), other_key)
            return reward._stepped(pairs, demos, loss_key)

        return repeat(step, self, jnp.ceil(decisions * settings.updates_per_step).astype(jnp.int32))

    def _stepped(self, pairs: Pairs, demos: Pairs | None, key: jax.Array) -> tuple[Self, Metrics]:
        # Demonstrations set the scale where there are any, since they do not drift.
        reward = updated(self, scaler=self.scaler.including(demos or pairs))

        def loss(networks: PyTree) -> tuple[jax.Array, Metrics]:
            total, raw, metrics = updated(reward, networks=networks).loss(pairs, demos, key)
            return total, metrics | {"loss": total, "reward": weighted_mean(raw, pairs.weights)}

        gradient, metrics = jax.grad(loss, has_aux=True)(self.networks)
        rate = self.settings.learning_rate
        networks, optimiser = self.optimiser.step(self.networks, gradient, rate)
        usual = self.mean_reward + (metrics["reward"] - self.mean_reward) / jnp.minimum(
            optimiser.count, _MEMORY
        )
        reward = updated(reward, networks=networks, optimiser=optimiser, mean_reward=usual)
        return reward.after_step(metrics), metrics


def pairs_of(window: Window) -> Pairs:
    """Flatten a window into its `[length * batch]` one-step transitions."""
    rows = window.rows
    before = take(rows.policy_input.observation, slice(-1))
    later = take((rows.action, rows.policy_input.observation, rows.terminal), slice(1, None))
    return Pairs(*merge_leading((before, *later, window.valid.astype(jnp.float32))))
