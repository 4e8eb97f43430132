"""TRPO's two value baselines, a neural and a linear one, each with its fitting procedure."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.devices import sum_over_devices, weighted_mean
from canter.core.errors import SettingError
from canter.core.hyperparameters import traced
from canter.core.records import Metrics, Rows
from canter.core.repetition import repeat
from canter.core.tensors import static, stored
from canter.core.trees import filled, merge_leading, updated
from canter.learners.base import Learner
from canter.learners.rollout import Rollout
from canter.learners.settings import RolloutLearnerSettings
from canter.maths.optimiser import Adam
from canter.networks.critic import Critic
from canter.networks.layers import Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Trunk

_RIDGE = 2.0
_MAX_INPUTS = 2000
"""The largest input size that the linear baseline accepts. Its cost is cubic in that size."""
_MOST_FOR_LAPACK = 260
"""The largest system solved by LAPACK.

LAPACK spreads a larger system over the CPU cores, and its rounding then depends on their number.
"""


class NeuralBaseline(eqx.Module):
    """A value network, fitted by Adam on minibatches of each rollout.

    The network reads any shared encoder but does not train it, because only a step within the trust
    region may change the policy.
    """

    critic: Critic = stored("network")
    optimiser: Adam = stored("optimiser")
    settings: RolloutLearnerSettings = traced()

    def __init__(
        self, settings: RolloutLearnerSettings, policy: Policy, streams: int, rng: Initialiser
    ) -> None:
        self.critic = Critic(policy, streams, rng)
        self.optimiser = Adam(self.critic, settings.max_grad_norm, epsilon=1e-5)
        self.settings = settings

    @property
    def trunk(self) -> Trunk:
        return self.critic.trunk

    @property
    def updates(self) -> jax.Array:
        return self.optimiser.count

    def over(self, inputs: Inputs, rows: Rows) -> jax.Array:
        """Return the values `[time * batch, stream]` of a window's rows."""
        return self.critic.over(inputs, rows)

    def fitted(
        self, learner: Learner, rollout: Rollout, progress: jax.Array, key: jax.Array
    ) -> tuple[Self, Metrics]:
        """Return the baseline after `epochs` passes over the rollout, and its mean loss."""
        minibatches, (_, rate) = rollout.shuffle(self.settings, key), self.settings.rates(progress)

        def step(baseline: Self, index: jax.Array) -> tuple[Self, Metrics]:
            rows, samples, weights = rollout.take(learner, *minibatches[index])
            inputs = learner.policy.read(rows)
            loss, gradient = jax.value_and_grad(
                lambda critic: _error(critic.over(inputs, rows), samples.target, weights)
            )(baseline.critic)
            critic, optimiser = baseline.optimiser.step(baseline.critic, gradient, rate)
            return updated(baseline, critic=critic, optimiser=optimiser), {"critic/loss": loss}

        return repeat(step, self, minibatches.count)


class LinearFeatures(eqx.Module):
    """The features [s, t/100, s^2, (t/100)^2, 1] of the inputs s and the episode's step count t.

    The step count is kept as a memory of width one, so the tape stores it like an LSTM's state.
    """

    names: tuple[str, ...] = static()

    @property
    def memory_size(self) -> int:
        return 1

    def __call__(self, inputs: Inputs, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        def tick(age: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
            age = jnp.where(first[:, None], 0, age)
            return age + 1, age / 100

        memory, time = jax.lax.scan(tick, memory, inputs.first)
        linear = jnp.concatenate([*(inputs.leaves[name] for name in self.names), time], axis=-1)
        features = jnp.concatenate([linear, jnp.square(linear), jnp.ones_like(time)], axis=-1)
        return merge_leading(features), memory


class LinearBaseline(eqx.Module):
    """A linear value function, fitted to each rollout and used on the next (Duan et al. 2016)."""

    trunk: LinearFeatures = stored("features")
    weight: jax.Array = stored("weight")
    updates: jax.Array = stored("fits")

    def __init__(
        self, settings: RolloutLearnerSettings, policy: Policy, streams: int, rng: Initialiser
    ) -> None:
        plan = policy.preprocessor.plan
        size = sum(each.shape[0] for each in plan)
        if size > _MAX_INPUTS or any(each.form != "vector" for each in plan):
            raise SettingError(
                "learner.critic",
                f"the linear baseline takes vectors of up to {_MAX_INPUTS:,} values in all, not "
                f"{'; '.join(map(str, plan))}. Use neural.",
            )
        self.trunk = LinearFeatures(tuple(each.name for each in plan))
        self.weight = filled(0, 2 * (size + 1) + 1, streams)
        self.updates = filled(0, dtype=jnp.int32)

    def over(self, inputs: Inputs, rows: Rows) -> jax.Array:
        """Return the values `[time * batch, stream]` of a window's rows."""
        return self.trunk(inputs, rows.critic_memory[0])[0] @ self.weight

    def fitted(
        self, learner: Learner, rollout: Rollout, progress: jax.Array, key: jax.Array
    ) -> tuple[Self, Metrics]:
        """Return the baseline after ridge regression on the rollout's targets, and its loss."""
        rows, samples, weights = rollout.whole(learner)
        features, _ = self.trunk(learner.policy.read(rows), rows.critic_memory[0])
        counted = (features * weights[:, None]).T
        gram, moment = sum_over_devices((counted @ features, counted @ samples.target))
        # The term proportional to the diagonal keeps the matrix invertible in float32 when inputs
        # are large.
        ridge = _RIDGE + 1e-6 * jnp.diagonal(gram)
        weight = _solve(gram + jnp.diag(ridge), moment)
        loss = _error(features @ weight, samples.target, weights)
        return updated(self, weight=weight, updates=self.updates + 1), {"critic/loss": loss}


def _solve(matrix: jax.Array, right: jax.Array) -> jax.Array:
    """Solve `matrix @ x == right` for `x[n, stream]`, with a positive definite `matrix[n, n]`."""
    if len(matrix) <= _MOST_FOR_LAPACK:
        return jnp.linalg.solve(matrix, right)

    def eliminate(index: jax.Array, system: jax.Array) -> jax.Array:
        row = system[index] / system[index, index]
        return (system - jnp.outer(system[:, index], row)).at[index].set(row)

    return jax.lax.fori_loop(0, len(matrix), eliminate, jnp.hstack([matrix, right]))[
        :, len(matrix) :
    ]


def _error(values: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    return weighted_mean(jnp.square(values - targets).mean(-1) / 2, weights)
