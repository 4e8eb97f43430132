"""The Q-functions of an actor-critic replay learner, with their targets and optimiser."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from canter.core.devices import weighted_mean
from canter.core.records import Action, Metrics, Rows, stream_values
from canter.core.tensors import stored
from canter.core.trees import updated
from canter.learners.transitions import Transitions
from canter.maths.distributions import one_hot
from canter.maths.optimiser import Adam
from canter.networks.critic import QCritic
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Encoders, Trunk


class CriticFit(NamedTuple):
    """The intermediate results of a critic step, which the actor's step reuses."""

    inputs: Inputs
    features: Sequence[jax.Array]
    """The output of each critic's trunk, `[sample, size]`."""
    errors: jax.Array
    """`[sample]`: absolute TD errors, summed over streams and averaged over critics."""
    metrics: Metrics


class Ensemble(eqx.Module):
    """Several Q-functions, their target networks, and one optimiser for them all.

    Only the critics' loss trains the policy's shared encoders, since the actor's gradient makes
    those encoders unstable.
    """

    critics: Sequence[QCritic] = stored("online")
    targets: Sequence[QCritic] = stored("target")
    optimiser: Adam = stored("optimiser")

    def __init__(
        self, count: int, policy: Policy, streams: int, max_norm: float | None, rng: Initialiser
    ) -> None:
        self.critics = self.targets = [QCritic(policy, streams, rng) for _ in range(count)]
        self.optimiser = Adam((policy.shared, self.critics), max_norm)

    @property
    def trunks(self) -> list[Trunk]:
        return [critic.trunk for critic in self.critics]

    def least(
        self, features: Sequence[jax.Array], continuous: jax.Array, choices: jax.Array
    ) -> jax.Array:
        """Return the minimum of the critics' values, `[sample, stream]`, from their features."""
        return _least(self.critics, features, continuous, choices)

    def least_at_ends(
        self, transitions: Transitions, later: Inputs, continuous: jax.Array, choices: jax.Array
    ) -> jax.Array:
        """Return the minimum of the target critics' values at the bootstrap rows.

        The result is `[sample, stream]`. `later` is `policy.read(transitions.later)`. `continuous`
        and `choices` are the action to value at each of those rows.
        """
        features = [
            transitions.end_features(target.trunk, later, memory)
            for target, memory in zip(self.targets, self._memories(transitions.rows), strict=True)
        ]
        return _least(self.targets, features, continuous, choices)

    def values(
        self, policy: Policy, inputs: Inputs, rows: Rows, action: Action | None
    ) -> jax.Array:
        """Return the minimum of the critics' values of `action`, `[time * batch, stream]`.

        If `action` is None, the policy's most likely action is valued.
        """
        action = policy.actor.over(inputs, rows).mode() if action is None else action
        return self.least(self._features(self.critics, inputs, rows), *_as_inputs(action, policy))

    def fitted(
        self, policy: Policy, transitions: Transitions, targets: jax.Array, rate: jax.Array | float
    ) -> tuple[Self, Policy, CriticFit]:
        """Take one gradient step towards `targets[sample, stream]`.

        Returns the new ensemble, the policy with its new shared encoders, and the step's
        intermediate results.
        """
        rows, weights = transitions.rows, transitions.weights
        action = _as_inputs(transitions.action, policy)

        def loss(trained: tuple[Encoders, Sequence[QCritic]]) -> tuple[jax.Array, CriticFit]:
            shared, critics = trained
            inputs = updated(policy, shared=shared).read(rows)
            features = self._features(critics, inputs, rows)
            values = jnp.stack([q(x, *action) for q, x in zip(critics, features, strict=True)], 1)
            errors = values - targets[:, None]
            losses = weighted_mean(jnp.square(errors) / 2, weights).mean(-1)
            mean, each = losses.mean(), enumerate(losses if len(losses) > 1 else (), 1)
            metrics = {"critic/loss": mean} | {f"critic/loss_{n}": own for n, own in each}
            metrics |= stream_values(weighted_mean(values, weights).mean(0))
            return mean, CriticFit(inputs, features, jnp.abs(errors).sum(-1).mean(-1), metrics)

        trained = policy.shared, self.critics
        gradient, fit = jax.grad(loss, has_aux=True)(trained)
        (shared, critics), optimiser = self.optimiser.step(trained, gradient, rate)
        ensemble = updated(self, critics=critics, optimiser=optimiser)
        return ensemble, updated(policy, shared=shared), fit

    def with_targets_moved(self, tau: float) -> Self:
        """Return the ensemble after a Polyak update of the target networks, at the rate `tau`."""
        return updated(self, targets=optax.incremental_update(self.critics, self.targets, tau))

    def _features(self, critics: Sequence[QCritic], inputs: Inputs, rows: Rows) -> list[jax.Array]:
        pairs = zip(critics, self._memories(rows), strict=True)
        return [critic.trunk(inputs, memory)[0] for critic, memory in pairs]

    def _memories(self, rows: Rows) -> list[jax.Array]:
        return jnp.split(rows.critic_memory[0], len(self.critics), axis=-1)


def _least(
    critics: Sequence[QCritic], features: Sequence[jax.Array], *action: jax.Array
) -> jax.Array:
    values = (critic(own, *action) for critic, own in zip(critics, features, strict=True))
    return functools.reduce(jnp.minimum, values)


def _as_inputs(action: Action, policy: Policy) -> tuple[jax.Array, jax.Array]:
    """Return an action as critics take it: the continuous vector clipped, the choices one-hot.

    The clipping, to [-1, 1], matches the action that the environment received.
    """
    choices = one_hot(action.discrete, policy.behaviour.codec.branches)
    return jnp.clip(action.continuous, -1, 1), choices
