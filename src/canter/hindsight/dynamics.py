"""A forward model of the environment: from a state and an action to the state's change."""

from collections.abc import Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.behaviour import Behaviour
from canter.core.devices import per_device, weighted_mean
from canter.core.errors import SettingError
from canter.core.goals import Goals
from canter.core.hyperparameters import traced
from canter.core.records import Action, Metrics, Observation, Steps
from canter.core.spaces import Leaf
from canter.core.tensors import static, stored
from canter.core.trees import take, updated
from canter.experience.tape import Tape
from canter.hindsight.settings import ModelSettings
from canter.maths.moments import Normalizer, RunningMoments
from canter.maths.optimiser import Adam
from canter.networks.body import MLP
from canter.networks.layers import Dense, Initialiser
from canter.networks.memory import encode_action
from canter.networks.settings import NetworkSettings

_MAX_NORM = 5.0
_CLIP = 10.0


class DynamicsNetwork(eqx.Module):
    """One member of the ensemble: an MLP that predicts the standardised change of the state."""

    body: MLP = stored("body")
    head: Dense = stored("head")

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return self.head(self.body(inputs))


class Dynamics(eqx.Module):
    """A learned ensemble that predicts the next state, for the `model` strategy of hindsight.

    The state is every leaf of the observation but the desired goal, so it includes the achieved
    goal.
    """

    members: Sequence[DynamicsNetwork] = stored("member")
    optimiser: Adam = stored("optimiser")
    inputs: RunningMoments = stored("moments.input")
    """The moments of the states and actions that the networks read."""
    changes: RunningMoments = stored("moments.change")
    """The moments of the changes of state that the networks predict."""
    leaves: tuple[tuple[str, Leaf], ...] = static()
    branches: tuple[int, ...] = static()
    settings: ModelSettings = traced()

    def __init__(
        self,
        settings: ModelSettings,
        behaviour: Behaviour,
        rng: Initialiser,
        normalizer: Normalizer,
    ) -> None:
        goal, codec = Goals.of(behaviour.observation).desired.leaves, behaviour.codec
        self.leaves = tuple(x for x in behaviour.observation.leaves.items() if x[0] not in goal)
        for name, leaf in self.leaves:
            if not leaf.is_real or leaf.ragged:
                raise SettingError(
                    "hindsight.strategy",
                    f"the model predicts real numbers, and {name} is {leaf}. "
                    "Use future, or leave the entry out with env.drop.",
                )
        size = sum(leaf.size for _, leaf in self.leaves)
        width = size + codec.continuous + sum(codec.branches)
        network = NetworkSettings(hidden=settings.hidden, activation="relu")
        bodies = [MLP(width, network, rng) for _ in range(settings.members)]
        self.members = [
            DynamicsNetwork(body, Dense(body.size, size, rng, gain=0.1)) for body in bodies
        ]
        self.optimiser = Adam(self.members, _MAX_NORM)
        self.inputs = RunningMoments.empty(width, normalizer=normalizer)
        self.changes = RunningMoments.empty(size, normalizer=normalizer)
        self.branches = codec.branches
        self.settings = settings

    def __call__(self, observation: Observation, action: Action) -> Observation:
        """Return the predicted next observation for each of `[sample]` observations and actions.

        The prediction is the mean over the ensemble, clipped to the bounds of each leaf's space.
        The result has every leaf but the desired goal.
        """
        change = self._mean(self._read(observation, action))
        state = self._state(observation) + self.changes.mean + self.changes.deviation * change
        parts = jax.lax.split(state, [leaf.size for _, leaf in self.leaves], axis=1)
        return {
            name: jnp.clip(part, *leaf.bounds).reshape(-1, *leaf.shape)
            for (name, leaf), part in zip(self.leaves, parts, strict=True)
        }

    def including(self, steps: Steps) -> tuple[Self, Metrics]:
        """Return the model with its moments updated by new `steps`, and a metric of its error.

        The error is measured on those steps, which the networks have not yet trained on.
        """
        before, after = steps.before.observation, steps.after.observation
        inputs, change = self._read(before, steps.action), self._state(after) - self._state(before)
        model = updated(
            self,
            inputs=self.inputs.including(inputs, steps.kept),
            changes=self.changes.including(change, steps.kept),
        )
        predicted = model._mean(inputs.reshape(steps.kept.size, -1)).reshape(change.shape)
        errors = jnp.abs(predicted - _standard(change, model.changes)).mean(-1)
        return model, {"model/held_out_error": weighted_mean(errors, steps.kept)}

    def fitted(self, tape: Tape, count: int, key: jax.Array) -> tuple[Self, Metrics]:
        """Take one gradient step on `count` replayed transitions, split between the members."""
        size = -(-per_device(count) // len(self.members))
        window = updated(tape, frames=1).window(*tape.ring.draw(key, size * len(self.members)), 1)
        before, after = (take(window.rows.policy_input.observation, row) for row in (0, 1))
        inputs = self._prepared(self._read(before, take(window.rows.action, 1)))
        targets = _standard(self._state(after) - self._state(before), self.changes)

        def loss(members: Sequence[DynamicsNetwork]) -> jax.Array:
            shares = zip(members, jnp.split(inputs, len(members)), strict=True)
            predicted = jnp.concatenate([member(share) for member, share in shares])
            return weighted_mean(jnp.abs(predicted - targets).mean(-1), window.weights[0])

        error, gradient = jax.value_and_grad(loss)(self.members)
        rate = self.settings.learning_rate
        members, optimiser = self.optimiser.step(self.members, gradient, rate)
        return updated(self, members=members, optimiser=optimiser), {"model/loss": error}

    def _mean(self, inputs: jax.Array) -> jax.Array:
        inputs = self._prepared(inputs)
        return jnp.stack([member(inputs) for member in self.members]).mean(0)

    def _prepared(self, inputs: jax.Array) -> jax.Array:
        return jnp.clip(_standard(inputs, self.inputs), -_CLIP, _CLIP)

    def _read(self, observation: Observation, action: Action) -> jax.Array:
        taken = updated(action, continuous=jnp.clip(action.continuous, -1, 1))
        return jnp.concatenate([self._state(observation), encode_action(taken, self.branches)], -1)

    def _state(self, observation: Observation) -> jax.Array:
        def flat(values: jax.Array, leaf: Leaf) -> jax.Array:
            return values.reshape(*values.shape[: values.ndim - len(leaf.shape)], leaf.size)

        return jnp.concatenate([flat(observation[name], leaf) for name, leaf in self.leaves], -1)


def _standard(values: jax.Array, moments: RunningMoments) -> jax.Array:
    return (values - moments.mean) / moments.divisor
