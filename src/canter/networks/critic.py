"""Value networks. Each gives one value for each reward stream."""

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core.records import Rows
from canter.core.tensors import static, stored
from canter.networks.body import MLP
from canter.networks.layers import Dense, Initialiser
from canter.networks.policy import Policy
from canter.networks.preprocessing import Inputs
from canter.networks.trunk import Trunk


class Critic(eqx.Module):
    """The value of a state."""

    trunk: Trunk = stored("trunk")
    body: MLP = stored("body")
    head: Dense = stored("head")

    def __init__(self, policy: Policy, streams: int, rng: Initialiser) -> None:
        self.trunk = policy.critic_trunk(rng)
        self.body = MLP(self.trunk.size, policy.settings, rng, self.trunk.goal_size)
        self.head = Dense(self.body.size, streams, rng)

    def __call__(self, features: jax.Array) -> jax.Array:
        """From the trunk's `features[sample, size]` to `[sample, stream]`."""
        return self.head(self.body(features))

    def over(self, inputs: Inputs, rows: Rows) -> jax.Array:
        """`[time * batch, stream]`, for a window's `rows` and their `inputs`."""
        return self(self.trunk(inputs, rows.critic_memory[0])[0])


class QCritic(eqx.Module):
    """The value of an action: its continuous half is an input, and each choice is an output."""

    trunk: Trunk = stored("trunk")
    body: MLP = stored("body")
    head: Dense = stored("head")
    streams: int = static()
    branches: int = static()

    def __init__(self, policy: Policy, streams: int, rng: Initialiser) -> None:
        codec = policy.behaviour.codec
        self.trunk = policy.critic_trunk(rng)
        inputs = self.trunk.size + codec.continuous
        self.body = MLP(inputs, policy.settings, rng, self.trunk.goal_size)
        self.head = Dense(self.body.size, streams * max(sum(codec.branches), 1), rng)
        self.streams = streams
        self.branches = len(codec.branches)

    def __call__(self, features: jax.Array, continuous: jax.Array, choices: jax.Array) -> jax.Array:
        """`[sample, stream]`. See `over_choices` for `choices`."""
        outputs = self.head(self.body(jnp.concatenate([features, continuous], axis=-1)))
        if not self.branches:
            return outputs
        return over_choices(outputs.reshape(len(outputs), self.streams, -1), choices, self.branches)


def over_choices(values: jax.Array, choices: jax.Array, branches: int) -> jax.Array:
    """The mean over branches of `values[sample, stream, choice]`, weighted within each branch.

    `choices[sample, choice]` is one-hot for an action, and holds probabilities for a policy's
    expected value. A mean grows with the number of branches, where a table of joint actions would
    grow exponentially.
    """
    return (values * choices[:, None]).sum(-1) / branches
