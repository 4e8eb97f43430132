"""Soft Q-learning (Haarnoja et al. 2017).

Its action sampler is trained by amortised Stein variational gradient descent (SVGD).
"""

import math
from collections.abc import Collection
from typing import Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import weighted_mean
from canter.core.errors import SettingError
from canter.core.hyperparameters import traced
from canter.core.records import Action, Batch, Metrics, Rows
from canter.core.repetition import trailed
from canter.core.settings import Count, Values, merge, setting
from canter.core.tensors import stored
from canter.core.trees import updated
from canter.learners import replay_defaults
from canter.learners.base import Learner, Problem, Update, refuse_critic_only
from canter.learners.settings import ReplayLearnerSettings, StepFootprint
from canter.learners.transitions import Transitions
from canter.maths.distributions import log_tanh_slope
from canter.maths.optimiser import Adam
from canter.maths.svgd import Kernel, stein_directions
from canter.networks.layers import Dense, Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.sampler import ImplicitDistribution, PairedMLP, SamplerHead
from canter.networks.trunk import Encoders, Trunk


class SoftQSettings(ReplayLearnerSettings):
    """The `learner` section of soft Q-learning.

    The temperature is 1, and `rewards.extrinsic.weight` plays the part of its inverse.
    """

    particles: Count = setting(16, "Samples for each state in a step of the sampler.", ge=4)
    kernel: Kernel = setting(
        "gaussian",
        "The kernel of the sampler's SVGD update. `imq`, the inverse multiquadric, has heavier "
        "tails.",
    )
    value_samples: Count = setting(16, "Uniform actions that estimate a soft value.", ge=1)
    target_every: Count = setting(1, "Updates between two moves of the target network.", ge=1)
    freeze: Literal["none", "q", "sampler"] = setting("none", "A network that is not trained.")
    inherit: Literal["both", "q", "sampler"] = setting(
        "both", "The networks that a warm start copies."
    )

    def step_footprint(self, collected: int) -> StepFootprint:
        passes = max(self.particles, self.value_samples) // 2
        return StepFootprint(self.batch, passes, floats=self.particles**2 // 4)


class SoftQNetwork(eqx.Module):
    """The soft Q-function: the policy's Q-network, plus heads for the streams after the first.

    The policy's Q is the sum of all streams' values. The first stream's value is that sum minus the
    outputs of `stream_heads`.
    """

    shared: Encoders = stored("shared")
    trunk: Trunk = stored("trunk")
    q: PairedMLP = stored("q")
    stream_heads: Dense = stored("further_streams")

    def __call__(self, features: jax.Array, actions: jax.Array) -> jax.Array:
        """Return values `[sample, particle, stream]` of `actions[sample, particle, dimension]`."""
        hidden = self.q.hidden(features, actions)
        stream_heads = self.stream_heads(hidden)
        return jnp.concatenate(
            [self.q.head(hidden) - stream_heads.sum(-1, keepdims=True), stream_heads], -1
        )


class SoftQ(Learner):
    """Soft Q-learning: a soft Q-function, and a network that samples actions from exp(Q).

    The Q-function's loss trains the policy's trunk, which the sampler only reads.
    """

    Settings = SoftQSettings
    defaults = merge(
        replay_defaults.DEFAULTS,
        {"learner": {"batch": 64}, "network": {"hidden": [64, 64], "squash": True}},
        # The reward's scale acts as this learner's inverse temperature, so it is not normalised.
        {"rewards": {"extrinsic": {"normalize": False}}},
    )
    actions = ("continuous",)
    head = "sampler"
    refuses_cloning = "its sampler has no one action to draw to the one that was shown"
    why_no_critic = "its Q-network is part of its policy, which network.hidden sizes"

    policy: Policy = stored("policy")
    stream_heads: Dense = stored("further_streams")
    target: SoftQNetwork = stored("target")
    q_optimiser: Adam = stored("optimiser.q")
    sampler_optimiser: Adam = stored("optimiser.sampler")
    settings: SoftQSettings = traced()

    @classmethod
    def defaults_for(cls, problem: Problem) -> Values:
        return replay_defaults.defaults_for(problem)

    @classmethod
    def create(
        cls, settings: SoftQSettings, problem: Problem, policy: Policy, rng: Initialiser
    ) -> Self:
        refuse_critic_only(policy, settings.kind)
        if not policy.settings.squash:
            raise SettingError("network.squash", "softq's sampler ends in tanh. Set it to true.")
        head = policy.actor.head
        assert isinstance(head, SamplerHead) and head.q
        stream_heads = Dense(head.q.body.size, problem.streams - 1, rng, gain=0.01)
        network = SoftQNetwork(policy.shared, policy.actor.trunk, head.q, stream_heads)
        q_optimiser = Adam(network, settings.max_grad_norm)
        sampler_optimiser = Adam(head.sampler, settings.max_grad_norm)
        return cls(policy, stream_heads, network, q_optimiser, sampler_optimiser, settings)

    @property
    def updates(self) -> jax.Array:
        return jnp.maximum(self.q_optimiser.count, self.sampler_optimiser.count)

    @property
    def network(self) -> SoftQNetwork:
        """The online Q-function, assembled from the policy and the stream heads."""
        assert self._head.q  # Only a composed policy has none.
        return SoftQNetwork(
            self.policy.shared, self.policy.actor.trunk, self._head.q, self.stream_heads
        )

    @property
    def holds_normaliser(self) -> bool:
        return self.settings.freeze != "none"

    def inherits(self, name: str) -> bool:
        is_q = not name.startswith("policy.") or name.startswith("policy.actor.head.q.")
        is_sampler = name.startswith("policy.actor.head.sampler.")
        return {"both": True, "q": not is_sampler, "sampler": not is_q}[self.settings.inherit]

    def check_inherited(self, names: Collection[str]) -> None:
        for key in ("inherit", "freeze"):
            part = getattr(self.settings, key)
            is_found = any(name.startswith(f"policy.actor.head.{part}.") for name in names)
            if part in ("q", "sampler") and not is_found:
                raise SettingError(
                    f"learner.{key}",
                    f"no {part} network is inherited, so a random one would stand in for it. "
                    "Warm-start from a run of softq; a composed run has only a sampler.",
                )

    def with_targets_level(self) -> Self:
        return updated(self, target=self.network)

    def values(self, inputs: Inputs, rows: Rows, action: Action | None) -> jax.Array:
        implicit = self.policy.actor.over(inputs, rows)
        assert isinstance(implicit, ImplicitDistribution)
        action = implicit.mode() if action is None else action
        return self.network(implicit.features, action.continuous[:, None])[:, 0]

    def update(self, batch: Batch, progress: jax.Array, key: jax.Array) -> Update[Self]:
        settings, transitions = self.settings, Transitions.of(batch)
        value_key, particle_key = jax.random.split(key)
        sampler_rate, q_rate = settings.rates(progress)
        gradient, (features, errors, metrics) = jax.grad(self._loss, has_aux=True)(
            self.network, transitions, self.targets(transitions, value_key)
        )
        learner = self if settings.freeze == "q" else self._with_q_stepped(gradient, q_rate)
        if settings.freeze != "sampler":
            learner, more = learner._with_sampler_stepped(
                transitions, features, sampler_rate, particle_key
            )
            metrics |= more
        return Update(learner, metrics, errors)

    def targets(self, transitions: Transitions, key: jax.Array) -> jax.Array:
        """Return the targets `[sample, stream]`, with the soft value of the paper's equation 10."""
        later = updated(self.policy, shared=self.target.shared).read(transitions.later)
        memory = transitions.rows.policy_input.memory[0]
        features = transitions.end_features(self.target.trunk, later, memory)
        count, dimensions = self.settings.value_samples, self.policy.behaviour.codec.continuous
        actions = jax.random.uniform(key, (count, dimensions), minval=-1)
        values = self.target(features, jnp.broadcast_to(actions, (len(features), *actions.shape)))
        totals = values.sum(-1)
        soft = jax.nn.logsumexp(totals, axis=1) - math.log(count) + dimensions * math.log(2)
        # Each stream gets its expected value, and an equal share of the rest, which is entropy.
        expected = (jax.nn.softmax(totals)[..., None] * values).sum(1)
        return transitions.targets(
            expected + ((soft - expected.sum(-1)) / values.shape[-1])[:, None]
        )

    def _loss(
        self, network: SoftQNetwork, transitions: Transitions, targets: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, jax.Array, Metrics]]:
        rows, weights = transitions.rows, transitions.weights
        inputs = updated(self.policy, shared=network.shared).read(rows)
        features, _ = network.trunk(inputs, rows.policy_input.memory[0])
        if self.settings.freeze == "sampler":  # A frozen sampler needs frozen inputs too.
            features = jax.lax.stop_gradient(features)
        values = network(features, transitions.action.continuous[:, None])[:, 0]
        loss = weighted_mean(jnp.square(values - targets).mean(-1) / 2, weights)
        metrics = {"critic/loss": loss, "critic/value": weighted_mean(values.sum(-1), weights)}
        return loss, (features, jnp.abs(values - targets).sum(-1), metrics)

    def _with_q_stepped(self, gradient: SoftQNetwork, rate: jax.Array | float) -> Self:
        network, optimiser = self.q_optimiser.step(self.network, gradient, rate)
        tau, period = self.settings.tau, self.settings.target_every
        target = trailed(self.target, network, tau, period, optimiser.count)
        actor = updated(
            self.policy.actor, trunk=network.trunk, head=updated(self._head, q=network.q)
        )
        policy = self.policy.with_weights((network.shared, actor))
        return updated(
            self,
            policy=policy,
            stream_heads=network.stream_heads,
            target=target,
            q_optimiser=optimiser,
        )

    def _with_sampler_stepped(
        self, transitions: Transitions, features: jax.Array, rate: jax.Array | float, key: jax.Array
    ) -> tuple[Self, Metrics]:
        implicit = self._head(features, transitions.end_mask)

        def loss(sampler: PairedMLP) -> tuple[jax.Array, Metrics]:
            losses, actions = sampler_loss(implicit._replace(sampler=sampler), self.settings, key)
            if transitions.imitation is not None:
                losses += transitions.imitation_loss(actions.mean(1))
            spread = weighted_mean(actions.std(1).mean(-1), transitions.weights)
            return weighted_mean(losses, transitions.weights), {"policy/spread": spread}

        gradient, metrics = jax.grad(loss, has_aux=True)(implicit.sampler)
        sampler, optimiser = self.sampler_optimiser.step(implicit.sampler, gradient, rate)
        actor = updated(self.policy.actor, head=updated(self._head, sampler=sampler))
        learner = updated(
            self, policy=updated(self.policy, actor=actor), sampler_optimiser=optimiser
        )
        return learner, metrics | {"policy/learning_rate": jnp.float32(rate)}

    @property
    def _head(self) -> SamplerHead:
        assert isinstance(self.policy.actor.head, SamplerHead)
        return self.policy.actor.head


def sampler_loss(
    implicit: ImplicitDistribution, settings: SoftQSettings, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return losses `[sample]` that move a sampler towards exp(Q), and the sampled actions.

    The actions are `[sample, particle, dimension]`. SVGD works on the unbounded values before tanh,
    so the target density includes tanh's change of variables. A kernel on squashed actions would
    bias the samples towards the centre.
    """
    fixed_key, moved_key = jax.random.split(key)
    moved = implicit.particles(moved_key, settings.particles // 2)
    frozen = jax.lax.stop_gradient(implicit)
    fixed = frozen.particles(fixed_key, settings.particles - settings.particles // 2)
    scores = jax.grad(lambda x: frozen.values(jnp.tanh(x)).sum() + log_tanh_slope(x).sum())(fixed)
    directions = stein_directions(jax.lax.stop_gradient(moved), fixed, scores, settings.kernel)
    return -(directions * moved).sum(-1).mean(-1), jnp.tanh(moved)
