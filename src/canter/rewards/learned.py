"""What GAIL, curiosity and RND share: networks of their own, their training, and their scale."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp

from canter.core.devices import per_device, weighted_mean
from canter.core.hyperparameters import traced
from canter.core.records import Metrics, Window
from canter.core.repetition import repeat
from canter.core.settings import Count, Number, setting
from canter.core.tensors import stored
from canter.core.trees import filled, merge_leading, take, updated
from canter.experience.demonstrations import Demonstrations
from canter.experience.tape import Tape
from canter.maths.optimiser import Adam
from canter.networks.layers import Initialiser
from canter.networks.preprocessing import Preprocessor
from canter.networks.settings import Activation, Width
from canter.rewards.base import Context, Reward, RewardSettings
from canter.rewards.reader import Eye, Pairs

CLIP = 10.0
"""A normalised reward is at most this many times the usual one."""
_MEMORY = 20
"""The gradient steps over which the usual reward is averaged."""


class LearnedSettings(RewardSettings):
    gamma: Number = setting(0.99, "The discount for each decision.", traced=True, ge=0, lt=1)
    unit: Literal["return", "step", "raw"] = setting(
        "return", "What is scaled to about 1: the discounted `return`, each `step`, or nothing."
    )
    hidden: tuple[Width, ...] = setting(
        (64, 64), "Widths of its dense layers.", fixed=True, min_length=1, max_length=64
    )
    activation: Activation = setting("relu", "What follows each of them.", fixed=True)
    normalize: bool = setting(True, "Standardise the Box observations that it reads.", fixed=True)
    learning_rate: Number = setting(1e-3, "Adam's step size.", traced=True, ge=0)
    batch: Count = setting(256, "Decisions in each of its gradient steps.", ge=1)
    updates_per_step: Number = setting(
        0.004, "Those steps for each agent decision, rounded up in each iteration.",
        traced=True, gt=0,
    )  # fmt: skip


class LearnedReward(Reward):
    """It pays by its `networks`, which minimise a loss on the agent's own transitions."""

    replay_defaults: ClassVar[dict[str, Any]] = {"unit": "step"}

    eye: Eye = stored("eye")
    networks: Any = stored("networks")
    optimiser: Adam = stored("optimiser")
    usual: jax.Array = stored("usual")
    """The mean raw reward of late."""
    settings: Any = traced()

    @classmethod
    def create(cls, settings: LearnedSettings, context: Context, rng: Initialiser) -> Self:
        own = settings.model_dump(include={"hidden", "activation", "normalize"})
        network = context.network.model_copy(update=own | {"memory": 0, "layer_norm": False})
        context = dataclasses.replace(context, network=network)
        networks = cls.build(settings, context, rng)
        # A value that is constant in demonstrations may be the very one that gives the agent away.
        preprocessor = Preprocessor(context.plan, network.normalizer, ignores_constants=False)
        eye = Eye(preprocessor, context.behaviour)
        return cls(
            settings=settings, eye=eye, networks=networks, optimiser=Adam(networks), usual=filled(0)
        )

    @classmethod
    @abc.abstractmethod
    def build(cls, settings: Any, context: Context, rng: Initialiser) -> Any:
        """Its `networks`, as `context.network` describes them."""

    @abc.abstractmethod
    def raw(self, pairs: Pairs) -> jax.Array:
        """`[sample]`, never negative."""

    @abc.abstractmethod
    def loss(
        self, pairs: Pairs, shown: Pairs | None, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, Metrics]:
        """With the raw rewards, which come free. `shown` are demonstrations, if it has any."""

    def batch_from(self, fresh: Pairs, key: jax.Array) -> tuple[Self, Pairs]:
        """What a gradient step trains on."""
        return self, fresh

    def after_step(self, metrics: Metrics) -> Self:
        return self

    def __call__(self, window: Window) -> jax.Array:
        return self.scaled(self.raw(pairs_of(window))).reshape(window.valid.shape)

    def scaled(self, raw: jax.Array) -> jax.Array:
        unit, gamma = self.settings.unit, self.settings.gamma
        if unit == "raw":
            return raw
        relative = jnp.minimum(raw / jnp.maximum(self.usual, 1e-20), CLIP)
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
            shown = draw(demonstrations.tape, other_key) if demonstrations else None
            reward, pairs = reward.batch_from(draw(tape, own_key), other_key)
            return reward._stepped(pairs, shown, loss_key)

        return repeat(step, self, jnp.ceil(decisions * settings.updates_per_step).astype(jnp.int32))

    def _stepped(self, pairs: Pairs, shown: Pairs | None, key: jax.Array) -> tuple[Self, Metrics]:
        # Demonstrations set the scale where there are any, since they do not drift.
        reward = updated(self, eye=self.eye.including(shown or pairs))

        def loss(networks: Any) -> tuple[jax.Array, Metrics]:
            total, raw, metrics = updated(reward, networks=networks).loss(pairs, shown, key)
            return total, metrics | {"loss": total, "reward": weighted_mean(raw, pairs.weights)}

        gradient, metrics = jax.grad(loss, has_aux=True)(self.networks)
        rate = self.settings.learning_rate
        networks, optimiser = self.optimiser.step(self.networks, gradient, rate)
        usual = self.usual + (metrics["reward"] - self.usual) / jnp.minimum(
            optimiser.count, _MEMORY
        )
        reward = updated(reward, networks=networks, optimiser=optimiser, usual=usual)
        return reward.after_step(metrics), metrics


def pairs_of(window: Window) -> Pairs:
    rows = window.rows
    before = take(rows.policy_input.observation, slice(-1))
    later = take((rows.action, rows.policy_input.observation, rows.terminal), slice(1, None))
    return Pairs(*merge_leading((before, *later, window.valid.astype(jnp.float32))))
