"""Value networks. Each gives one value for each reward stream."""

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.core import groups
from canter.core.records import Action, Rows
from canter.core.tensors import static, stored
from canter.core.trees import merge_leading
from canter.networks.attention import Attention
from canter.networks.body import MLP
from canter.networks.layers import Dense, Initialiser
from canter.networks.memory import encode_action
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


class GroupCritic(eqx.Module):
    """It has no memory, but reads each member's newest frame and what its policy recalls."""

    trunk: Trunk = stored("trunk")
    attention: Attention = stored("attention")
    body: MLP = stored("body")
    head: Dense = stored("head")

    def __init__(self, policy: Policy, streams: int, rng: Initialiser) -> None:
        settings, codec = policy.settings, policy.behaviour.codec
        forgetful = settings.model_copy(update={"memory": 0})
        self.trunk = Trunk(policy.preprocessor.plan, policy.shared, 0, forgetful, rng)
        size = self.trunk.size + policy.memory.recurrent
        widths = {"seeing": size, "acting": size + codec.continuous + sum(codec.branches)}
        self.attention = Attention(widths, 0, settings.attention, rng)
        self.body = MLP(settings.attention + 1, settings, rng)
        self.head = Dense(self.body.size, streams, rng)

    def members(self, policy: Policy, rows: Rows) -> jax.Array:
        """`[time * batch, member, size + 1]`, its own agent first. A last 1 says it is there."""
        rows, frames = merge_leading(rows), policy.behaviour.frame_stack

        def joined(own: jax.Array, mates: jax.Array) -> jax.Array:
            return jnp.concatenate([own[:, None], mates], axis=1)

        observation = {}
        for name, own in rows.policy_input.observation.items():
            seen = joined(own[:, -1] if frames > 1 else own, rows.extras[groups.SEEN + name])
            observation[name] = jnp.repeat(seen[:, :, None], frames, 2) if frames > 1 else seen
        is_there = joined(~rows.extras[groups.HAS_LEFT], rows.extras[groups.PRESENT])
        inputs = policy.preprocessor(observation, jnp.zeros((*is_there.shape, 0)), is_there)
        features = self.trunk(policy.shared(inputs), jnp.zeros(0))[0].reshape(*is_there.shape, -1)
        memory = joined(rows.policy_input.memory, rows.extras[groups.MEMORY])
        return jnp.concatenate([features, memory, is_there[..., None]], axis=-1)

    def value(self, members: jax.Array) -> jax.Array:
        """`[sample, stream]`: of the group, before any member has chosen."""
        width = len(self.attention.embeddings["acting"].weight) + 1
        return self._judged(members, jnp.zeros((len(members), 0, width)))

    def baseline(self, members: jax.Array, mates: Action, branches: tuple[int, ...]) -> jax.Array:
        """The same once all but the first have chosen: what it would earn in that one's place."""
        acting = members[:, 1:, :-1], encode_action(mates, branches), members[:, 1:, -1:]
        return self._judged(members[:, :1], jnp.concatenate(acting, axis=-1))

    def _judged(self, seeing: jax.Array, acting: jax.Array) -> jax.Array:
        summary = self.attention({"seeing": seeing, "acting": acting}, seeing[:, 0, :0])
        # Attention averages, which hides how many there are.
        there = jnp.concatenate([seeing[..., -1], acting[..., -1]], axis=1)
        share = 2 * there.mean(1, keepdims=True) - 1
        return self.head(self.body(jnp.concatenate([summary, share], axis=-1)))
